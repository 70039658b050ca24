"""The preludes of the pages on Triton and on clusters. The examples that need Ray are run by `make cluster`."""

import subprocess
import sys
from pathlib import Path

from tests.docs import cast
from tests.docs.preludes.registry import prelude


@prelude("reference/triton")
def _(names):
    yield
    assert "dynamic_batching" in Path("models/decoder/config.pbtxt").read_text()


@prelude("reference/clusters")
def _(names):
    cast.decoder_program().save_asset("decoder.tmk")
    yield
    # The workers import the script again, so it needs a process of its own.
    printed = subprocess.check_output([sys.executable, "pool.py"], text=True, timeout=120)
    assert printed == "[(1, 3, 256), (1, 2, 256)]\n"
