import os
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from tests.helpers import checkpoints
from tracemark.checkpoints.spans import DiskFile


@pytest.fixture(scope="session")
def megatron_tensors():
    return load_file(checkpoints.DATA / "expected.safetensors")


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    """Holds `together`, saved as usual, `apart`, saved without collectives, and `safetensors`, in that form."""
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-P", checkpoints.__file__]
    ranks = [subprocess.Popen([*command, str(rank), folder], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.fixture
def reads(monkeypatch):
    """The name of the file and the number of bytes, for each read from disk."""
    log, read_into = [], DiskFile.read_into

    def logged(file, offset, buffer):
        log.append((os.path.basename(file.path), read_into(file, offset, buffer)))
        return log[-1][1]

    monkeypatch.setattr(DiskFile, "read_into", logged)
    return log
