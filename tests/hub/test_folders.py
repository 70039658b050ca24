"""Hub folders of tiny models, run in plain ONNX Runtime as the libraries run them."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from tests.helpers.huggingface import save_tiny, save_tokenizer
from tracemark import bundles, debugging
from tracemark.errors import ArtifactError, ConversionError, UsageError
from tracemark.huggingface import convert_for_hub
from tracemark.huggingface.hub.tasks import HubCausal
from tracemark.runtime import Model

pytestmark = pytest.mark.filterwarnings("ignore:the converted model does not take every size")

IDS = np.array([[5, 6, 7, 8, 9], [10, 11, 12, 13, 14]])
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]


def read(path):
    return json.loads(Path(path).read_text())


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def run(session, **inputs):
    """Fills in the caches that are missing, as transformers.js does."""
    for one in session.get_inputs():
        sizes = [size if isinstance(size, int) else len(IDS) * (size == "batch_size") for size in one.shape]
        inputs.setdefault(one.name, np.zeros(sizes, np.float32))
    return dict(zip((one.name for one in session.get_outputs()), session.run(None, inputs), strict=True))


def as_past(outputs):
    return {name.replace("present", "past_key_values"): one for name, one in outputs.items() if name != "logits"}


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("hub")
    model = save_tiny(source, "gpt2", "AutoModelForCausalLM", eos_token_id=3, pad_token_id=3)
    save_tokenizer(source)
    special = {"eos_token": "w3", "pad_token": "w3", "extra_special_tokens": ["w4"]}
    write(source / "tokenizer_config.json", {"tokenizer_class": "TokenizersBackend", **special})
    (source / "chat_template.jinja").write_text("{% for one in messages %}{{ one.content }} w3 {% endfor %}")
    assert convert_for_hub(source, folder).passed
    return model, folder


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("hub")
    model = save_tiny(source, "t5", "AutoModelForSeq2SeqLM", decoder_start_token_id=1, d_kv=16)
    write(source / "config.json", {k: v for k, v in read(source / "config.json").items() if k != "num_decoder_layers"})
    assert convert_for_hub(source, folder, external_data=True).passed
    return model, folder


@pytest.fixture
def embedder(tmp_path):
    save_tiny(source := tmp_path / "source", "bert", num_hidden_layers=1)
    newer = {"type": "sentence_transformers.sentence_transformer.modules.pooling.Pooling"}
    write(source / "modules.json", [MODULES[0], MODULES[1] | newer])
    write(source / "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    write(source / "sentence_bert_config.json", {"max_seq_length": 64})
    return source


def test_a_causal_model_gives_every_position_and_takes_the_callers_positions(causal):
    model, folder = causal
    session, positions = onnxruntime.InferenceSession(folder / "onnx/model.onnx"), np.arange(10).reshape(2, 5)
    given = {"input_ids": IDS, "attention_mask": MASK, "position_ids": positions}
    expected = model(**{name: torch.tensor(one) for name, one in given.items()}).logits.detach()
    first = run(session, **{name: one[:, :2].copy() for name, one in given.items()})
    rest = run(session, input_ids=IDS[:, 2:], attention_mask=MASK, position_ids=positions[:, 2:], **as_past(first))
    np.testing.assert_allclose(np.concatenate([first["logits"], rest["logits"]], 1), expected, atol=1e-4)
    caches = [f"past_key_values.{layer}.{kind}" for layer in (0, 1) for kind in ("key", "value")]
    assert [one.name for one in session.get_inputs()][3:] == list(as_past(first)) == caches


def test_genai_is_told_the_cache_and_pads_with_a_token_that_no_chat_holds(causal):
    config = read(causal[1] / "genai_config.json")
    decoder = config["model"]["decoder"]
    key = onnxruntime.InferenceSession(causal[1] / decoder["filename"]).get_inputs()[-2]
    assert key.name == decoder["inputs"]["past_key_names"] % (decoder["num_hidden_layers"] - 1)
    assert key.shape[1::2] == [decoder["num_key_value_heads"], decoder["head_size"]]
    assert (config["model"]["eos_token_id"], config["model"]["pad_token_id"]) == ([3], 4)
    assert config["search"]["past_present_share_buffer"] is False


def test_settings_have_the_forms_that_older_readers_know(causal, translator):
    tokenizer = read(causal[1] / "tokenizer_config.json")
    assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast" and "messages" in tokenizer["chat_template"]
    assert tokenizer["additional_special_tokens"] == ["w4"] and "extra_special_tokens" not in tokenizer
    assert read(translator[1] / "config.json")["num_decoder_layers"] == 2


def test_one_decoder_serves_the_first_step_and_the_later_ones(translator):
    model, folder = translator
    paths = (folder / f"onnx/{name}.onnx" for name in ("encoder_model", "decoder_model_merged"))
    encoder, decoder = map(onnxruntime.InferenceSession, paths)
    expected = model(torch.tensor(IDS), torch.tensor(MASK), decoder_input_ids=torch.tensor(IDS[:, :3])).logits.detach()
    encoded = run(encoder, input_ids=IDS, attention_mask=MASK)["last_hidden_state"]
    source = {"encoder_hidden_states": encoded, "encoder_attention_mask": MASK}
    first = run(decoder, input_ids=IDS[:, :2], use_cache_branch=np.array([False]), **source)
    later = {"input_ids": IDS[:, 2:3], **source, **as_past(first)}
    second = run(decoder, use_cache_branch=np.array([True]), **later)
    np.testing.assert_allclose(np.concatenate([first["logits"], second["logits"]], 1), expected, atol=1e-4)
    sides = [f"{side}.{kind}" for side in ("decoder", "encoder") for kind in ("key", "value")]
    caches = [f"past_key_values.{layer}.{one}" for layer in (0, 1) for one in sides]
    assert [one.name for one in decoder.get_inputs()][4:] == list(as_past(first)) == caches
    zeros = {name: np.zeros_like(later[name][:, :, :1]) for name in caches}
    with pytest.raises(Exception, match="the cache must be empty"):
        run(decoder, use_cache_branch=np.array([False]), **later | zeros)


def test_a_head_size_that_optimum_would_not_guess_is_left_open(translator):
    decoder = onnxruntime.InferenceSession(translator[1] / "onnx/decoder_model_merged.onnx")
    assert decoder.get_inputs()[-1].shape == ["batch_size", 4, "cached_source", "head_size_16"]


def test_external_data_has_the_name_that_is_downloaded(translator):
    assert len(list(translator[1].glob("onnx/*.onnx_data"))) == 2
    assert read(translator[1] / "config.json")["transformers.js_config"]["use_external_data_format"] is True


def test_an_error_leads_to_one_line_from_the_folder_or_its_file(translator):
    path = translator[1] / "onnx/encoder_model.onnx"
    with pytest.raises(Exception, match="Gather") as failure:
        run(onnxruntime.InferenceSession(path), input_ids=IDS * 1000, attention_mask=MASK)
    for artifact in (translator[1], path):
        found = debugging.explain(artifact, str(failure.value))
        assert [match.part for match in found.matches] == ["encode"] and "self.embed_tokens(input_ids)" in str(found)
    first, second = ({op.name for op in one.operations} for one in debugging.read_debug_infos(translator[1]))
    assert first.isdisjoint(second)


def test_tracemarks_own_tools_take_the_folder(causal, translator, tracemark):
    (translator[1] / "README.md").write_text("A model card")
    assert bundles.verify(translator[1]).format == "hub"
    status, printed = tracemark("inspect", translator[1])
    assert status == 0 and "use_cache_branch" in printed and "modeling_t5.py" in printed
    status, printed = tracemark("strip", translator[1], "--symbols", "t5.symbols")
    assert status and "--debug none" in printed
    with Model.open(translator[1]) as model:
        expected = translator[0].encoder(torch.tensor(IDS), torch.tensor(MASK)).last_hidden_state.detach()
        np.testing.assert_allclose(model["encode"].run(IDS, MASK)["last_hidden_state"], expected, atol=1e-4)
    with Model.open(causal[1]) as model, pytest.raises(UsageError, match="to an asset or a bundle"):
        assert model.files["tokenizer"] == causal[1] / "tokenizer.json"
        model.generate("w5", max_new_tokens=1)


@pytest.mark.sweep
def test_compare_exports_the_model_as_the_folder_has_it(tracemark):
    save_tiny("source", "llama", "AutoModelForCausalLM", num_hidden_layers=1)
    weights = "hf:source/config.json", "--weights", "source/model.safetensors"
    assert tracemark("convert", *weights, "--to", "hub", "-o", "out")[0] == 0
    caches = {f"past_key_values.0.{kind}": np.zeros((2, 2, 0, 8), np.float32) for kind in ("key", "value")}
    np.savez("x.npz", input_ids=IDS, attention_mask=MASK, position_ids=MASK.cumsum(1) - 1, **caches)
    status, printed = tracemark("compare", *weights, "out", "--inputs", "x.npz")
    assert status == 0 and "logits" in printed, printed


def test_each_library_is_pointed_to_the_file_of_a_precision(embedder, tracemark):
    status, printed = tracemark("convert", f"hf:{embedder}", "--to", "hub", "-o", "out", "--precision", "fp16")
    assert status == 0 and "checked against eager PyTorch" in printed
    (graph,) = Path("out").glob("onnx/*")
    assert graph.name == "model_fp16.onnx" and read("out/config.json")["transformers.js_config"]["dtype"] == "fp16"
    settings = {"max_seq_length": 64, "model_args": {"file_name": "onnx/model_fp16.onnx"}}
    assert read("out/sentence_bert_config.json") == settings
    assert read("out/modules.json") == MODULES and read("out/1_Pooling/config.json")["pooling_mode_mean_tokens"]


@pytest.mark.parametrize("change", [{"path": "../1_Pooling"}, {"type": "custom.Pooling"}, {"path": None}])
def test_a_module_whose_files_are_not_known_is_refused(embedder, tmp_path, change):
    write(embedder / "modules.json", [MODULES[0], MODULES[1] | change])
    with pytest.raises(ConversionError, match="a module that a hub folder cannot hold"):
        convert_for_hub(embedder, tmp_path / "out")


def test_a_recurrent_model_is_refused(tmp_path):
    save_tiny(tmp_path / "source", "mamba", "AutoModelForCausalLM")
    with pytest.raises(ConversionError, match="does not keep plain keys and values"):
        convert_for_hub(tmp_path / "source", tmp_path / "out")


def test_a_graph_that_fails_its_check_leaves_nothing(tmp_path, monkeypatch):
    save_tiny(tmp_path / "source", "llama", "AutoModelForCausalLM", num_hidden_layers=1)
    step = HubCausal._run
    monkeypatch.setattr(HubCausal, "_run", lambda *given: (made := step(*given)) | {"logits": made["logits"].flip(1)})
    with pytest.raises(ConversionError, match="failed the check"):
        convert_for_hub(tmp_path / "source", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_bad_usage_is_refused_before_the_model_is_loaded(tracemark, tmp_path):
    for arguments, reason in [(["model.pt2"], "hf:NAME"), (["hf:absent", "--cut", "encoder"], "and no others")]:
        status, printed = tracemark("convert", *arguments, "--to", "hub", "-o", "out")
        assert status and reason in " ".join(printed.replace("│", "").split())
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ArtifactError, match="must be new or empty"):
        convert_for_hub("absent", tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize(("kind", "head"), [("llama", "CausalLM"), ("t5", "Seq2SeqLM")])
def test_text_serves_as_samples(tracemark, kind, head):
    save_tiny("source", kind, f"AutoModelFor{head}", decoder_start_token_id=1)
    save_tokenizer(Path("source"))
    Path("text.txt").write_text(" ".join(f"w{number % 97}" for number in range(300)))
    options = "--precision", "int8-static", "--sample-text", "text.txt"
    status, printed = tracemark("convert", "hf:source", "--to", "hub", "-o", "out", *options)
    assert status == 0 and "checked against eager PyTorch" in printed, printed
    assert any(op.kind == "QuantizeLinear" for op in debugging.read_debug_infos("out")[-1].operations)
