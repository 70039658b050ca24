import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.helpers.precision import language, on_runtime, precisions, tokens
from tracemark.bundles import verify


@pytest.fixture
def convert(tracemark):
    Path("factories.py").write_text(
        "from tests.helpers.precision import Language, language, tokens\n"
        "from tracemark.checkpoints import weightless\n"
        "def trained():\n    return language()[1]\n"
        "def empty():\n    with weightless():\n        module = Language()\n    return module, tokens(2, 8)\n"
    )
    np.savez("x.npz", *tokens(2, 30))
    return lambda options, model="trained": tracemark("convert", f"factories.py:{model}", *options.split())


def test_a_budget_reports_and_its_plan_reapplies(convert):
    budget = "--precision int4 --rule fp32,module=up --inputs x.npz --inputs x.npz --min-cosine 0.9995"
    code, printed = convert(f"-o first.tmk {budget} --save-plan plan.json")
    assert (code, "on the samples: cosine 0.999" in printed, "of the error" in printed) == (0, True, True), printed
    assert precisions("first.tmk", "FusedMatMul") == {"up": "fp32"}
    assert convert("-o second.tmk --precision plan.json")[0] == 0
    assert Path("first.tmk").read_bytes() == Path("second.tmk").read_bytes()


def test_a_bundle_with_a_file_a_precision_and_no_records(convert):
    Path("vocabulary.txt").write_text("a b c")
    code, printed = convert("-o release --to bundle --file vocabulary=vocabulary.txt --precision int8 --json")
    assert (code, json.loads(printed)["bytes"] > verify("release").total_bytes) == (0, True)
    roles = {one["role"] for one in json.loads(Path("release/manifest.json").read_text())["files"]}
    assert {"vocabulary", "precision_plan"} <= roles
    assert convert("-o bare.onnx --debug none")[0] == 0
    assert b"embedding" not in Path("bare.onnx").read_bytes()


def test_a_folder_in_use_is_refused_before_the_model_is_loaded(convert):
    Path("release").mkdir()
    Path("release/notes").touch()
    refusal = 1, "error: release must be new or empty, but it holds 'notes'\n"
    assert convert("-o release --to bundle", "absent") == convert("-o release --to tensorrt", "absent") == refusal


def test_engines_with_a_profile_and_a_precision(convert):
    pytest.importorskip("tensorrt_rtx")
    options = "-o engines --to tensorrt --precision fp16 --compute-capability 8.9 --strict"
    code, printed = convert(options)
    assert (code, "ids_dim0" in printed, Path("engines").exists()) == (1, True, False), printed
    code, printed = convert(f"{options} --profile ids=1x1,2x8,4x64")
    assert (code, verify("engines").format) == (0, "tensorrt"), printed
    part, checks = json.loads(Path("engines/manifest.json").read_text())["parts"]
    assert (part["name"], checks["name"]) == ("main", "main_input_checks")
    assert (part["config"]["compute_capabilities"], "fp16" in part["config"]["precisions"]) == ([89], True)


def test_weights_come_from_a_checkpoint(convert, tracemark):
    stored = {f"ema.{name}": tensor for name, tensor in language()[0].state_dict().items()}
    save_file(stored | {"ema.stale.bias": torch.ones(1), "optimizer.step": torch.ones(1)}, "w.safetensors")
    binding = "--weights w.safetensors --key ema --drop stale --rename ema="
    assert (
        convert(f"-o m.tmk {binding}", "empty")[0] == tracemark("check", "factories.py:empty", *binding.split())[0] == 0
    )
    inputs = tokens(2, 8)
    torch.testing.assert_close(on_runtime("m.tmk", *inputs), language()[0](*inputs), rtol=1e-3, atol=1e-3)
    np.savez("x.npz", *inputs)
    assert tracemark("compare", "factories.py:empty", "m.tmk", "--inputs", "x.npz", *binding.split())[0] == 0
    assert " unexpected:" in convert("-o m.tmk --weights w.safetensors", "empty")[1]


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("-o m.tmk --precision fp17", 1, "choose one of: fp32, fp16"),
        ("-o m.tmk --precision absent.json", 1, "cannot read absent.json"),
        ("-o m.tmk --precision fp16 --rule fp32,module=nothing", 1, "matches no op"),
        ("-o m.tmk --precision int8 --min-cosine 0.9", 1, "needs samples"),
        ("-o m.tmk --precision int8 --inputs other=x.npz", 1, "lists by: main"),
        ("-o m.tmk --rule fp32,module=up", 2, "need its name"),
        ("-o m.tmk --save-plan p.json", 2, "no plan without --precision"),
        ("-o m.tmk --tf32", 2, "only for tensorrt"),
        ("-o m.onnx --file a=b", 2, "only for asset and bundle"),
        ("-o m --to bundle --file b", 2, "has no ="),
        ("-o m --to bundle --size-limit 1K", 1, "1,024"),
        ("-o m --to bundle --size-limit much", 2, "is not a size"),
        ("-o m.tmk --strict", 2, "only for tensorrt"),
        ("-o m.tmk --drop x", 2, "--weights"),
        ("-o m.tmk --debug full", 1, "none, locations, source"),
    ],
)
def test_bad_options_get_a_message(convert, options, code, message):
    got, printed = convert(options)
    assert (got, message in printed) == (code, True), printed
    assert not list(Path().glob("m*"))
