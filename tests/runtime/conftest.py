import pytest


@pytest.fixture
def simulated(monkeypatch):
    from tests.helpers.simulated_gpu import Device  # It needs NVIDIA's packages, and most tests here do not.

    return Device(monkeypatch)


@pytest.fixture
def traffic(monkeypatch):
    from tests.helpers.simulated_gpu import Traffic

    return Traffic(monkeypatch)
