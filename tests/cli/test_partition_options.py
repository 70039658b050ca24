import json
import re
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
import torch

from tests.helpers import simulated_gpu
from tests.helpers.denoising import Sampler, noise
from tests.helpers.huggingface import save_tiny
from tests.helpers.parity import arrays, assert_same
from tracemark.debugging import read_debug_infos
from tracemark.formats.opening import open_artifact

FACTORIES = """
import torch
from tests.helpers.denoising import Sampler, converter, in_float64, noise
from tracemark import Converter

def sampler():
    return converter(Sampler())

def doubling():
    return converter(Sampler(in_float64))

def layer():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 4), (torch.ones(2, 4),), ({0: torch.export.Dim("batch")},)

def heads():
    both, encoder = Converter(), torch.nn.Linear(8, 8)
    for name, width in (("tag", 2), ("rate", 1)):
        model = torch.nn.Sequential(encoder, torch.nn.Tanh(), torch.nn.Linear(8, width))
        both.add_pytorch_module(model, (torch.ones(2, 8),), entrypoint_name=name)
    return both
"""


@pytest.fixture
def convert(tracemark):
    Path("part_factories.py").write_text(FACTORIES)
    return lambda model, options: tracemark("convert", f"part_factories.py:{model}", *options.split())


@pytest.fixture
def report(convert):
    def dry_run(model, options):
        code, printed = convert(model, f"{options} --dry-run --json")
        assert code == 0, printed
        return json.loads(printed)["partition_report"]

    return dry_run


def test_a_dry_run_prints_the_parts_and_writes_nothing(convert):
    for output in ("", "-o m.tmk", "--to bundle", "--to tensorrt --profile batch=1,2,4", "--engines"):
        code, printed = convert("heads", f"--share --dry-run {output}")
        assert (code, printed.splitlines()[:2]) == (0, ["tag: shared -> tag_head", "rate: shared -> rate_head"])
    assert not list(Path().glob("m*"))


def test_cuts_are_named_renamed_and_checked_against_eager(convert, tracemark):
    code, printed = convert(
        "sampler", "-o m.tmk --cut ends=text --cut ends=decoder --cut unet=unet --rename-part unet=u"
    )
    assert (code, "checked against eager PyTorch: relative error" in printed) == (0, True), printed
    assert {"ends_1", "u", "ends_2"} <= set(open_artifact("m.tmk").parts)
    np.savez("x.npz", *(inputs := noise(3)))
    assert tracemark("run", "m.tmk", "--inputs", "x.npz", "-o", "y.npy")[0] == 0
    assert_same([np.load("y.npy")], arrays(Sampler()(*inputs)))


def test_each_strategy_has_its_options(report):
    assert report("heads", "--share-module 0")["entry_points"]["tag"] == ["0", "tag_head"]
    assert len(report("heads", "--share-module tag=1 --share-module rate=1 --max-part-size 1K")["parts"]) == 3
    assert report("heads", "--share --cut-after first=linear")["entry_points"]["tag"] == [
        "first",
        "shared_1",
        "tag_head",
    ]
    assert max(part["weight_bytes"] for part in report("heads", "--max-part-size 290")["parts"]) == 288
    for options, ops in (("--unsupported aten.tanh", 1), ("--unsupported tanh --min-ops 2", 3)):
        fallbacks = (part for part in report("heads", options)["parts"] if part["fallbacks"])
        assert next(fallbacks)["op_count"] == ops
    refusals = [one for part in report("doubling", "--split-for tensorrt")["parts"] for one in part["fallbacks"]]
    assert refusals and all("float64" in one["reason"] and "denoising.py:" in one["location"] for one in refusals)


def test_one_part_as_an_onnx_file(convert):
    assert convert("heads", "-o m.onnx --share --entrypoint shared")[0] == 0
    assert read_debug_infos("m.onnx")[0].identifier == "shared"


