import gc
import os
import sys

import pytest
import torch

from tracemark import cli

pytest.register_assert_rewrite("tests.helpers")
# A session's idle threads spin, on the core of the other test process. A test that needs threads asks for them.
os.environ.setdefault("ORT_INTRA_OP_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The pretrained tests share one process, and so their exports. Others stay with their file's fixtures."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("pretrained" if "pretrained" in item.keywords else item.path.stem))


def pytest_collection_finish():
    """Spare the garbage collector all that has been imported, which would take it a twelfth of the run."""
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture
def tracemark(tmp_path, monkeypatch, capsys):
    """Runs the command line in a scratch folder, and gives its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["tracemark", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        printed = capsys.readouterr()
        return stop.value.code, printed.out + printed.err

    return call
