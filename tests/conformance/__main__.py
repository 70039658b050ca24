"""Runs the operator database: `python -m tests.conformance [PATTERN] --dtype float32 int64`.

Exits with 1 on a wrong result, an invalid model or a crash, and on any departure from the lists of known refusals
and skips. With `--engine`, the faults that `known_engine_faults.toml` lists for that engine are expected.
"""

import argparse
import json
import logging
import os
import re
import signal
import sys
from collections import Counter, deque

import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.conformance.judge import Setting, entry_name, judge
from tests.conformance.known import FAULTS, LEFT_OUT, engine_faults, surprise, write_page
from tests.helpers.onnx_engines import ENGINES

JUDGED_ENGINES = ("onnxruntime", "openvino", "reference")
SECONDS_AN_ENTRY = 300


def start(entry, setting):
    """In a fork, so that a crash or a hang costs one entry."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        signal.alarm(SECONDS_AN_ENTRY)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        os.write(writing, json.dumps(judge(entry, setting)).encode())
        os._exit(0)
    os.close(writing)
    return entry_name(entry), child, reading


def finish(name, child, reading):
    with os.fdopen(reading, "rb") as pipe:
        said = pipe.read()
    os.waitpid(child, 0)
    return name, *(json.loads(said) if said else ("crash", "the process died"))


def judge_all(entries, setting, jobs):
    running = deque()
    for entry in entries:
        running.append(start(entry, setting))
        if len(running) >= jobs:
            yield finish(*running.popleft())
    yield from (finish(*job) for job in running)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default=".*", help="a regular expression for whole entry names")
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--samples", type=int, default=Setting.samples)
    parser.add_argument("--dynamic", action="store_true", help="export with dynamic axes, and also run larger sizes")
    parser.add_argument("--opset", type=int)
    parser.add_argument("--engine", choices=JUDGED_ENGINES, default=Setting.engine, help="what runs the ONNX files")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--write-page", action="store_true", help="rewrite docs/reference/operators.md from this run")
    options = parser.parse_args()
    if options.write_page and options.engine != Setting.engine:
        parser.error("the page is about ONNX Runtime, so --write-page takes no other engine")
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    # So that each fork starts with the imports done.
    judge(op_db[0], Setting(dynamic=options.dynamic))
    print(options.engine, ENGINES[options.engine].version(), flush=True)

    entries = [entry for entry in op_db if re.fullmatch(options.pattern, entry_name(entry))]
    verdicts, problems = {}, []
    for dtype in options.dtype:
        setting = Setting(dtype, options.samples, options.dynamic, options.opset, options.engine)
        verdicts[dtype], excused = {}, engine_faults(options.engine, dtype)
        for name, verdict, detail in judge_all(entries, setting, options.jobs):
            verdicts[dtype][name] = verdict
            if verdict not in ("pass", "skip"):
                print(setting, name, verdict, excused.get(name, detail), sep="\t", flush=True)
            if verdict in FAULTS and name not in excused:
                problems.append(f"{name} in {dtype}: {verdict}")
            elif setting == Setting(dtype, engine=options.engine):
                problems += filter(None, [surprise(name, dtype, verdict, options.engine)])
        tally = Counter(verdicts[dtype].values())
        judged = tally.total() - sum(tally[verdict] for verdict in LEFT_OUT)
        print(f"{setting}: {tally['pass']} of {judged} pass ({tally['pass'] / max(judged, 1):.1%})", flush=True)
    if options.write_page:
        write_page(verdicts)
    sys.exit("\n".join(problems) or None)


main()
