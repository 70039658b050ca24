import pytest

from tests.helpers.servers import serving
from tests.serving.models import Counter, Lookup, converted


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
