"""`hf:NAME` with the other options and commands."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

from tests.architectures.transformers_zoo import tokens
from tests.helpers.huggingface import save_tiny, save_tokenizer
from tests.helpers.parity import assert_fully_traced
from tracemark import model_loading
from tracemark.converter.checking.trials import Variation
from tracemark.runtime import Model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder, "gpt2", "AutoModelForCausalLM", n_layer=1)
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def loaded(folder):
    return model_loading.load_pretrained(f"hf:{folder}")


@pytest.fixture(autouse=True)
def exported_once(loaded, monkeypatch):
    monkeypatch.setattr("tracemark.huggingface.pretrained.Pretrained", lambda name, weights: loaded)


def test_a_bundle_has_the_models_files_and_the_users(tracemark):
    Path("mine.json").write_text("{}")
    code, printed = tracemark("convert", "hf:tiny", "-o", "release", "--to", "bundle", "--file", "config=mine.json")
    assert (code, "\nchecked against eager PyTorch: relative error" in printed) == (0, True), printed
    names = {role: path.name for role, path in Model.open("release").files.items()}
    assert names == {
        "config": "mine.json",
        "generation_config": "generation_config.json",
        "tokenizer": "tokenizer.json",
    }


def test_an_onnx_file_takes_and_returns_the_cache(tracemark, folder):
    eager = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert tracemark("convert", "hf:tiny", "-o", "m.onnx")[0] == 0
    assert_fully_traced("m.onnx")
    session, ids = onnxruntime.InferenceSession("m.onnx"), np.array([[5, 6, 7]])
    assert [one.name for one in session.get_outputs()] == ["logits", "present_key_0", "present_value_0"]
    key = value = np.zeros((1, 4, 0, 8), np.float32)
    for start, end in ((0, 2), (2, 3)):
        given = {"input_ids": ids[:, start:end], "attention_mask": np.ones((1, end), np.int64)}
        logits, key, value = session.run(None, given | {"past_key_0": key, "past_value_0": value})
    np.testing.assert_allclose(logits, eager(torch.tensor(ids)).logits[:, -1].detach(), atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*computed in fp32 here")
@pytest.mark.parametrize("options", ["int8", "fp16 --convert-io"])
def test_a_low_precision_reports_its_error_and_passes(tracemark, options):
    code, printed = tracemark("convert", "hf:tiny", "-o", "m.tmk", "--json", "--precision", *options.split())
    check = json.loads(printed)["check"]
    assert (code, check["passed"], "close" in check["verdict"], 1e-4 < check["error"] < 0.1) == (0, True, True, True)
    assert check["cosine"] > 0.99 and check["top_token_agreement"] > 0.8


@pytest.mark.parametrize(("factor", "precision"), [(1.01, "fp32"), (np.nan, "int8")])
def test_a_wrong_result_fails_and_is_not_written(tracemark, loaded, monkeypatch, factor, precision):
    trials = loaded.trials(Variation())
    trials[0][-1].expected["logits"] *= factor
    monkeypatch.setattr(loaded.converter, "_own_trials", lambda variation: trials)
    code, printed = tracemark("convert", "hf:tiny", "-o", "m.tmk", "--precision", precision)
    assert (code, "failed the check" in printed, Path("m.tmk").exists()) == (1, True, False), printed
    assert "logits for input_ids [3, 1], attention_mask [3, 17]" in printed


def test_check_compare_and_other_weights(tracemark):
    assert tracemark("check", "hf:tiny") == (0, "every op converts for the target standard\n")
    np.savez("x.npz", **{name: one.flip(1) for name, one in tokens(3, 9).items()})  # padded on the left
    assert tracemark("convert", "hf:tiny", "-o", "m.tmk")[0] == 0
    code, printed = tracemark("compare", "hf:tiny", "m.tmk", "--inputs", "x.npz")
    assert code == 0, printed

    tuned = save_tiny("tuned", "gpt2", "AutoModelForCausalLM", n_layer=1, initializer_range=0.1)
    code, printed = tracemark("convert", "hf:tiny", "-o", "m.tmk", "--weights", "tuned/model.safetensors")
    assert (code, "not checked" in printed) == (0, True), printed
    given = tokens(1, 9)
    np.testing.assert_allclose(
        Model.open("m.tmk").run(**given)["logits"], tuned(**given).logits[:, -1].detach(), atol=1e-4
    )
