"""The tiny models that stand in for those of the manual. What several pages use is made once."""

import shutil
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import tracemark
from examples import two_heads
from tests.docs.pages import ROOT
from tests.helpers.checkpoints import TORCH_DIST
from tests.helpers.huggingface import save_tiny, save_tokenizer
from tracemark.model_loading import load_model

DECODER = ROOT / "examples" / "tiny_decoder.py"
TOKENS = torch.tensor([[5, 80, 200, 7, 31, 9, 144]])
IDS = torch.arange(33).reshape(3, 11)
MASK = IDS % 11 < 9


def load_decoder(path=DECODER):
    """A converter and its module, as the command line makes them."""
    with mock.patch.object(sys, "path", list(sys.path)):
        sys.modules.pop(path.stem, None)
        try:
            return load_model(f"{path}:build")
        finally:
            del sys.modules[path.stem]


decoder = cache(load_decoder)


@cache
def decoder_program():
    return decoder()[0].convert()


def write_decoder():
    """Its artifacts, its inputs and its source."""
    decoder_program().save_asset("model.tmk")
    decoder_program().save_onnx("model.onnx")
    np.savez("x.npz", tokens=TOKENS)
    shutil.copy(DECODER, ".")


def write_faulty_decoders():
    """An ONNX file that overflows, and an asset with tanh in place of erf. Gives the right module."""
    write_decoder()
    converter, module = load_decoder()
    with torch.no_grad():
        module.embedding.weight.mul_(1e19)
        converter.convert(check=False).save_onnx("model.onnx")
        module.load_state_dict(decoder()[1].state_dict())
    converter.register_lowering(torch.ops.aten.erf, torch.tanh).convert(check=False).save_asset("model.tmk")
    return module


def write_two_versions():
    """`before.tmk`, and `after.tmk` from a changed weight and the changed source in `edited`."""
    write_decoder()
    shutil.copy("model.tmk", "before.tmk")
    edited = DECODER.read_text().replace("1e-6", "1e-5").replace("embedding(tokens)", "embedding(tokens) * 2")
    Path("edited").mkdir()
    Path("edited/tiny_decoder.py").write_text(edited)
    converter, module = load_decoder(Path("edited/tiny_decoder.py"))
    with torch.no_grad():
        module.block.mix.weight[0] *= 1.01
    converter.convert().save_asset("after.tmk")


@cache
def heads():
    """The modules by entry point, with one encoder."""
    torch.manual_seed(0)
    classifier, tagger = two_heads.Classifier().eval(), two_heads.Tagger().eval()
    tagger.encoder = classifier.encoder
    return {"classify": classifier, "tag": tagger}


@cache
def exported_head(name):
    return tracemark.export(heads()[name], two_heads.EXAMPLE, dynamic_shapes=two_heads.SIZES)


def write_hub_model(name, *kind, **sizes):
    """A folder that has the name of a model on the hub is taken for it."""
    module = save_tiny(name, *kind, **sizes)
    save_tokenizer(Path(name))
    return module


def write_megatron_run(folder, llama):
    """Saves a Llama's weights as Megatron lays them out: stacked, fused, and with the norms inside the projections."""

    def layer_weights(layer):
        attention, mlp, groups = layer.self_attn, layer.mlp, llama.config.num_key_value_heads
        grouped = [
            one.weight.unflatten(0, (groups, -1)) for one in (attention.q_proj, attention.k_proj, attention.v_proj)
        ]
        return {
            "self_attention.linear_qkv.layer_norm_weight": layer.input_layernorm.weight,
            "self_attention.linear_qkv.weight": torch.cat(grouped, 1).flatten(0, 1),
            "self_attention.linear_proj.weight": attention.o_proj.weight,
            "mlp.linear_fc1.layer_norm_weight": layer.post_attention_layernorm.weight,
            "mlp.linear_fc1.weight": torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
            "mlp.linear_fc2.weight": mlp.down_proj.weight,
        }

    layers = list(map(layer_weights, llama.model.layers))
    state = {f"decoder.layers.{key}": torch.stack([layer[key] for layer in layers]) for key in layers[0]} | {
        "embedding.word_embeddings.weight": llama.model.embed_tokens.weight,
        "decoder.final_layernorm.weight": llama.model.norm.weight,
        "output_layer.weight": llama.lm_head.weight,
        "optimizer.state.exp_avg.output_layer.weight": torch.zeros_like(llama.lm_head.weight),
    }
    step = Path(folder, "iter_0000100")
    with pytest.warns(UserWarning, match="single process"):
        dcp.save({key: one.detach() for key, one in state.items()}, checkpoint_id=step, no_dist=True)
    shutil.copy(TORCH_DIST / "metadata.json", step)
    Path(folder, "latest_checkpointed_iteration.txt").write_text("100")


class Step(nn.Module):
    def forward(self, x, past):
        keys, values = (torch.cat([old, x]) for old in past)
        return keys.sum(0) * values.sum(0), keys, values


class EncoderAndHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 16, bias=False))
        self.head = nn.Linear(16, 4)

    def forward(self, ids):
        return self.head(self.encoder(ids))
