from collections import Counter

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import pretrained
from tests.helpers.models import MODELS
from tests.helpers.needs import swept_except
from tests.helpers.parity import arrays, convert
from tests.helpers.tracing import save_traced
from tracemark.debugging import explain, profile
from tracemark.debugging.attribution import Cost, cost
from tracemark.debugging.kernels.sessions import DEFAULT, likely_setups, load_kernels
from tracemark.debugging.reading import read_artifact


def kernels_of(path, setup=DEFAULT):
    """Checks that every kernel resolves, that no op is lost, and that each product is in one kernel of its own."""
    artifact = read_artifact(path)
    kernels, operations = load_kernels(artifact, "main", setup), artifact.records()["main"].operations
    assert [kernel.name for kernel in kernels if not kernel.operations] == []
    placed = Counter(op.name for one in kernels if not one.is_inserted for op in (*one.operations, *one.folded))
    assert [op.name for op in operations if op.name not in placed] == []
    assert all(placed[op.name] == 1 for op in operations if cost(op.kind) == Cost.PRODUCT)
    for kernel in (kernel for kernel in kernels if not kernel.is_inserted):
        assert any(cost(op.kind) == Cost.PRODUCT for op in kernel.operations) == (cost(kernel.kind) == Cost.PRODUCT)
    return kernels


def pieces(kernels):
    return [[op.kind for op in kernel.operations] for kernel in kernels if not kernel.is_inserted]


def from_text(tmp_path, text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> main {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return kernels_of(save_traced(model, tmp_path / "m.onnx"))


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.a, self.shortcut, self.b, self.c = (nn.Conv2d(16, 16, size) for size in (3, 1, 1, 1, 1))

    def forward(self, x):
        x = self.stem(F.pad(x, (1, 1, 1, 1))).relu()
        x = (self.a(x) + self.shortcut(x)).relu()
        return self.c(F.hardswish(self.b(x)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_convolutions_that_lose_every_name(tmp_path, dtype):
    convert(Convolutions().to(dtype), (torch.ones(1, 16, 4, 4, dtype=dtype),)).save_onnx(tmp_path / "m.onnx")
    kernels = kernels_of(tmp_path / "m.onnx")
    if not any(kernel.kind == "ReorderOutput" for kernel in kernels):
        pytest.skip("ONNX Runtime does not re-lay out convolutions on this processor")
    wanted = [["Conv"], ["Conv"], ["Conv", "Add", "Relu"], ["Conv", "HardSigmoid", "Mul"], ["Pad", "Conv", "Relu"]]
    assert sorted(pieces(kernels)) == wanted
    served = {one.kind: one.operations[-1].origins[0].module_path for one in kernels if one.kind == "ReorderOutput"}
    assert served == {"ReorderOutput": "c"}
    (reorder,) = (one for one in kernels if one.kind == "ReorderInput")
    assert "stem" in [origin.module_path for op in reorder.operations for origin in op.origins]


def test_a_fusion_that_keeps_no_node_name(tmp_path):
    text = """(float[b, s, 8] x, float[b, s, 8] skip) => (float[b, s, 8] y) {
        product = MatMul(x, w)
        biased = Add(product, bias)
        sum = Add(biased, skip)
        y = LayerNormalization(sum, scale)
    }"""
    kernels = from_text(tmp_path, text, w=np.ones((8, 8), "f"), bias=np.ones(8, "f"), scale=np.arange(8, dtype="f"))
    assert pieces(kernels) == [["MatMul"], ["Add", "Add", "LayerNormalization"]]


def test_folded_and_merged_nodes(tmp_path):
    text = """(float[4, 4] x) => (float[4, 4] y) {
        constant = MatMul(w, w)
        first = Exp(x)
        second = Exp(x)
        shifted = Sub(first, constant)
        y = Max(shifted, second)
    }"""
    kernels = from_text(tmp_path, text, w=np.ones((4, 4), "f"))
    assert pieces(kernels) == [["Exp", "Exp"], ["Sub"], ["Max"]]
    assert [[op.kind for op in kernel.folded] for kernel in kernels] == [[], ["MatMul"], []]


def test_a_transpose_that_was_pushed_down(tmp_path):
    text = """(float[2, 3] x) => (float[3, 2] y) {
        turned = Transpose<perm = [1, 0]>(x)
        negated = Neg(turned)
        y = Exp(negated)
    }"""
    assert all([one.kind] == [op.kind for op in one.operations] for one in from_text(tmp_path, text))


def test_quantized_convolutions(tmp_path):
    layer = """
        real{0} = DequantizeLinear({1}, scale, zero)
        weight{0} = DequantizeLinear(w{0}, scale, zero)
        conv{0} = Conv(real{0}, weight{0})
        {2} = QuantizeLinear(conv{0}, scale, zero)
    """
    body = layer.format("A", "x", "middle") + layer.format("B", "middle", "y")
    weights = {f"w{name}": np.full((4, 4, 1, 1), value, "u1") for value, name in enumerate("AB")}
    weights |= {"scale": np.array(0.5, "f"), "zero": np.array(3, "u1")}
    kernels = from_text(tmp_path, f"(uint8[1, 4, 5, 5] x) => (uint8[1, 4, 5, 5] y) {{{body}}}", **weights)
    fused = [kernel for kernel in kernels if kernel.kind == "QLinearConv"]
    assert [[op.op_id for op in kernel.operations] for kernel in fused] == [[0, 2, 3], [4, 6, 7]]
    assert [[op.op_id for op in kernel.folded] for kernel in fused] == [[1], [5]]
    (match,) = explain(tmp_path / "m.onnx", f"while running QLinearConv node. Name:'{fused[0].name}' Status").matches
    assert match.operations == fused[0].operations


def test_fusions_inside_a_branch(tmp_path):
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: F.silu(x) + x, lambda x: x @ x.transpose(0, 1), (x,))

    convert(model, (torch.ones(4, 4),)).save_onnx(tmp_path / "m.onnx")
    found = pieces(kernels_of(tmp_path / "m.onnx"))
    assert all(piece in found for piece in (["If"], ["Sigmoid", "Mul"], ["Transpose", "MatMul"]))


def test_an_op_that_is_expanded_into_nameless_kernels(tmp_path):
    convert(lambda x: F.gelu(x.exp()).sin(), (torch.ones(4, dtype=torch.float16),)).save_onnx(tmp_path / "m.onnx")
    nameless = [kernel for kernel in kernels_of(tmp_path / "m.onnx") if not kernel.name]
    assert {op.kind for kernel in nameless for op in kernel.operations} == {"Gelu"}
    assert profile(tmp_path / "m.onnx", [np.ones(4, "f2")]).attributed == 1


@pytest.mark.pretrained
@pytest.mark.parametrize("name", swept_except(MODELS, ["minilm", "resnet50"]))
@pytest.mark.sweep
def test_every_kernel_of_a_real_model_resolves(name, tmp_path):
    onnx_path, asset_path = tmp_path / "m.onnx", tmp_path / "m.tmk"
    pretrained.converted(name).save_onnx(onnx_path, external_data=True)
    pretrained.converted(name).save_asset(asset_path)
    for path in (onnx_path, asset_path):
        kernels_of(path, likely_setups(read_artifact(path))[0])
    workload = pretrained.workload(name)
    assert profile(asset_path, arrays(workload.inputs(*workload.others[0])), runs=1, warmup=0).attributed == 1
