"""The share of PyTorch's operator database that TensorRT builds whole: `python -m benchmarks.tensorrt_operators`.

Our graphs are built in strict mode, and must also match eager on ONNX Runtime. With --peer, the ONNX that
torch.onnx.export writes goes through the same builder with the same settings, and has only to build.
"""

import argparse
import json
import logging
import os
import re
import signal
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import onnx
import torch
from torch.testing._internal.common_methods_invocations import op_db

from benchmarks.harness import convert, save_with_peer
from tests.conformance.judge import Setting, entry_name, export_entry, is_eager_the_one_that_is_off, summary
from tests.helpers.parity import arrays, assert_same, onnx_session, run_onnx
from tracemark import ConversionError
from tracemark.backends.build import read_part
from tracemark.backends.tensorrt.builder import build_engine
from tracemark.backends.tensorrt.graphs import onnx_signature
from tracemark.backends.tensorrt.profiles import resolve_profile
from tracemark.formats.onnx.file import stored_graph
from tracemark.tensorrt import Settings

SETTINGS = Settings(compute_capabilities=[89], strict=True, guess_profiles=True)
SECONDS_AN_ENTRY = 180


def ours(module, program, want, setting, folder):
    stage, got = "refused", None
    try:
        converted = convert(program)
        converted.save_tensorrt(folder / "engines", settings=SETTINGS)
        stage = "invalid"
        converted.save_onnx(folder / "ours.onnx", target="tensorrt")
        onnx.checker.check_model(folder / "ours.onnx", full_check=True)
        got = run_onnx(onnx_session(folder / "ours.onnx"), arrays(module.example()))
        stage = "wrong"
        assert_same(got[: len(want)], want, **setting.tolerance)
    except Exception as error:
        if stage == "wrong" and is_eager_the_one_that_is_off(module, got, setting):
            return "built", ""
        return "crash" if stage == "refused" and not isinstance(error, ConversionError) else stage, summary(error)
    return "built", ""


def peer(module, program, want, setting, folder):
    stage, path = "not exported", folder / "peer.onnx"
    try:
        save_with_peer(program, path)
        stage, signature = "refused", onnx_signature(onnx.load(path, load_external_data=False), "peer")
        build_engine(read_part(signature, stored_graph(path)), resolve_profile(signature, None, guess=True), SETTINGS)
    except Exception as error:
        return stage, summary(error)
    return "built", ""


def verdicts(entry, setting, sides):
    try:
        exported = export_entry(entry, setting)
    except Exception:
        return
    yield "entry", "judged", ""
    with tempfile.TemporaryDirectory() as folder:
        for side in sides:
            yield side.__name__, *side(*exported, setting, Path(folder))


def in_a_fork(lines):
    """So that a crash or a hang costs one entry."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        signal.alarm(SECONDS_AN_ENTRY)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        for line in lines:
            os.write(writing, json.dumps(line).encode() + b"\n")
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        said = {side: rest for side, *rest in map(json.loads, pipe)}
    os.waitpid(child, 0)
    return said


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default=".*", help="a regular expression for whole entry names")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--dynamic", action="store_true", help="export with dynamic axes, and guess the profiles")
    parser.add_argument("--stride", type=int, default=1, help="take every nth entry")
    parser.add_argument("--peer", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    setting, sides = Setting(options.dtype, dynamic=options.dynamic), [ours, peer] if options.peer else [ours]
    list(verdicts(op_db[0], Setting(), sides))  # so that each fork starts with the imports done

    tallies = {side.__name__: Counter() for side in sides}
    for entry in [entry for entry in op_db if re.fullmatch(options.pattern, entry_name(entry))][:: options.stride]:
        said = in_a_fork(verdicts(entry, setting, sides))
        for side, tally in tallies.items() if said else ():
            verdict, detail = said.get(side, ("crash", "the process died"))
            tally[verdict] += 1
            if verdict != "built":
                print(side, entry_name(entry), verdict, detail, sep="\t", flush=True)
    for side, tally in tallies.items():
        print(
            f"{side}: {tally['built']} of {tally.total()} build ({tally['built'] / max(tally.total(), 1):.1%})",
            dict(tally),
        )


if __name__ == "__main__":
    main()
