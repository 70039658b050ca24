"""Each kind of model, through the command line."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from tests.architectures import transformers_zoo as zoo
from tests.helpers import pretrained
from tests.helpers.huggingface import save_tiny
from tests.helpers.parity import assert_fully_traced
from tracemark import ExecutionError, InputError, model_loading
from tracemark.debugging import read_debug_infos
from tracemark.runtime import Model

CAUSAL, TRANSLATOR = "AutoModelForCausalLM", "AutoModelForSeq2SeqLM"
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture
def convert(tracemark):
    def checked(*options, model="hf:tiny"):
        code, printed = tracemark("convert", model, *options, "--json")
        assert code == 0, printed
        return json.loads(printed)["check"]

    return checked


def shapes(specs):
    return {spec.name: spec.shape for spec in specs}


def test_a_text_classifier(convert):
    eager = save_tiny("tiny", "bert", "AutoModelForSequenceClassification", num_hidden_layers=1)
    check = convert("-o", "m.onnx")
    assert (check["passed"], check["tolerance"], 0 < check["error"] < 1e-4) == (True, 1e-3, True)
    assert_fully_traced("m.onnx")
    model, given = Model.open("m.onnx"), zoo.tokens(4, 20) | {"token_type_ids": torch.randint(2, (4, 20))}
    assert shapes(model.inputs) == dict.fromkeys(given, ("batch", "length"))
    np.testing.assert_allclose(model.run(**given)["logits"], eager(**given).logits.detach(), **CLOSE)
    operations = read_debug_infos("m.onnx")[0].operations
    assert {one.file_name.partition("/")[0] for op in operations for one in op.source_locations} == {"transformers"}
    assert "bert.pooler.dense" in {origin.module_path for op in operations for origin in op.origins}


def test_a_classifier_that_looks_for_the_end_token_takes_a_batch_of_1(convert):
    save_tiny("tiny", "bart", "AutoModelForSequenceClassification", encoder_layers=1, decoder_layers=1)
    assert convert("-o", "m.tmk")["passed"]


@pytest.mark.parametrize(
    ("model_type", "settings", "preprocessor", "sides"),
    [
        ("resnet", {"hidden_sizes": [8], "depths": [1], "embedding_size": 8}, {"size": 32}, ("height", "width")),
        ("dinov2", {"num_hidden_layers": 1}, {"size": 64, "crop_size": {"height": 48, "width": 40}}, (48, 40)),
    ],
)
def test_an_image_has_the_size_that_the_model_is_for(convert, model_type, settings, preprocessor, sides):
    save_tiny("tiny", model_type, "AutoModelForImageClassification", **settings)
    Path("tiny/preprocessor_config.json").write_text(json.dumps(preprocessor))
    assert convert("-o", "m.tmk")["passed"]
    assert shapes(Model.open("m.tmk").inputs) == {"pixel_values": ("batch", 3, *sides)}


def test_a_causal_model_gives_the_tokens_of_generate_past_its_window(convert):
    eager = save_tiny("tiny", "mistral", CAUSAL, sliding_window=4, eos_token_id=None)
    assert convert("-o", "m.tmk")["passed"]
    ids, mask = torch.randint(5, 100, (2, 6)), torch.tensor([[1] * 6, [0] * 3 + [1] * 3])
    want = eager.generate(ids, attention_mask=mask, max_new_tokens=8, do_sample=False, use_cache=True)[:, 6:]
    model = Model.open("m.tmk")
    assert (list(shapes(model.inputs)), shapes(model.outputs)) == (
        ["input_ids", "attention_mask"],
        {"logits": ("batch", zoo.VOCABULARY)},
    )
    for step in range(8):
        ids = model.run(ids, np.pad(mask, ((0, 0), (0, step)), constant_values=1))["logits"].argmax(-1)[:, None]
        assert ids[:, 0].tolist() == want[:, step].tolist()


def test_an_encoder_decoder_shares_weights_and_starts_anew_with_each_source(convert, monkeypatch):
    monkeypatch.setattr(model_loading, "load_pretrained", cache(model_loading.load_pretrained))
    eager = save_tiny("tiny", "bart", TRANSLATOR, vocab_size=20_000, encoder_layers=1, decoder_layers=2)
    assert convert("-o", "m.tmk")["passed"]
    assert Path("m.tmk").stat().st_size < 1.2 * Path("tiny/model.safetensors").stat().st_size
    model = Model.open("m.tmk")
    assert shapes(model["encode"].inputs) == dict.fromkeys(("input_ids", "attention_mask"), ("batch", "source"))
    for start in ([[5]], [[5, 6]]):
        with pytest.raises((InputError, ExecutionError), match="call encode first"):
            model["decode"].run(start)
    for batch, length in ((4, 9), (2, 15)):
        source, ids = zoo.tokens(batch, length), torch.randint(5, 100, (batch, 3))
        model["encode"].run(**source)
        got = np.stack([model["decode"].run(ids[:, [step]])["logits"] for step in range(3)], 1)
        np.testing.assert_allclose(got, eager(**source, decoder_input_ids=ids).logits.detach(), **CLOSE)

    alone = convert("-o", "m.onnx", "--entrypoint", "decode")
    assert (alone["passed"], alone["detail"].startswith("logits")) == (True, True)


SWEPT = [
    *((name, "AutoModel", {}) for name in (*zoo.ENCODERS.split(), "vit", "clip")),
    *((name, CAUSAL, {}) for name in (*zoo.DECODERS.split(), *zoo.EXPERTS.split())),
    *((name, TRANSLATOR, {}) for name in zoo.TRANSLATORS.split()),
    ("whisper", "AutoModelForSpeechSeq2Seq", {"max_source_positions": 20, "begin_suppress_tokens": None}),
]


@pytest.mark.sweep
@pytest.mark.parametrize(("model_type", "head", "settings"), SWEPT, ids=[one[0] for one in SWEPT])
def test_every_family(convert, model_type, head, settings):
    save_tiny("tiny", model_type, head, **settings)
    assert convert("-o", "m.tmk")["passed"]


@pytest.mark.pretrained
def test_a_model_from_the_hub(convert):
    eager = pretrained.workload("minilm").module.model
    assert convert("-o", "release", "--to", "bundle", model=f"hf:{eager.name_or_path}")["passed"]
    model = Model.open("release")
    given = Tokenizer.from_file(str(model.files["tokenizer"])).encode("Every op knows its line.")
    ids, mask, segments = (torch.tensor([one]) for one in (given.ids, given.attention_mask, given.type_ids))
    want = eager(ids, mask, segments).last_hidden_state.detach()
    np.testing.assert_allclose(model.run(ids, mask, segments)["last_hidden_state"], want, **CLOSE)
