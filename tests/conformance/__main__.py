"""Runs the operator database: `python -m tests.conformance [PATTERN] --dtype float32 int64`."""

import argparse
import json
import logging
import os
import re
import signal
import sys
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.conformance.judge import Setting, entry_name, judge

FAULTS = ("wrong", "invalid", "crash")
SECONDS_AN_ENTRY = 300


def isolated(entry, setting):
    """In a fork, so that a crash or a hang costs one entry."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        signal.alarm(SECONDS_AN_ENTRY)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        os.write(writing, json.dumps(judge(entry, setting)).encode())
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        said = pipe.read()
    os.waitpid(child, 0)
    return json.loads(said) if said else ("crash", "the process died")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default=".*", help="a regular expression for whole entry names")
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--dynamic", action="store_true", help="export with dynamic axes, and also run larger sizes")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    judge(op_db[0], Setting(dynamic=options.dynamic))  # so that each fork starts with the imports done

    faults = 0
    for setting in (Setting(dtype, options.samples, options.dynamic) for dtype in options.dtype):
        tally = Counter()
        for entry in op_db:
            if re.fullmatch(options.pattern, entry_name(entry)):
                verdict, detail = isolated(entry, setting)
                tally[verdict] += 1
                if verdict not in ("pass", "skip"):
                    print(setting, entry_name(entry), verdict, detail, sep="\t", flush=True)
        judged = tally.total() - tally["skip"]
        print(
            f"{setting}: {tally['pass']} of {judged} pass ({tally['pass'] / max(judged, 1):.1%}); {dict(tally)}",
            flush=True,
        )
        faults += sum(tally[verdict] for verdict in FAULTS)
    sys.exit(faults > 0)


main()
