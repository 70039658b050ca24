"""The operators of PT2E, of fake quantisation and of packed weights, and casts to 8-bit floats."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # defines the operators
from torch import nn

from tests.helpers.parity import Function, assert_matches, convert
from tests.helpers.quantized import saved
from tracemark import ConversionError

ops, aten = torch.ops.quantized_decomposed, torch.ops.aten
SCALES = torch.linspace(0.01, 0.05, 8)
ZEROS = torch.arange(-4, 4)
INT8 = -128, 127, torch.int8


def batches(*sizes):
    torch.manual_seed(0)
    return [(torch.randn(rows, 8) * rows,) for rows in sizes]


def per_tensor(*grid):
    def function(x):
        codes = ops.quantize_per_tensor(x, *grid)
        return codes, ops.dequantize_per_tensor(codes, *grid)

    return function


def per_channel(scales, zeros):
    def function(x):
        codes = ops.quantize_per_channel(x, scales, ZEROS, 1, *INT8)
        return codes, ops.dequantize_per_channel(codes, scales, zeros, 1, *INT8)

    return function


def tensor_limits(x):
    grid = SCALES[2], ZEROS[2], torch.tensor(-100), torch.tensor(100), torch.int8
    return ops.dequantize_per_tensor.tensor2(ops.quantize_per_tensor.tensor2(x, *grid), *grid)


def by_range(choose, low, high, dtype):
    def function(x):
        grid = *choose(x, low, high, 2**-12, dtype), low, high, dtype
        return ops.dequantize_per_tensor.tensor(ops.quantize_per_tensor.tensor(x, *grid), *grid)

    return function


def per_token(choose):
    def function(x):
        grid = *choose(x, torch.int8), *INT8
        return ops.dequantize_per_token(ops.quantize_per_token(x, *grid), *grid, torch.float32)

    return function


def per_group(x):
    grid = SCALES.reshape(2, 4), ZEROS.reshape(2, 4), -8, 7, torch.int8, 2
    return ops.dequantize_per_channel_group(ops.quantize_per_channel_group(x[:2] / 20, *grid), *grid, torch.float32)


STATIC = {
    "int8": per_tensor(0.02, -9, *INT8),
    "7 bits": per_tensor(0.03, 60, 0, 127, torch.uint8),
    "int16": per_tensor(0.001, 3, -32768, 32767, torch.int16),
    "per channel": per_channel(SCALES.double(), ZEROS),
    "per channel, no zeros": per_channel(SCALES, None),
    "per channel, zeros that wrap": per_channel(SCALES, ZEROS.to(torch.int8)),
    "limits as tensors": tensor_limits,
    "fake": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.03, 100, 0, 255),
    "fake, 16 bits": lambda x: torch.fake_quantize_per_tensor_affine(x, SCALES[:1], ZEROS[:1].int(), -(2**15), 2**15),
    "fake, half": lambda x: torch.fake_quantize_per_tensor_affine(x.half(), 0.03, 0, -128, 127),
    "fake per channel": lambda x: torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS.int(), 1, -8, 7),
    "fake, float zeros": lambda x: torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS / 3, 1, -128, 127),
    "PT2E's fake": lambda x: ops.fake_quant_per_channel(x, SCALES, ZEROS, 1, -128, 127),
    "learnable": lambda x: torch._fake_quantize_learnable_per_tensor_affine(x, SCALES[:1], SCALES[:1] + 2.6, 0, 255),
    "learnable per channel": lambda x: torch._fake_quantize_learnable_per_channel_affine(
        x, SCALES, ZEROS * 2.7, 1, -8, 7
    ),
    "per token": per_token(ops.choose_qparams_per_token),
    "per token, affine": per_token(ops.choose_qparams_per_token_asymmetric),
}
NOT_EMPTY = {
    "dynamic": by_range(ops.choose_qparams.tensor, *INT8),
    "dynamic uint8": by_range(ops.choose_qparams.tensor, 0, 255, torch.uint8),
    "dynamic symmetric": by_range(ops.choose_qparams_symmetric.tensor, *INT8),
    "per group": per_group,
}


@pytest.mark.parametrize("name", STATIC)
def test_an_operator_gives_eagers_codes(name):
    assert_matches(STATIC[name], *batches(3, 1, 0, 9), dynamic=[(0,)], rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", NOT_EMPTY)
def test_an_operator_that_needs_rows_gives_eagers_codes(name):
    trials = [*batches(3, 9), (torch.zeros(4, 8),), (torch.rand(4, 8) + 1,)]
    assert_matches(NOT_EMPTY[name], *trials, dynamic=[(0,)], rtol=1e-6, atol=0)


def fused_observer(**options):
    observer = torch.ao.quantization.FusedMovingAvgObsFakeQuantize(**options)
    observer(torch.randn(5, 8))
    return observer


@pytest.mark.parametrize("rounds", [True, False])
def test_a_fused_observer_that_is_off_takes_its_scale_from_the_range_that_it_saw(rounds):
    observer = fused_observer()
    observer.disable_observer()
    observer.enable_fake_quant(rounds)
    observer.scale.fill_(123)
    program = assert_matches(nn.Sequential(observer), *batches(3, 1, 9), dynamic=[(0,)])
    assert not program._module.states


def test_a_fused_observer_that_is_on_or_has_seen_nothing_is_refused():
    with pytest.raises(ConversionError, match=r"(?s)observer is on.*disable_observer.*parity.py:\d+"):
        convert(Function(fused_observer()), *batches(3))
    fresh = torch.ao.quantization.FusedMovingAvgObsFakeQuantize()
    fresh.disable_observer()
    with pytest.raises(ConversionError, match="has seen no data"):
        convert(fresh, *batches(3))


def test_weights_that_are_packed_for_the_cpu():
    codes, factors = torch.randint(16, (32, 64), dtype=torch.int32), torch.randn(2, 32, 2) / 8
    packed, bytes = aten._convert_weight_to_int4pack_for_cpu(codes, 1), (codes * 9).to(torch.int8)

    def model(x):
        return aten._weight_int4pack_mm_for_cpu(x, packed, 32, factors), aten._weight_int8pack_mm(x, bytes, scales)

    scales = torch.rand(32) / 100
    assert_matches(model, *[(torch.randn(rows, 64),) for rows in (3, 1)], dynamic=[(0,)], opset=21)


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fn])
def test_every_16_bit_number_rounds_to_8_bits_as_in_eager(dtype, tmp_path):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16)
    numbers = torch.cat([halves.view(one).float() for one in (torch.float16, torch.bfloat16)])
    trials = [(torch.cat([numbers, numbers.nextafter(numbers * 2), numbers.nextafter(numbers * 0)]),)]
    model = Function(lambda x: x.to(dtype).float())
    program = assert_matches(model.function, *trials, rtol=0, atol=0)
    for target, opset in (("standard", 18), ("tensorrt", None)):
        saved(program, model, trials, tmp_path, target, opset, rtol=0, atol=0)


def test_a_weight_in_e5m2_stays_in_it(tmp_path):
    layer = nn.Linear(8, 300)
    weight = layer.weight.detach().to(torch.float8_e5m2)
    program = assert_matches(lambda x: x @ weight.T.float(), *batches(3, 1), dynamic=[(0,)])
    program.save_onnx(tmp_path / "model.onnx", debug="none")
    assert (tmp_path / "model.onnx").stat().st_size < 2 * weight.numel()
