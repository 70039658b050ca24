"""No command writes over a file that it reads."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.helpers.interruptions import snapshot
from tracemark import Converter, UsageError
from tracemark.checkpoints import open_checkpoint
from tracemark.debugging import strip

FACTORY = """import json, torch, kept_layers
def build():
    return kept_layers.Layer(json.load(open("config.json"))["width"], 64), (torch.ones(2, 64),)
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, module, example = tmp_path_factory.mktemp("inputs"), torch.nn.Linear(64, 64), (torch.ones(2, 64),)
    (folder / "kept_factory.py").write_text(FACTORY)
    (folder / "kept_layers.py").write_text("from torch.nn import Linear as Layer\n")
    (folder / "config.json").write_text('{"width": 64}')
    for name in ("w.safetensors", "w.tmk", "w.onnx.data"):
        save_file(module.state_dict(), folder / name)
    (folder / "shards").mkdir()
    for key, tensor in module.state_dict().items():
        save_file({key: tensor}, folder / "shards" / f"{key}.safetensors")
    index = {"weight_map": {key: f"{key}.safetensors" for key in module.state_dict()}}
    (folder / "shards/model.safetensors.index.json").write_text(json.dumps(index))
    torch.export.save(torch.export.export(module, example), folder / "m.pt2")
    np.savez(folder / "x.npz", example[0].numpy())
    program = Converter().add_pytorch_module(module, example).convert(precision="fp32")
    program.precision_plan.save(folder / "plan.json")
    program.save_asset(folder / "m.tmk")
    program.save_onnx(folder / "m.onnx", external_data=True)
    strip(folder / "m.tmk", folder / "bare.tmk")
    return folder


@pytest.fixture(autouse=True)
def copies(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(saved, tmp_path, dirs_exist_ok=True))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    os.symlink("w.safetensors", "soft.tmk")
    os.link("w.safetensors", "hard.tmk")
    os.symlink("m.pt2", "program.onnx")
    os.symlink("x.npz", "sample.tmk")
    os.link("m.tmk", "hard.npz")
    os.symlink("m.onnx.data", "data.html")


@pytest.mark.parametrize(
    "line",
    [
        "convert kept_factory.py:build --to asset -o kept_factory.py",
        "convert kept_factory:build --to onnx -o kept_layers.py",
        "convert kept_factory.py:build --to asset -o config.json",
        "convert kept_factory.py:build -o new.tmk --precision fp32 --save-plan config.json",
        "convert m.pt2 --to asset -o m.pt2",
        "convert m.pt2 -o program.onnx",
        "convert m.pt2 --weights w.safetensors --to asset -o w.safetensors",
        "convert m.pt2 --weights w.tmk -o missing/../w.tmk",
        "convert m.pt2 --weights w.safetensors -o soft.tmk",
        "convert m.pt2 --weights w.safetensors -o hard.tmk",
        "convert m.pt2 --weights w.onnx.data --external-data -o w.onnx",
        "convert m.pt2 --weights shards --to asset -o shards/bias.safetensors",
        "convert m.pt2 --weights shards --to bundle -o shards",
        "convert m.pt2 --precision fp32 --inputs x.npz -o sample.tmk",
        "convert m.pt2 -o new.tmk --precision plan.json --save-plan plan.json",
        "checkpoint w.safetensors -o w.safetensors",
        "checkpoint shards --key weight -o shards/bias.safetensors",
        "checkpoint shards/model.safetensors.index.json --key weight -o shards/bias.safetensors",
        "run m.tmk --inputs x.npz -o hard.npz",
        "run bare.tmk --symbols bare.tmk.symbols --inputs x.npz -o bare.tmk.symbols",
        "report m.onnx -o data.html",
        "strip m.tmk -o hard.npz",
        "strip m.onnx -o new.onnx --symbols m.onnx.data",
    ],
)
def test_an_input_is_never_written_over(tracemark, line):
    before = snapshot()
    status, printed = tracemark(*line.split())
    assert status and any(words in printed for words in ("would overwrite", "would replace", " holds ", " exists "))
    assert {name: content for name, content in snapshot().items() if name in before} == before


@pytest.mark.parametrize(
    "line",
    [
        "convert m.pt2 --weights shards -o shards/model.onnx --external-data",
        "convert m.pt2 --to asset -o bare --precision fp32 --save-plan plan.json",
        "convert m.pt2 --to onnx -o bare",
        "strip m.tmk -o bare.tmk --symbols other.symbols",
    ],
)
def test_an_earlier_output_is_replaced(tracemark, line):
    assert [tracemark(*line.split())[0] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("name", ["m.tmk", "m.onnx"])
def test_stripping_in_place_replaces_its_input(tracemark, name):
    before = Path(name).read_bytes()
    assert tracemark("strip", name)[0] == 0 and Path(name).read_bytes() != before


def test_a_checkpoint_keeps_the_shards_that_are_not_selected():
    with pytest.raises(UsageError, match="would overwrite"):
        open_checkpoint("shards").select("weight").save_safetensors("shards/bias.safetensors")
    assert set(open_checkpoint("shards")) == {"weight", "bias"}


@pytest.mark.parametrize("opening", [str, open_checkpoint])
def test_a_program_keeps_the_checkpoint_that_it_reads(opening):
    converter, before = Converter().add_exported_program(torch.export.load("m.pt2")), snapshot()
    program = converter.convert(weights=opening("shards"))
    for save in (program.save_asset, program.save_onnx):
        for name in os.listdir("shards"):
            with pytest.raises(UsageError, match="would overwrite"):
                save(Path("shards", name))
    with pytest.raises(UsageError, match="would overwrite"):
        converter.convert(weights=opening("w.onnx.data")).save_onnx("w.onnx", external_data=True)
    assert snapshot() == before


@pytest.mark.parametrize("command", ["run m.tmk --inputs x.npz", "profile m.tmk --inputs x.npz", "strip m.tmk"])
def test_a_file_of_another_kind_is_kept(command, tracemark):
    Converter().add_pytorch_module(torch.nn.Tanh(), (torch.ones(2),)).convert().save_asset("m.tmk")
    np.savez("x.npz", np.ones(2))
    Path("model.py").write_text("import torch\n")
    status, printed = tracemark(*command.split(), "-o", "model.py")
    assert (status, "name another" in printed, Path("model.py").read_text()) == (1, True, "import torch\n")
