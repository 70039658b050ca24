"""A config with a checkpoint from elsewhere."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.helpers.huggingface import save_tiny
from tracemark import ConversionError
from tracemark.huggingface import from_pretrained
from tracemark.huggingface.pretrained import Pretrained
from tracemark.runtime import Model

IDS = torch.tensor([[5, 6, 7, 8, 9]])


def config_alone(model_type, head, **overrides):
    model = save_tiny("whole", model_type, head, **overrides)
    Path("config").mkdir()
    shutil.copy("whole/config.json", "config")
    return model


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_commands_need_no_weights_beside_the_config(tracemark):
    """The head is tied and stored under one name, and the rotary frequencies are in no checkpoint."""
    model = config_alone("llama", "AutoModelForCausalLM", tie_word_embeddings=True, num_hidden_layers=1)
    weights = {key: tensor for key, tensor in model.state_dict().items() if key != "lm_head.weight"}
    dcp.save({"state": weights, "step": torch.ones(1)}, checkpoint_id="step", no_dist=True)
    options = ("--weights", "step", "--key", "state", "--rename", "state=")
    code, printed = tracemark("convert", "hf:config/config.json", "-o", "m.tmk", *options)
    assert code == 0, printed
    given = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
    np.testing.assert_allclose(Model.open("m.tmk").run(**given)["logits"], model(IDS).logits[:, -1].detach(), atol=1e-4)
    np.savez("x.npz", **given)
    for command in (("check", "hf:config"), ("compare", "hf:config", "m.tmk", "--inputs", "x.npz")):
        code, printed = tracemark(*command, *options)
        assert code == 0, printed


@pytest.mark.usefixtures("tracemark")
def test_both_halves_of_an_encoder_decoder_take_a_mapping():
    model = config_alone("t5", "AutoModelForSeq2SeqLM", num_layers=1, num_decoder_layers=1)
    from_pretrained("config", weights=model.state_dict()).convert().save_asset("m.tmk")
    (session := Model.open("m.tmk").new_session())["encode"].run(IDS, torch.ones_like(IDS))
    expected = model(IDS, decoder_input_ids=IDS).logits[:, -1].detach()
    np.testing.assert_allclose(session["decode"].run(IDS)["logits"], expected, atol=1e-4)


@pytest.mark.usefixtures("tracemark")
def test_no_weight_is_held_or_made_up():
    weights = config_alone("bert", "AutoModel", num_hidden_layers=1).state_dict()
    weights = {key: tensor for key, tensor in weights.items() if not key.startswith("pooler.")}
    converter = Pretrained("config", weights).converter
    assert all(one.is_meta for one in converter._requests["main"].program.parameters())
    assert converter.convert(weights=weights).entrypoint_names == ("main",)
    del weights["embeddings.LayerNorm.bias"]
    with pytest.raises(ConversionError, match=r"1 missing:\n  embeddings\.LayerNorm\.bias"):
        converter.convert(weights=weights)
