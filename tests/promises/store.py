"""Stores one artifact of each format in a new folder: `python -m tests.promises.store NAME`, when a format changes."""

import json
import os
import sys
from pathlib import Path

import numpy as np

from tests.promises.stored_model import Talker, both, scoring
from tracemark.debugging import capture, compare, profile, strip
from tracemark.partitioning import ByCut
from tracemark.precision import Policy, Rule

STORED = Path(__file__).with_name("stored")
IDS = np.array([[3, 1, 4, 1], [5, 9, 2, 129], [0, 0, 7, 7]])


def store(folder):
    folder.mkdir(parents=True)
    program, scorer = both(Talker()).convert().partition(ByCut("head")), scoring(Talker()).convert()
    program.save_asset(folder / "asset.tmk", debug="source")
    strip(folder / "asset.tmk", folder / "stripped.tmk")
    (notes := folder / "notes.txt").write_text("a file of the app's own\n")
    program.save_bundle(folder / "bundle", files={"notes": notes})
    notes.unlink()
    scorer.save_onnx(folder / "inline.onnx")
    scorer.save_onnx(folder / "external.onnx", external_data=True)
    policy = Policy("fp16", rules=[Rule("fp32", module="table")])
    scoring(Talker()).convert(precision=policy).precision_plan.save(folder / "plan.json")
    capture(folder / "inline.onnx", (IDS,), "head").save(folder / "capture.npz")
    reports = {
        "profile": profile(folder / "inline.onnx", (IDS,), runs=1),
        "comparison": compare(scoring(Talker()), folder / "inline.onnx", (IDS,)),
    }
    for name, report in reports.items():
        (folder / f"{name}.json").write_text(json.dumps(report.to_json()))


if __name__ == "__main__":
    # Reports hold the path that they were given.
    store(Path(os.path.relpath(STORED / sys.argv[1])))
