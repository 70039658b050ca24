import json
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from examples import tiny_decoder
from tracemark import Converter
from tracemark.errors import TracemarkWarning

FACTORY = f"{tiny_decoder.__file__}:build"


def test_a_warning_keeps_its_lines_and_cannot_drive_the_terminal(tracemark, monkeypatch):
    def app():
        sys.exit(warnings.formatwarning("one\n  two\x1b[2J\r", TracemarkWarning, "model.py", 1))

    monkeypatch.setattr("tracemark.cli.app.app", app)
    assert tracemark()[0] == "warning: one\n  two\\x1b[2J\\r\n"


def test_convert_run_and_inspect(tracemark):
    tokens = torch.randint(256, (1, 5))
    np.savez("named.npz", tokens=tokens)
    np.savez("positional.npz", tokens)
    assert tracemark("convert", FACTORY, "-o", "m.tmk")[0] == 0

    code, printed = tracemark("run", "m.tmk", "--inputs", "named.npz", "-o", "out.npz")
    assert (code, printed.split("  ")[0]) == (0, "logits: float32[1, 5, 256]")
    want = tiny_decoder.build()[0](tokens)["logits"].detach()
    np.testing.assert_allclose(np.load("out.npz")["logits"], want, atol=1e-4)
    (summary,) = json.loads(tracemark("run", "m.tmk", "--inputs", "positional.npz", "--json")[1])["outputs"]
    assert summary["max"] == pytest.approx(want.max().item(), abs=1e-4)

    code, printed = tracemark("inspect", "m.tmk")
    assert code == 0
    assert "input   tokens: int64[batch, length]" in printed
    assert any("tiny_decoder.py:11" in line and "RMSNormalization" in line for line in printed.splitlines())


def test_a_saved_program_converts_to_onnx(tracemark):
    torch.export.save(torch.export.export(torch.nn.GELU(), (torch.ones(2),)), "m.pt2")
    code, printed = tracemark("convert", "m.pt2", "-o", "m.onnx", "--opset", "18", "--timings")
    assert code == 0
    steps = {name: float(time) for time, name in re.findall(r"([\d.]+) ms  (.*)", printed)}
    assert {"start up", "load the model", "import", "simplify", "write"} <= steps.keys()
    assert steps.pop("in all") == pytest.approx(sum(steps.values()), abs=2)
    (entry,) = json.loads(tracemark("inspect", "m.onnx", "--json")[1])["entry_points"]
    assert "Erf" in [op["kind"] for op in entry["operations"]]
    assert all(op["source_locations"] for op in entry["operations"])


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("convert absent.pt2 -o m.tmk", 1, "there is no file absent.pt2"),
        ("convert weights.pt -o m.tmk", 1, "weights.pt is not a program saved by torch.export.save"),
        ("convert absent_module:build -o m.tmk", 1, "cannot import absent_module"),
        ("convert os:absent -o m.tmk", 1, "no function named 'absent'"),
        ("convert os:getcwd -o m.tmk", 1, "must return an ExportedProgram"),
        ("convert m.pt2 -o m.bin", 2, "must end in .tmk or .onnx"),
        ("convert m.pt2 -o m.tmk --opset 18", 2, "only for onnx and bundle"),
        ("convert m.pt2", 2, "--output"),
        ("inspect weights.pt", 1, "neither a Tracemark asset nor"),
        ("inspect .", 1, ". has no manifest.json"),
        ("run weights.pt", 1, "neither a Tracemark asset nor"),
        ("run relu.tmk", 1, "input 'input' is missing; expected float32[2]. Give the inputs with --inputs"),
        ("profile relu.tmk", 1, "Give the inputs with --inputs"),
        ("run relu.tmk --check-finite --low-memory", 2, "has no use for it"),
        ("run relu.tmk --inputs relu.tmk", 1, "not an .npz file"),
        ("run relu.tmk --inputs weights.pt", 1, "not an .npz file"),
        ("run relu.tmk --entrypoint other", 1, "the model has main"),
    ],
)
def test_bad_input_gets_a_message(tracemark, arguments, code, message):
    torch.save({"weight": torch.ones(2)}, "weights.pt")
    Converter().add_pytorch_module(torch.nn.ReLU(), (torch.ones(2),)).convert().save_asset("relu.tmk")
    got, printed = tracemark(*arguments.split())
    assert (got, message in printed) == (code, True), printed
    assert not Path("m.tmk").exists()


def test_names_from_an_artifact_cannot_drive_the_terminal(tracemark):
    converter = Converter().add_pytorch_module(torch.nn.ReLU(), (torch.ones(2),), input_names=["\x1b[2J[bold]\nx"])
    converter.convert().save_asset("m.tmk")
    assert "input   \\x1b[2J[bold]\\nx: float32[2]" in tracemark("inspect", "m.tmk")[1]


def test_check_lists_what_cannot_be_converted(tracemark):
    Path("with_custom_op.py").write_text("from examples.custom_op import build, converter")
    code, printed = tracemark("check", "with_custom_op:converter", "--target", "asset")
    assert (code, "return quick_gelu(x + 1, 1.702)" in printed) == (1, True)
    (refusal,) = json.loads(tracemark("check", "with_custom_op:converter", "--json")[1])["refusals"]
    assert refusal["location"].endswith("custom_op.py:20:16")
    assert tracemark("check", "with_custom_op:build") == (0, "every op converts for the target standard\n")
