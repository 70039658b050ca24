"""The entry point `embed`, beside the sentence-transformers library, and what it leaves unchanged."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch import nn

from tests.architectures.transformers_zoo import VOCABULARY
from tests.helpers.huggingface import save_tiny
from tests.helpers.parity import assert_fully_traced
from tracemark import TracemarkWarning
from tracemark.debugging import compare
from tracemark.formats.opening import open_artifact
from tracemark.huggingface import from_pretrained
from tracemark.huggingface.pretrained import Pretrained
from tracemark.huggingface.repository import Repository
from tracemark.huggingface.sentence_configs import read_head
from tracemark.huggingface.sentence_layers import POOLING_MODES
from tracemark.partitioning import ByCut
from tracemark.precision import Budget, Policy
from tracemark.runtime import Model

library = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
pytestmark = pytest.mark.filterwarnings("ignore:the converted model does not take every size")

TEXTS = ["w7 w8 w9 w10 w11 w12", "w13", "w20 w30 w40"]
WIDTH = 32


def save_sentence_model(folder, *layers, model_type="bert", head="AutoModel", **settings):
    save_tiny(folder, model_type, head)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(5, VOCABULARY))]
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
    model = library.SentenceTransformer(modules=[modules.Transformer(str(folder)), *layers], device="cpu", **settings)
    for parameter in nn.ModuleList(layers).parameters():
        nn.init.normal_(parameter, std=0.3)
    model.save(str(folder), create_model_card=False)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def inputs_for(model, names=("input_ids", "attention_mask", "token_type_ids")):
    tokens = model.tokenizer(TEXTS, padding=True, return_tensors="np")
    return {name: tokens[name] for name in names}


def embedded(path, model):
    entry = Model.open(path)["embed"]
    outputs = entry.run(**inputs_for(model, [spec.name for spec in entry.inputs]))
    assert list(outputs) == ["sentence_embedding"]
    return outputs["sentence_embedding"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentences")
    layers = (
        modules.Pooling(WIDTH, POOLING_MODES),
        modules.Dense(6 * WIDTH, 24, use_residual=True),
        modules.Dropout(),
        modules.LayerNorm(24),
        modules.Dense(24, 24, bias=False, activation_function=nn.GELU(), use_residual=True),
        modules.Normalize(),
    )
    return folder, save_sentence_model(folder, *layers, truncate_dim=20)


@pytest.fixture(scope="module")
def converter(saved):
    return from_pretrained(saved[0])


@pytest.fixture(scope="module")
def plain(saved, tmp_path_factory):
    """The converter of the same transformer, with no sentence modules."""
    folder = shutil.copytree(saved[0], tmp_path_factory.mktemp("plain") / "model")
    (folder / "modules.json").unlink()
    return from_pretrained(folder)


@pytest.fixture
def copied(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "copy")


def test_every_kind_of_file_embeds_as_the_library_does(saved, converter, tmp_path):
    model, program = saved[1], converter.convert()
    assert program.entrypoint_names == ("main", "embed")
    program.save_asset(tmp_path / "m.tmk")
    program.save_bundle(tmp_path / "bundle")
    program.partition(ByCut("encoder.layer.0")).save_asset(tmp_path / "cut.tmk")
    program.save_onnx(tmp_path / "m.onnx", entrypoint_name="embed")
    assert program.check_result.passed
    found = [embedded(tmp_path / name, model) for name in ("m.tmk", "bundle", "cut.tmk")]
    for vectors in (*found, *onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, inputs_for(model))):
        np.testing.assert_allclose(vectors, model.encode(TEXTS), atol=1e-5)
    np.testing.assert_allclose(Model.open(tmp_path / "m.tmk").embed(TEXTS), model.encode(TEXTS), atol=1e-5)
    assert_fully_traced(tmp_path / "m.onnx")
    assert program.partition_report().entry_points == {"main": ("main",), "embed": ("main", "embed_head")}


def test_its_ops_lead_to_their_lines_and_can_be_compared(saved, converter, tmp_path):
    converter.convert().save_asset(path := tmp_path / "m.tmk", debug="source")
    table = open_artifact(path).table
    (record,) = (one for one in table.records if one.identifier == "embed_head")
    origins = [origin for op in record.operations for origin in op.origins]
    assert {"embed.pooling", "embed.dense", "embed.dense_1", "embed.normalize"} <= {one.module_path for one in origins}
    lines = table.sources["tracemark/huggingface/sentence_layers.py"].lines.values()
    assert any("functional.normalize" in line for line in lines)
    for simulate in (False, True):
        main, embed = (
            compare(converter, path, inputs_for(saved[1]), entrypoint=name, simulate=simulate)
            for name in ("main", "embed")
        )
        assert not embed.diverged and len(embed.checks) > len(main.checks) + 10


@pytest.mark.filterwarnings("ignore:.*computed in fp32 here")
@pytest.mark.parametrize("kind", ["fp32", "fp16", "samples", "budget"])
def test_main_is_as_it_is_without_embed_and_lends_it_its_precision(saved, converter, plain, tmp_path, kind):
    samples = [inputs_for(saved[1])]
    precision = {
        "fp32": None,
        "fp16": Policy("fp16", convert_io=True),
        "samples": Policy("int8-static", samples=samples),
        "budget": Policy("int8", samples=samples, budget=Budget(min_cosine=0.9999)),
    }[kind]
    (alone := plain.convert(precision=precision, check=False)).save_onnx(tmp_path / "alone.onnx")
    for given in (precision, alone.precision_plan):
        (program := converter.convert(precision=given, check=given is precision)).save_onnx(tmp_path / "m.onnx")
        assert (tmp_path / "m.onnx").read_bytes() == (tmp_path / "alone.onnx").read_bytes()
    program.save_asset(tmp_path / "m.tmk")
    vectors, expected = embedded(tmp_path / "m.tmk", saved[1]), saved[1].encode(TEXTS)
    assert vectors.dtype == ("float16" if kind == "fp16" else "float32")
    assert np.linalg.norm(vectors - expected) < 0.2 * np.linalg.norm(expected)


def test_samples_for_embed_serve_main(saved, converter):
    samples = [inputs_for(saved[1])]
    policies = (Policy("int8-static", samples=one) for one in (samples, {"embed": samples}))
    first, second = (str(converter.convert(precision=policy, check=False)) for policy in policies)
    assert first == second


def test_other_weights_replace_only_the_transformers(saved, tmp_path):
    folder, model = saved
    from_pretrained(folder, weights=folder / "model.safetensors").convert().save_asset(tmp_path / "m.tmk")
    np.testing.assert_allclose(embedded(tmp_path / "m.tmk", model), model.encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_files_of_early_releases(copied, side):
    listed = json.loads((copied / "modules.json").read_text())[:2]
    for one in listed:
        one["type"] = f"sentence_transformers.models.{one['type'].rpartition('.')[2]}"
    (copied / "modules.json").write_text(json.dumps(listed))
    keys = ["lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens", "max_tokens", "cls_token"]
    pooling = {"word_embedding_dimension": WIDTH} | {f"pooling_mode_{key}": True for key in keys}
    (copied / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (copied / "config_sentence_transformers.json").unlink()
    (copied / "sentence_bert_config.json").unlink()
    (copied / "sentence_roberta_config.json").write_text('{"max_seq_length": 9, "do_lower_case": false}')
    model, tokens = library.SentenceTransformer(str(copied), device="cpu"), torch.randn(3, 4, WIDTH)
    mask = torch.ones(3, 4).tril().long()
    mask = mask.flip(1) if side == "left" else mask
    expected = model[1]({"token_embeddings": tokens, "attention_mask": mask})["sentence_embedding"]
    torch.testing.assert_close(read_head(Repository.find(str(copied)))(tokens, mask), expected)


@pytest.mark.parametrize(
    ("model_type", "head", "named", "parts"),
    [
        ("t5", "AutoModelForSeq2SeqLM", "T5EncoderModel", ("main", "embed_head")),
        ("mpnet", "AutoModel", "MPNetForMaskedLM", ("main", "embed_head")),
        ("qwen3", "AutoModelForCausalLM", "Qwen3ForCausalLM", ("embed",)),
    ],
)
@pytest.mark.sweep
def test_a_config_that_names_another_class(tmp_path, model_type, head, named, parts):
    model = save_sentence_model(tmp_path, modules.Pooling(WIDTH, "lasttoken"), model_type=model_type, head=head)
    edit_json(tmp_path / "config.json", architectures=[named], tie_word_embeddings=True)
    edit_json(tmp_path / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    model, converter = library.SentenceTransformer(str(tmp_path), device="cpu"), from_pretrained(tmp_path)
    (program := converter.convert()).save_asset(tmp_path / "m.tmk")
    np.testing.assert_allclose(embedded(tmp_path / "m.tmk", model), model.encode(TEXTS), atol=1e-4)
    assert program.partition_report().entry_points["embed"] == parts
    if parts == ("embed",):
        samples = [{"input_ids": [[5, 6]], "attention_mask": [[1, 1]]}]
        with pytest.warns(TracemarkWarning, match="'embed' is left out"):
            program = converter.convert(precision=Policy("int8", samples=samples))
        program.save_onnx(tmp_path / "m.onnx")
        assert (program.entrypoint_names, program.check_result.passed) == (("main",), True)


@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("modules.json", "sentence_transformers.base.modules.normalize", "own", "module 'own.Normalize' is not"),
        ("modules.json", '"2_Dense"', '"../2_Dense"', "outside the model's folder"),
        ("modules.json", '"2_Dense"', '"5_Dense"', "its modules fail with"),
        ("1_Pooling/config.json", "lasttoken", "median", "pooling mode 'median'"),
        ("1_Pooling/config.json", "true", "false", "leaves out the prompt"),
        ("2_Dense/config.json", "torch.nn.modules.activation", "own", "activation 'own.Tanh'"),
        ("2_Dense/config.json", '"sentence_embedding"', '"token_embeddings"', "module_input_name='token_embeddings'"),
        ("2_Dense/config.json", "24", "23", "lacks weights that fit"),
        ("sentence_bert_config.json", "last_hidden_state", "pooler_output", "modality_config="),
    ],
)
def test_what_cannot_be_converted_leaves_embed_out(copied, monkeypatch, name, old, new, reason):
    monkeypatch.setattr(Pretrained, "_add", lambda self, entry: None)
    edit_json(copied / "config_sentence_transformers.json", prompts={"query": "w5 "})
    path = Path(copied, name)
    path.write_text(path.read_text().replace(old, new))
    with pytest.warns(TracemarkWarning, match=f"gets no entry point 'embed': .*{reason}"):
        assert not from_pretrained(copied)._heads
