"""The tiny models that stand in for those of the manual. What several pages use is made once."""

import shutil
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

import tracemark
from examples import two_heads
from tests.docs.pages import ROOT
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