def test_an_assets_engines_are_used_or_bypassed(convert, tracemark, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    simulated_gpu.remember_graphs(monkeypatch)
    code, printed = convert("layer", "-o m.tmk --engines --onnx-fallback --profile batch=1,2,4 --compute-capability 89")
    assert code == 0 and "the ONNX fallback was run" in printed, printed
    assert re.search(r"has     an ONNX fallback, for ONNX Runtime 1\.\d+ or later", tracemark("inspect", "m.tmk")[1])
    assert open_artifact("m.tmk").parts["main"].engine.settings["compute_capabilities"] == [89]
    torch.manual_seed(0)
    want = torch.nn.Linear(4, 4)(x := torch.randn(9, 4))
    np.save("x.npy", x)

    def run(*options):
        return tracemark("run", "m.tmk", "--inputs", "x.npy", "-o", "y.npy", *options)

    device = simulated_gpu.Device(monkeypatch)
    # Only the engine has a profile, which these nine rows are beyond.
    for options in ((), ("--onnx-fallback",)):
        assert "was built for batch at most 4" in run(*options)[1]
    assert run("--no-engines")[0] == 0
    assert_same([np.load("y.npy")], arrays(want))
    with pytest.warns(UserWarning, match="through its ONNX fallback"):
        assert "no harmful NaN" in run("--no-engines", "--check-finite")[1]
        assert tracemark("compare", "m.tmk", "m.tmk", "--inputs", "x.npy")[0] == 0
    device.failure = "the plan is for another GPU"
    assert "(--onnx-fallback)" in run()[1]
    with pytest.warns(UserWarning, match="runs on ONNX Runtime instead"):
        assert run("--onnx-fallback")[0] == 0
    assert re.search(r"--profile batch=1,\d+,\d+.*--guess-profiles", convert("layer", "-o m.tmk --engines")[1])
    assert convert("layer", "-o m.tmk --engines --profile batch=1,2,4 --compute-capability 89")[0] == 0
    assert "has no ONNX to run in place of its engines" in run("--no-engines")[1]
    assert "or an asset with --engines --onnx-fallback" in run("--check-finite")[1]
    printed = tracemark("inspect", "m.tmk")[1]
    assert "batch: from 1 to 4" in printed and "no ONNX fallback" in printed


def test_a_hugging_face_model_is_partitioned(tracemark):
    save_tiny("llama", "llama", "AutoModelForCausalLM")
    code, printed = tracemark("convert", "hf:llama", "-o", "m.tmk", "--cut", "first=*.layers.0")
    assert (code, "checked against eager PyTorch: relative error" in printed) == (0, True), printed
    assert any("first" in name for name in open_artifact("m.tmk").parts)


@pytest.mark.sweep
def test_a_hugging_face_model_gets_engines_in_its_asset(tracemark):
    save_tiny("llama", "llama", "AutoModelForCausalLM")
    options = "-o m.tmk --cut first=*.layers.0 --engines --onnx-fallback --guess-profiles --compute-capability 89"
    code, printed = tracemark("convert", "hf:llama", *options.split())
    assert code == 0, printed
    assert all(part.engine or "checks" in name for name, part in open_artifact("m.tmk").parts.items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--cut 0", "except in a --dry-run"),
        ("--dry-run --tf32", "only for tensorrt"),
        ("-o m.onnx --cut 0", "an ONNX file holds one part"),
        ("-o m.tmk --cut a=0 --cut 1", "or of none"),
        ("-o m.tmk --cut 0 --cut 0", "given twice"),
        ("-o m.tmk --cut-after a=", "is empty"),
        ("-o m.tmk --share --share-module 0", "leave out --share"),
        ("-o m.tmk --share-module 0 --share-module 1", "ENTRYPOINT=MODULE for each"),
        ("-o m.tmk --min-ops 3", "needs --split-for or --unsupported"),
        ("-o m.tmk --max-part-size 0", "at least one byte"),
        ("-o m.tmk --rename-part a", "has no ="),
        ("-o m.onnx --engines", "only for asset"),
        ("-o m --to tensorrt --engines", "only for asset"),
        ("-o m.onnx --provider cuda", "only for asset"),
        ("-o m.tmk --provider cuda --engines", "the ONNX of --onnx-fallback"),
        ("-o m.tmk --onnx-fallback", "needs --engines"),
        ("-o m.tmk --profile batch=1,2,4", "an asset with --engines"),
    ],
)
def test_senseless_options_are_refused_before_the_model_is_loaded(convert, options, message):
    code, printed = convert("absent", options)
    assert (code, message in printed) == (2, True), printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--cut 7", "the outermost modules are: 0, 1, 2"),
        ("--cut a/b=0", "a name is made of"),
        ("--share --rename-part encoder=e", "cannot rename 'encoder'"),
        ("--split-for gpu", "the target 'gpu' is unknown"),
        ("--unsupported tan_h", "did you mean 'tanh'"),
        ("--max-part-size 8", "no part can keep to 8 bytes"),
    ],
)
def test_options_that_do_not_fit_the_model_get_a_message(convert, options, message):
    code, printed = convert("heads", f"-o m.tmk {options}")
    assert (code, message in printed, Path("m.tmk").exists()) == (1, True, False), printed


def test_an_asset_is_compiled_for_a_provider_and_can_be_run_on_another(convert, tracemark):
    assert "choose one of: cpu" in convert("absent", "-o m.tmk --provider gpu")[1]
    assert convert("layer", "-o m.tmk --provider cuda")[0] == 0
    assert open_artifact("m.tmk").provider == "CUDAExecutionProvider"
    np.save("x.npy", np.ones((3, 4), np.float32))
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        assert "TRACEMARK_ONNXRUNTIME=onnxruntime-gpu pip install" in tracemark("run", "m.tmk", "--inputs", "x.npy")[1]
    code, printed = tracemark("run", "m.tmk", "--inputs", "x.npy", "--provider", "cpu")
    assert (code, "float32[3, 4]" in printed) == (0, True), printed


def test_run_refuses_senseless_options(tracemark):
    for options in ("--no-engines --onnx-fallback", "--check-finite --onnx-fallback"):
        assert tracemark("run", "m.tmk", *options.split())[0] == 2
