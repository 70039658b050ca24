"""Replacing the artifact of a server that runs."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.helpers.servers import serving, wait_until
from tests.serving.models import Counter, Lookup, converted, request, values
from tracemark import ArtifactError
from tracemark.serving import create_app, models
from tracemark.support import mapped_files


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(models, "POLL_SECONDS", 0.005)


@pytest.fixture
def closed(monkeypatch):
    """The versions that have been closed."""
    versions, close = [], models.Version.close
    monkeypatch.setattr(models.Version, "close", lambda version: (close(version), versions.append(version)))
    return versions


@pytest.fixture(scope="module")
def programs():
    return converted(Lookup(1, 512)), converted(Lookup(2, 512))


def total(server, word=3):
    return values(server.ask("/v2/models/m/infer", request([[word]])), "total")[0]


def wait_for_loads(server, outcome, count):
    wait_until(lambda: server.metric("tracemark_loads_total", outcome=outcome) >= count)


@pytest.mark.parametrize("kind", ["asset", "bundle", "onnx"])
def test_no_request_is_dropped(programs, tmp_path, kind, closed):
    path = tmp_path / f"m.{kind}"
    getattr(programs[0], f"save_{kind}")(path)
    with serving(path) as server, ThreadPoolExecutor(3) as callers:

        def call_until_doubled(word):
            totals = []
            wait_until(lambda: totals.append(total(server, word)) or totals[-1] != word)
            return totals[-1]

        calls = callers.map(call_until_doubled, (1, 5, 7))
        if kind == "bundle":  # A bundle needs a new folder, so for a moment there is none.
            path.rename(tmp_path / "old")
        getattr(programs[1], f"save_{kind}")(path)
        assert list(calls) == [2, 10, 14]
        wait_until(lambda: len(closed) == 1)
    assert len(closed) == 2


@pytest.mark.parametrize("damage", ["truncated", "changed", "removed"])
def test_a_damaged_artifact_leaves_the_old_model(programs, tmp_path, monkeypatch, caplog, damage):
    """The file is mapped, as a large one is, and is written over in place, as `cp` does."""
    monkeypatch.setattr(mapped_files, "LARGEST_COPIED", 0)
    programs[0].save_asset(path := tmp_path / "m.tmk")
    programs[1].save_asset(tmp_path / "next.tmk")
    content = (tmp_path / "next.tmk").read_bytes()
    half = len(content) // 2
    with serving(path) as server:
        if damage == "removed":
            path.unlink()
        else:
            path.write_bytes(content[:half] + (b"" if damage == "truncated" else b"\xff" * 64 + content[half + 64 :]))
        wait_for_loads(server, "failed", 1)
        assert (total(server), server.ask("/v2/health/ready").status) == (3, 200)
        assert "keeping the old model" in caplog.text
        path.write_bytes(content)
        wait_for_loads(server, "loaded", 2)
        assert total(server) == 6


class Failing(Lookup):
    def forward(self, ids):
        return super().forward(ids + 1000)


@pytest.mark.sweep
def test_a_model_that_does_not_run_replaces_none_that_does(programs, tmp_path, caplog):
    programs[0].save_asset(path := tmp_path / "m.tmk")
    with serving(path) as server:
        converted(Failing(), torch.full((2, 3), -999)).save_asset(path)
        wait_for_loads(server, "failed", 1)
        assert total(server) == 3
    with serving(path) as server:
        assert total(server, -995) == 5
    assert "no longer runs on made-up inputs" in caplog.text and "does not run on made-up inputs" in caplog.text


def test_a_link_may_be_pointed_elsewhere(programs, tmp_path):
    for number, program in enumerate(programs):
        program.save_asset(tmp_path / f"{number}.tmk")
    (tmp_path / "m.tmk").symlink_to("0.tmk")
    (tmp_path / "link").symlink_to("1.tmk")
    with serving(tmp_path / "m.tmk") as server:
        (tmp_path / "link").replace(tmp_path / "m.tmk")
        wait_until(lambda: total(server) == 6)


def test_a_sequence_stays_on_its_version(counter, tmp_path, closed):
    def add(key, **flags):
        return values(server.ask("/v2/models/m/infer", request([[1]], sequence_id=key, **flags)), "sum")

    with serving(shutil.copy(counter, tmp_path / "m.tmk")) as server:
        assert add(1, sequence_start=True) == [1]
        converted(Counter(10)).save_asset(tmp_path / "m.tmk")
        wait_for_loads(server, "loaded", 2)
        assert (add(2, sequence_start=True), add(1), closed) == ([10], [2], [])
        assert add(1, sequence_end=True) == [3]
        wait_until(lambda: len(closed) == 1)


async def test_the_lifespan_starts_only_once_the_model_has_run(lookup, tmp_path, close_gate):
    gate, app, missing = close_gate(), create_app(lookup), create_app(tmp_path / "none.tmk")
    gate.opened.set()
    async with app.router.lifespan_context(app):
        assert len(gate.controls) == 1
    with pytest.raises(ArtifactError, match=r"none\.tmk"):
        async with missing.router.lifespan_context(missing):
            pass
