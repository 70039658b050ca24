import threading

import pytest

from tests.helpers.servers import serving, wait_until
from tests.serving.models import Counter, Lookup, converted
from tracemark.runtime.pipeline import Pipeline


@pytest.fixture(scope="package")
def lookup(tmp_path_factory):
    path = tmp_path_factory.mktemp("private-folder") / "lookup.tmk"
    converted(Lookup()).save_asset(path)
    return path


@pytest.fixture(scope="package")
def counter(tmp_path_factory):
    path = tmp_path_factory.mktemp("private-folder") / "counter.tmk"
    converted(Counter()).save_asset(path)
    return path


@pytest.fixture(scope="module")
def server(lookup):
    with serving(lookup) as server:
        yield server


class Gate:
    """Keeps each call of a model waiting inside the runtime, until it is opened."""

    def __init__(self):
        self.opened, self.controls = threading.Event(), []

    def wait_for(self, calls):
        wait_until(lambda: len(self.controls) >= calls)


@pytest.fixture
def close_gate(monkeypatch):
    """Gives a function, so that a test can let its model load first."""
    gate, run = Gate(), Pipeline.run

    def gated(pipeline, inputs, control, *rest):
        gate.controls.append(control)
        assert gate.opened.wait(120)
        return run(pipeline, inputs, control, *rest)

    def close():
        monkeypatch.setattr(Pipeline, "run", gated)
        return gate

    yield close
    gate.opened.set()
