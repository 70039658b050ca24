"""What is over a limit is refused in little memory, and the limits are far above real use."""

import json
import os
import re
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from tracemark.checkpoints import open_checkpoint
from tracemark.debugging import DebugInfoRecord, OperationRecord, Origin, Position, SourceLocation, parse_debug_infos
from tracemark.debuginfo.records import metadata_entries
from tracemark.formats.debug_table import DebugTable, encode_debug_table
from tracemark.signatures import size_expressions
from tracemark.support import limits

ROOT = Path(__file__).parents[1]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_small_files_that_claim_to_be_vast_are_refused_under_a_memory_cap(tmp_path):
    from tests.helpers.bombs import BOMBS

    command, environment = [sys.executable, "-m", "tests.helpers.bombs"], os.environ | {"PYTHONPATH": str(ROOT)}
    outcomes = json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment))
    for name, (_, cause) in BOMBS.items():
        kind, message = outcomes[name]
        assert kind in ("ArtifactError", "IRError") and re.search(cause, message), (name, kind, message)


@pytest.mark.sweep
def test_a_terabyte_in_100_000_tensors_opens(tmp_path):
    shard, nbytes = {}, 2560 * 2048 * 2
    for number in range(100_000):
        place = [number * nbytes, (number + 1) * nbytes]
        shard[f"model.layers.{number}.weight"] = {"dtype": "BF16", "shape": [2560, 2048], "data_offsets": place}
    header = json.dumps(shard).encode()
    with open(path := tmp_path / "m.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + place[1])
    checkpoint = open_checkpoint(path, "model.layers.99999")
    assert path.stat().st_size > 10**12 and not checkpoint["model.layers.99999.weight"].any()
    assert 10 * len(header) < limits.LARGEST_TEXT
    path.unlink()


def test_a_debug_table_has_room_for_a_million_ops():
    count, stack = 5000, tuple(SourceLocation("modeling_llama.py", line, 9, line, 40, "forward") for line in range(12))

    def operation(number):
        origin = Origin("aten.mul.Tensor", f"mul_{number}", f"layers.{number // 50}", "MLP", stack, Position.EXACT)
        metadata = metadata_entries({"passes": ["simplify", "fuse"], "fx_values": [[origin.fx_node]]})
        return OperationRecord(number, f"Mul_{number}", "Mul", (f"mul_{number}",), (origin,), metadata)

    record = DebugInfoRecord("main", tuple(map(operation, range(count))))
    encoded = encode_debug_table(DebugTable((record,)))
    assert parse_debug_infos(encoded) == [record]
    assert len(zlib.decompress(encoded[8:])) / count * 10**6 < limits.LARGEST_DEBUG_TABLE


def test_a_size_expression_may_be_as_deep_as_the_limit():
    def total(terms):
        return size_expressions.formula(size_expressions.parse("+".join(["n"] * terms)))({"n": 2})

    assert total(limits.DEEPEST_EXPRESSION) == 2 * limits.DEEPEST_EXPRESSION
    with pytest.raises(ValueError, match="more than 200 levels"):
        total(limits.DEEPEST_EXPRESSION + 1)
    with pytest.raises(ValueError, match="longer than a size expression may be"):
        total(limits.LONGEST_EXPRESSION)


def test_the_manual_states_every_limit():
    page = (ROOT / "docs/reference/safety.md").read_text()
    for name, value in vars(limits).items():
        if name.isupper() and name != "MIB":
            assert (f"{value // limits.MIB:,} MiB" if name.startswith("LARGEST") else f"{value:,}") in page, name
