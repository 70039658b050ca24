"""PEFT adapters, beside the peft library."""

import copy
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.architectures.transformers_zoo import VOCABULARY
from tests.helpers.huggingface import save_tiny, save_tokenizer
from tracemark import TracemarkError
from tracemark.huggingface import from_pretrained
from tracemark.huggingface.companions import companions
from tracemark.huggingface.repository import Repository
from tracemark.runtime import Model

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = torch.tensor([[5, 6, 7, 8], [9, 10, 11, 12]])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_tiny(folder, "llama", "AutoModelForCausalLM", num_hidden_layers=1, tie_word_embeddings=True, pad_token_id=0)
    save_tokenizer(folder)
    return folder


def save_adapter(folder, base, config=None, head="AutoModelForCausalLM", tokens=None, **options):
    model = getattr(transformers, head).from_pretrained(base, **options)
    model.resize_token_embeddings(tokens, mean_resizing=False)
    adapted = peft.get_peft_model(model, copy.deepcopy(config) or peft.LoraConfig(task_type="CAUSAL_LM")).eval()
    with torch.no_grad():
        for parameter in (one for one in adapted.parameters() if one.requires_grad):
            parameter.add_(torch.randn_like(parameter) * 0.2)
    adapted.save_pretrained(folder)
    return adapted


def merged(folder):
    from tracemark.huggingface.adapters import load_merged

    loaded = load_merged(Repository.find(str(folder)))
    assert not loaded.lacking and not any("lora" in name for name in loaded.model.state_dict())
    return loaded.model


def edit_config(folder, **changes):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_command_converts_an_adapter(base, tracemark):
    adapted = save_adapter("adapter", base)
    code, printed = tracemark("convert", "hf:adapter", "-o", "m.tmk")
    assert (code, "\nchecked against eager PyTorch" in printed) == (0, True), printed
    logits = Model.open("m.tmk").run(IDS, torch.ones_like(IDS))["logits"]
    np.testing.assert_allclose(logits, adapted(IDS).logits[:, -1].detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (peft.LoraConfig(target_modules="all-linear", use_dora=True, use_rslora=True), {}),
        (peft.LoraConfig(target_modules=["embed_tokens", "q_proj"], task_type="CAUSAL_LM"), {}),
        (peft.LoraConfig(target_modules=["lm_head"], task_type="CAUSAL_LM"), {"tokens": VOCABULARY + 3}),
        (peft.LoraConfig(modules_to_save=["lm_head"], task_type="CAUSAL_LM"), {}),
        (peft.LoraConfig(init_lora_weights="pissa", task_type="CAUSAL_LM"), {}),
        (peft.LoraConfig(task_type="SEQ_CLS"), {"head": "AutoModelForSequenceClassification", "num_labels": 5}),
        (peft.IA3Config(task_type="CAUSAL_LM"), {}),
    ],
    ids=["dora", "tied", "more tokens", "own head", "pissa", "classifier", "ia3"],
)
def test_the_merged_model_gives_what_the_adapter_does(base, tmp_path, config, options):
    adapted = save_adapter(tmp_path, base, config, **options)
    torch.testing.assert_close(merged(tmp_path)(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=1e-4)


def test_an_adapter_that_lies_beside_its_base_model(base, tmp_path):
    adapted = save_adapter(shutil.copytree(base, tmp_path / "both"), base)
    edit_config(tmp_path / "both", base_model_name_or_path="./gone")
    torch.testing.assert_close(merged(tmp_path / "both")(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=1e-4)


def test_files_come_from_the_adapter_and_else_from_the_base(base, tmp_path):
    config = save_adapter(tmp_path, base).config
    inherited = companions(Repository.find(str(tmp_path)), config)
    assert inherited["generation_config"].parent == base and '"w7"' in inherited["tokenizer"].read_text()
    (tmp_path / "tokenizer.json").write_text((base / "tokenizer.json").read_text().replace('"w7"', '"seven"'))
    (tmp_path / "generation_config.json").write_text("{}")
    own = companions(Repository.find(str(tmp_path)), config)
    assert (own["config"].parent, own["generation_config"].parent) == (base, tmp_path)
    assert '"seven"' in own["tokenizer"].read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING does more than change weights"),
        ({"peft_type": "NOVEL"}, "does not know its peft_type"),
        ({"alora_invocation_tokens": [5]}, "only some of the tokens"),
        ({"megatron_config": {"size": 1}, "megatron_core": "own"}, "would import a package"),
        ({"target_modules": ["q_proj"]}, "weights do not fit LlamaForCausalLM, as with .*v_proj"),
        ({"target_modules": ["q_proj", "v_proj", "k_proj"]}, "weights do not fit LlamaForCausalLM, as with .*k_proj"),
        ({"r": 3}, "cannot be merged into its base model: .* size mismatch"),
        ({"base_model_name_or_path": None}, "does not name its base model"),
        ({"base_model_name_or_path": "./no/such/folder"}, "is an adapter, whose base model is not found"),
    ],
)
def test_an_adapter_that_is_refused(base, tmp_path, changes, message):
    save_adapter(tmp_path, base)
    edit_config(tmp_path, **changes)
    with pytest.raises(TracemarkError, match=message):
        from_pretrained(tmp_path)


def test_a_pickle_gives_its_tensors_and_runs_nothing(base, tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    adapted, stored = save_adapter(tmp_path, base), tmp_path / "adapter_model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(stored).items()}
    stored.unlink()
    torch.save(weights, tmp_path / "adapter_model.bin")
    torch.testing.assert_close(merged(tmp_path)(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=1e-4)
    torch.save(weights | {"code": Code()}, tmp_path / "adapter_model.bin")
    with pytest.raises(TracemarkError):
        from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_head_that_neither_has_is_not_made_up(base, tmp_path):
    save_adapter(tmp_path, base, peft.LoraConfig(task_type="SEQ_CLS"), "AutoModelForSequenceClassification")
    path = tmp_path / "adapter_model.safetensors"
    save_file({key: one.clone() for key, one in load_file(path).items() if "score" not in key}, path)
    with pytest.raises(TracemarkError, match="score"):
        from_pretrained(tmp_path)
