"""Fusions go by structure, so each family must get its own, with two layers a model."""

from collections import Counter

import pytest
import torch

import tracemark
from tests.architectures.transformers_zoo import ARCHITECTURES
from tests.helpers.decoders import causal_model, with_cache_as_state
from tests.helpers.needs import swept_except
from tests.helpers.parity import assert_program_matches, dynamic_shapes
from tests.runtime.test_caches import assert_follows_eager, caches_in_place, kernels, padded
from tracemark.debugging import read_debug_infos
from tracemark.runtime import Model

FUSED = ("Attention", "RotaryEmbedding", "RMSNormalization", "LayerNormalization", "Gelu", "Softmax")
COUNTS = {
    "llama": (2, 4, 5, 0, 0, 0),
    "qwen3": (2, 4, 9, 0, 0, 0),
    "gemma3_text": (2, 4, 13, 0, 2, 0),
    "phi": (2, 4, 0, 3, 2, 0),
    "gpt2": (2, 0, 0, 5, 2, 0),
    "bert": (2, 0, 0, 5, 2, 0),
    "vit": (2, 0, 0, 5, 2, 0),
    "t5": (6, 0, 12, 0, 0, 0),
    "whisper": (6, 0, 0, 12, 6, 0),
}

QUICK = ("llama", "gpt2", "bert", "vit")


@pytest.mark.parametrize("family", swept_except(COUNTS, QUICK))
def test_each_family_is_fused_in_an_asset_and_in_standard_onnx(family, tmp_path):
    module, inputs, dynamic = ARCHITECTURES[family]()
    with torch.no_grad():
        exported = tracemark.export(module, inputs(2, 7), dynamic_shapes=(dynamic_shapes(dynamic),))
    program = tracemark.Converter().add_exported_program(exported).convert()
    assert_program_matches(program, module, [inputs(3, 12)], opset=23, rtol=1e-3, atol=1e-4)
    program.save_asset(tmp_path / "m.tmk")
    program.save_onnx(tmp_path / "m.onnx", opset=23)
    for name in ("m.tmk", "m.onnx"):
        found = kernels(tmp_path / name) + Counter(Attention=kernels(tmp_path / name)["MultiHeadAttention"])
        assert tuple(found[kind] for kind in FUSED) == COUNTS[family], name
    # What depends only on the mask or on sizes is not repeated for each layer.
    choices = [op for op in read_debug_infos(tmp_path / "m.tmk")[0].operations if op.kind == "Where"]
    if family == "t5":
        assert not [op for op in choices if ".block.1." in op.origins[0].module_path]
    else:
        assert len(choices) <= 3


@pytest.mark.parametrize(
    ("family", "products"),
    [
        ("qwen3", 9),
        pytest.param("gemma", 9, marks=pytest.mark.sweep),
        pytest.param("phi", 7, marks=pytest.mark.sweep),
        ("gpt2", 9),
    ],
)
def test_each_decoder_appends_in_place_and_packs_its_projections(family, products, tmp_path):
    step = causal_model(family)
    with_cache_as_state(step).convert().save_asset(tmp_path / "m.tmk")
    found = kernels(tmp_path / "m.tmk")
    assert (caches_in_place(tmp_path / "m.tmk"), found["FusedMatMul"] + found["MatMul"]) == (2, products)
    assert found["SkipSimplifiedLayerNormalization"] == (4 if family in ("qwen3", "gemma") else 0)
    assert_follows_eager(Model.open(tmp_path / "m.tmk"), step, padded(9, slice(0), slice(3)), [5, 1, 3])
