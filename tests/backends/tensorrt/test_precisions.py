import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from torch.export import Dim

import tracemark
from tests.helpers.engines import save
from tests.helpers.parity import arrays, assert_same, onnx_session, run_onnx
from tracemark import ConversionError
from tracemark.debugging import read_debug_infos
from tracemark.ir import interpreter
from tracemark.precision import Policy


class Block(torch.nn.Module):
    """Its table is tied to its head, and its mask is float32's least number."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = torch.nn.Embedding(96, 64), torch.nn.LayerNorm(64)
        self.project, self.mix = torch.nn.Linear(64, 192), torch.nn.Conv1d(64, 64, 1)

    def forward(self, ids):
        q, k, v = self.project(self.norm(self.table(ids))).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        mask = (ids == 0)[:, None, None] * torch.finfo(torch.float32).min
        mixed = F.scaled_dot_product_attention(q, k, v, mask).transpose(2, 3).flatten(1, 2)
        return F.linear(self.mix(mixed).transpose(1, 2), self.table.weight)


def tokens(length):
    ids = torch.randint(1, 96, (3, length))
    ids[0], ids[1, 2:] = 0, 0
    return (ids,)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Block().eval()


@pytest.fixture(scope="module")
def converter(model):
    return tracemark.Converter().add_pytorch_module(model, tokens(5), dynamic_shapes=({1: Dim("length", max=64)},))


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp8", "int8", "int4", "fp8-static", "int8-static"])
def test_each_precision_builds_whole(converter, precision, tmp_path):
    program = converter.convert(precision=Policy(precision, samples=[tokens(9)] if "static" in precision else ()))
    part = save(program, tmp_path, strict=True, precision=precision.removesuffix("-static"))["main"]
    assert "engine" in part.files


@pytest.mark.parametrize("precision", ["fp8", "int8", "int4"])
def test_quantised_weights_are_packed_and_scaled_as_the_ir_has_them(converter, precision, tmp_path):
    program, ids = converter.convert(precision=precision), tokens(11)
    program.save_onnx(tmp_path / "m.onnx", target="tensorrt")
    got = ReferenceEvaluator(str(tmp_path / "m.onnx")).run(None, {"ids": ids[0].numpy()})
    assert_same(got, arrays(interpreter.run(program._module.graphs()[0], ids)), atol=1e-4)


def test_a_float32_mask_does_not_overflow_16_bit_attention(model, converter, tmp_path):
    converter.convert(precision="fp16").save_onnx(tmp_path / "m.onnx", target="tensorrt", opset=23)
    (record,) = read_debug_infos(tmp_path / "m.onnx")
    assert "Attention" in {operation.kind for operation in record.operations}
    ids = tokens(11)
    assert_same(run_onnx(onnx_session(tmp_path / "m.onnx"), arrays(ids)), arrays(model(*ids)), atol=2e-2)


@pytest.mark.parametrize("precision", ["int8-dynamic", "int8-dynamic-tensor"])
def test_dynamic_int8_is_refused_by_name(converter, precision, tmp_path):
    with pytest.raises(ConversionError, match=f"{precision} cannot be honoured"):
        save(converter.convert(precision=precision), tmp_path)


def test_bf16_on_the_reference_evaluator(model, converter, tmp_path):
    converter.convert(precision="bf16").save_onnx(tmp_path / "m.onnx", target="tensorrt", opset=23)
    (ids,) = tokens(11)
    got = ReferenceEvaluator(str(tmp_path / "m.onnx")).run(None, {"ids": ids.numpy()})
    assert_same(got, arrays(model(ids)), atol=0.15)
