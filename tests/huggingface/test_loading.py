"""Which class is loaded, and what is refused."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

from tests.helpers.huggingface import save_tiny
from tracemark.errors import TracemarkWarning
from tracemark.huggingface.companions import companions
from tracemark.huggingface.loading import load_model
from tracemark.huggingface.repository import Repository


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drop_weights(folder, prefix):
    path = Path(folder, "model.safetensors")
    save_file({key: one.clone() for key, one in load_file(path).items() if not key.startswith(prefix)}, path)


@pytest.fixture
def refusal(tracemark):
    def sentence(name):
        code, printed = tracemark("convert", f"hf:{name}", "-o", "m.tmk")
        assert (code, printed.count("\n"), Path("m.tmk").exists()) == (1, 1, False), printed
        return printed

    return sentence


@pytest.mark.parametrize(
    ("model_type", "head", "architectures", "wanted"),
    [
        ("bert", "AutoModelForMaskedLM", ["BertForMaskedLM"], "BertForMaskedLM"),
        ("bert", "AutoModel", None, "BertModel"),
        ("gpt2", "AutoModelForCausalLM", None, "GPT2LMHeadModel"),
        ("gpt2", "AutoModel", ["GPT2Model"], "GPT2Model"),
        ("t5", "AutoModelForSeq2SeqLM", ["T5WithLMHeadModel"], "T5ForConditionalGeneration"),
        ("t5", "AutoModel", ["T5Model"], "T5ForConditionalGeneration"),
        ("bert", "AutoModel", ["pipeline"], "BertModel"),
    ],
)
def test_the_class_follows_the_config(tmp_path, model_type, head, architectures, wanted):
    save_tiny(tmp_path, model_type, head)
    edit_config(tmp_path, architectures=architectures)
    assert type(load_model(Repository.find(str(tmp_path))).model).__name__ == wanted


def test_no_weight_is_made_up(refusal):
    save_tiny("tiny", "bert")
    drop_weights("tiny", "pooler.")
    assert load_model(Repository.find("tiny")).model.pooler is None
    drop_weights("tiny", "encoder.layer.1.output.dense.")
    assert "lacks weights that fit encoder.layer.1.output.dense.bias and" in refusal("tiny")
    save_tiny("tiny", "bert")
    edit_config("tiny", vocab_size=7)
    assert "lacks weights that fit embeddings.word_embeddings.weight," in refusal("tiny")


def test_a_weight_that_only_training_reads_may_be_missing(tracemark):
    save_tiny("tiny", "wav2vec2", "AutoModelForCTC", mask_time_prob=0.05)
    assert "wav2vec2.masked_spec_embed" in load_file("tiny/model.safetensors")
    drop_weights("tiny", "wav2vec2.masked_spec_embed")
    code, printed = tracemark("convert", "hf:tiny", "-o", "m.tmk")
    assert (code, "\nchecked against eager PyTorch" in printed) == (0, True), printed


def test_code_that_comes_with_a_model_is_not_run(refusal):
    save_tiny("tiny", "bert")
    Path("tiny/own.py").write_text("open('ran', 'w')")
    edit_config(
        "tiny", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"}, attn_implementation="own/kernel"
    )
    assert load_model(Repository.find("tiny")).model.config._attn_implementation == "sdpa"
    for changes in ({"architectures": ["Own"]}, {"model_type": "own"}):
        edit_config("tiny", **changes)
        assert "needs code of its own" in refusal("tiny")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("model_type", "head", "changes", "message"),
    [
        ("bert", "AutoModel", {"model_type": "novel"}, "'novel', which transformers does not know"),
        ("bert", "AutoModel", {"quantization_config": {"bits": 4}}, "already quantised"),
        ("bert", "AutoModel", {"hidden_size": "wide"}, "cannot read config.json"),
        ("bert", "AutoModelForMultipleChoice", {}, "does not run on the usual inputs"),
        ("mamba", "AutoModelForCausalLM", {}, "such as a recurrent one"),
        ("llava", "AutoModelForImageTextToText", {}, "mixes other media"),
    ],
)
def test_a_model_that_is_not_converted(refusal, model_type, head, changes, message):
    save_tiny("tiny", model_type, head)
    edit_config("tiny", **changes)
    assert message in refusal("tiny")


def test_a_folder_that_is_not_a_model(refusal):
    Path("tiny").mkdir()
    assert "no config.json is found" in refusal("tiny")
    Path("tiny/config.json").write_text("{")
    assert "cannot read config.json" in refusal("tiny")
    Path("tiny/config.json").write_text('{"model_type": "bert"}')
    assert "cannot load tiny as BertModel" in refusal("tiny")


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_names_without_a_network(refusal, offline):
    assert "the Hugging Face Hub cannot be reached" in refusal("owner/model")
    for name in ("", "./no/such/folder"):
        assert "is neither a folder nor a name" in refusal(name)


def test_a_downloaded_model_needs_no_network(offline):
    stored, commit = offline / "models--owner--model", "1" * 40
    save_tiny(stored / "snapshots" / commit, "bert")
    for path, text in ((stored / "refs/v2", commit), (stored / ".no_exist" / commit / "tokenizer.json", "")):
        path.parent.mkdir(parents=True)
        path.write_text(text)
    with pytest.warns(TracemarkWarning, match="are left out") as caught:
        repository = Repository.find("owner/model@v2")
        model = load_model(repository).model
        assert list(companions(repository, model.config)) == ["config"]
    assert (repository.revision, type(model).__name__) == (commit, "BertModel")
    warned = " ".join(str(one.message) for one in caught)
    assert [warned.count(name) for name in ("tokenizer.json", "tokenizer_config.json")] == [0, 1]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.RepositoryNotFoundError, "neither a folder nor a model"),
        (errors.GatedRepoError, "is gated"),
        (errors.RevisionNotFoundError, "no branch, tag or commit named 'v2'"),
    ],
)
def test_what_the_hub_refuses(refusal, offline, monkeypatch, kind, message):
    def download(*arguments, **options):
        raise kind("refused", response=SimpleNamespace(headers={}, request=None))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert message in refusal("owner/model@v2")


def test_without_transformers(refusal, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("tracemark.huggingface.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install --upgrade transformers" in refusal("tiny")
