"""The operators of models that are already quantised: those of PT2E and torchao, and fake quantisation.

Quantising becomes `round_to_codes`, and dequantising becomes arithmetic, in which the pass `find-codes` then
recognises what runtimes can fuse. The last bit matters: a symmetric scale puts a tensor's peak midway between codes.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, axis_of, lowers
from tracemark.converter.importer.promotion import Argument, as_tensor, result_dtype
from tracemark.ir import Dim, TensorType, Value
from tracemark.ir.constants import Recipe
from tracemark.ir.formulas.terms import Term, where
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.quantization import scaled_codes
from tracemark.ir.refusals import OBSERVER_IS_ON, Unsupported
from tracemark.ir.types import with_axis_replaced
from tracemark.passes.folding import folded

_CODE_DTYPES = (torch.uint8, torch.int8, torch.int32, torch.int64)


def _pt2e(*names: str) -> list[str]:
    return [f"quantized_decomposed::{name}" for name in names]


def _per_tensor(name: str) -> list[str]:
    return _pt2e(name, f"{name}.tensor", f"{name}.tensor2")


def _scalar(b: LoweringBuilder, number: Argument, dtype: torch.dtype) -> Value:
    return b.reshape(as_tensor(b, number, dtype), ())


def _along(b: LoweringBuilder, vector: Value, x: Value, axis: int) -> Value:
    """Reshape a value for each channel so that it broadcasts against `x`."""
    return b.reshape(vector, with_axis_replaced((1,) * x.rank, axis_of(x, axis), vector.type.numel))


def _known(value: Value, what: str) -> torch.Tensor:
    if (constant := folded(value)) is None:
        raise Unsupported(f"{what} is computed as the model runs; keep it in a buffer that forward does not write to")
    return constant.tensor()


# PT2E


@lowers(*_per_tensor("quantize_per_tensor"))
def quantize_per_tensor(
    b: LoweringBuilder, x: Value, scale: Argument, zero: Argument, low: int | Value, high: int | Value, dtype: Any
) -> Any:
    low, high = (int(_known(one, "the range of codes")) if isinstance(one, Value) else one for one in (low, high))
    # Eager takes the reciprocal of a Python float. That of a float32 rounds to the same float32 either way.
    scale = _scalar(b, scale, scale.dtype if isinstance(scale, Value) else torch.float64)
    return b.round_to_codes(widened(b, x), scale, _scalar(b, zero, torch.int32), low=low, high=high, codes=dtype)


@lowers(*_per_tensor("dequantize_per_tensor"))
def dequantize_per_tensor(
    b: LoweringBuilder, codes: Value, scale: Argument, zero: Argument, *limits: Any, out_dtype: torch.dtype | None
) -> Value:
    values = scaled_codes(b, codes, _scalar(b, scale, torch.float32), _scalar(b, zero, torch.int32))
    return b.cast(values, out_dtype or torch.float32)


@lowers(*_pt2e("quantize_per_channel"))
def quantize_per_channel(
    b: LoweringBuilder, x: Value, scales: Value, zeros: Value, axis: int, low: int, high: int, dtype: torch.dtype
) -> Any:
    x = b.cast(x, torch.promote_types(torch.float32, scales.dtype))
    return b.round_to_codes(x, *(_along(b, one, x, axis) for one in (scales, zeros)), low=low, high=high, codes=dtype)


@lowers(*_pt2e("dequantize_per_channel"))
def dequantize_per_channel(
    b: LoweringBuilder, codes: Value, scales: Value, zeros: Value | None, axis: int, *limits: Any, out_dtype: Any
) -> Value:
    scales, zeros = _along(b, scales, codes, axis), zeros and _along(b, zeros, codes, axis)
    return _dequantize(b, codes, scales, zeros, out_dtype or torch.float32)


@lowers(*_pt2e("quantize_per_token"))
def quantize_per_token(
    b: LoweringBuilder, x: Value, scales: Value, zeros: Value, low: int, high: int, dtype: torch.dtype
) -> Value:
    # Unlike the other operators, this one adds the zeros before it rounds.
    steps = b.call(aten.add.Tensor, b.call(aten.mul.Tensor, x, b.div(1.0, scales)), zeros)
    return b.cast(b.clip(b.round(steps), lower=float(low), upper=float(high)), dtype)


@lowers(*_pt2e("dequantize_per_token"))
def dequantize_per_token(
    b: LoweringBuilder, codes: Value, scales: Value, zeros: Value, low: int, high: int, dtype: Any, out_dtype: Any
) -> Value:
    return _dequantize(b, codes, scales, zeros, out_dtype)


@lowers(*_pt2e("quantize_per_channel_group"))
def quantize_per_group(
    b: LoweringBuilder, x: Value, scales: Value, zeros: Value, low: int, high: int, dtype: torch.dtype, size: int
) -> Value:
    groups, scales, zeros = (_in_groups(b, one, scales.type.numel) for one in (x, scales, zeros))
    return b.reshape(quantize_per_token(b, groups, scales, zeros, low, high, dtype), x.shape)


@lowers(*_pt2e("dequantize_per_channel_group"))
def dequantize_per_group(b: LoweringBuilder, codes: Value, scales: Value, zeros: Value | None, *options: Any) -> Value:
    in_groups = partial(_in_groups, b, count=scales.type.numel)
    values = _dequantize(b, in_groups(codes), in_groups(scales), zeros and in_groups(zeros), options[-1])
    return b.reshape(values, codes.shape)


def _in_groups(b: LoweringBuilder, x: Value, count: Dim) -> Value:
    return b.reshape(x, (count, 1 if x.type.numel == count else x.type.numel // count))


def _dequantize(b: LoweringBuilder, codes: Value, scales: Value, zeros: Value | None, dtype: torch.dtype) -> Value:
    if zeros and (known := folded(zeros)) and zeros.dtype == codes.dtype and not known.tensor().float().any():
        zeros = b.cast(zeros, torch.float32)
    if zeros and result_dtype(codes, zeros).itemsize == 1:  # eager's subtraction wraps around
        codes, zeros = b.sub(codes, zeros), None
    return b.cast(scaled_codes(b, codes, scales, zeros), dtype)


@lowers(*_pt2e("choose_qparams.tensor"))
def choose_affine(b: LoweringBuilder, x: Value, low: int, high: int, least: float, dtype: Any) -> list[Value]:
    smallest, largest = _range_with_zero(b, b.flatten(x))
    scale = ((largest - smallest) / float(high - low)).widened().maximum(least)
    zero = (low - (smallest.widened() / scale).round()).clip(lower=float(low), upper=float(high))
    return [scale.to(torch.float64).value, zero.to(torch.int64).value]


@lowers(*_pt2e("choose_qparams_symmetric.tensor"))
def choose_symmetric(b: LoweringBuilder, x: Value, low: int, high: int, least: float, dtype: Any) -> list[Value]:
    smallest, largest = _range_with_zero(b, b.flatten(x))
    scale = (largest.maximum(-smallest) / ((high - low) / 2)).widened().maximum(least)
    return [scale.to(torch.float64).value, b.full((1,), 128 if dtype == torch.uint8 else 0, torch.int64)]


@lowers(*_pt2e("choose_qparams_per_token"))
def choose_symmetric_per_token(b: LoweringBuilder, x: Value, dtype: torch.dtype) -> list[Value]:
    peaks = abs(Term(b, x)).reduce_max(axes=(x.rank - 1,))
    scales = (peaks.widened() if x.dtype == torch.float16 else peaks).maximum(1e-5) / 127
    return _as_exported(b, scales.value, b.full(scales.value.shape, 0, scales.dtype))


@lowers(*_pt2e("choose_qparams_per_token_asymmetric", "_choose_qparams_per_token_asymmetric_impl"))
def choose_affine_per_token(b: LoweringBuilder, x: Value, dtype: torch.dtype) -> list[Value]:
    smallest, largest = _range_with_zero(b, x)
    scales = ((largest - smallest) / 255).maximum(torch.finfo(torch.float32).eps)
    below, above = smallest / scales, largest / scales
    zeros = where((below - 128) + (above + 127) > 0, -128 - below, 127 - above).clip(lower=-128.0, upper=127.0).round()
    return [scales.to(torch.float64).value, zeros.to(torch.int64).value]


def _range_with_zero(b: LoweringBuilder, x: Value) -> tuple[Term, Term]:
    """Return the least and the greatest number along the last axis, with the range stretched to include 0."""
    rows, axes = Term(b, x), (x.rank - 1,)
    return rows.reduce_min(axes=axes).minimum(0), rows.reduce_max(axes=axes).maximum(0)


def _as_exported(b: LoweringBuilder, *results: Value) -> list[Value]:
    """Cast results to the dtypes that the export recorded, where the operator's fake and real kernels differ."""
    assert b.node is not None
    return [b.cast(one, fake.dtype) for one, fake in zip(results, b.node.meta["val"], strict=True)]


@lowers(*_pt2e("convert_element_type.no_fuse"))
def convert_element_type(b: LoweringBuilder, x: Value, dtype: torch.dtype) -> Value:
    return b.cast(x, dtype)


# Fake quantisation


def _fake_quantize(b: LoweringBuilder, x: Value, scales: Value, zeros: Value, low: int, high: int) -> Value:
    dtype = next(one for one in _CODE_DTYPES if torch.iinfo(one).min <= low and high <= torch.iinfo(one).max)
    floats, scales = widened(b, x), b.cast(scales, torch.float32)
    if zeros.dtype.is_floating_point:
        codes = quantize_per_token(b, floats, scales, zeros, low, high, dtype)
    else:
        codes = b.round_to_codes(floats, scales, zeros, low=low, high=high, codes=dtype)
    return b.cast(scaled_codes(b, codes, scales, zeros), x.dtype)


@lowers("aten.fake_quantize_per_tensor_affine")
def fake_per_tensor(b: LoweringBuilder, x: Value, scale: Argument, zero: Argument, low: int, high: int) -> Value:
    return _fake_quantize(b, x, _scalar(b, scale, torch.float32), _scalar(b, zero, torch.int32), low, high)


@lowers("aten.fake_quantize_per_channel_affine", *_pt2e("fake_quant_per_channel"))
def fake_per_channel(
    b: LoweringBuilder, x: Value, scales: Value, zeros: Value, axis: int, low: int, high: int
) -> Value:
    return _fake_quantize(b, x, _along(b, scales, x, axis), _along(b, zeros, x, axis), low, high)


@lowers("aten.fake_quantize_per_tensor_affine_cachemask")
def fake_per_tensor_with_mask(b: LoweringBuilder, *arguments: Any) -> list[Value | None]:
    return _without_mask(b, fake_per_tensor(b, *arguments))


@lowers("aten.fake_quantize_per_channel_affine_cachemask")
def fake_per_channel_with_mask(b: LoweringBuilder, *arguments: Any) -> list[Value | None]:
    return _without_mask(b, fake_per_channel(b, *arguments))


@lowers("aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def fake_per_tensor_if_on(
    b: LoweringBuilder, x: Value, scale: Value, zero: Value, is_on: Value, low: int, high: int
) -> list[Value | None]:
    return _without_mask(b, fake_per_tensor(b, x, scale, zero, low, high) if _known(is_on, "its switch") else x)


def _without_mask(b: LoweringBuilder, result: Value) -> list[Value | None]:
    if b.is_read(1):
        raise Unsupported("its mask, which serves the backward pass, is read; use the first result alone")
    return [result, None]


@lowers("aten._fake_quantize_learnable_per_tensor_affine")
def learnable_per_tensor(
    b: LoweringBuilder, x: Value, scale: Value, zero: Value, low: int, high: int, grad_factor: Any
) -> Value:
    return fake_per_tensor(b, x, scale, _nearest_codes(b, zero, low, high), low, high)


@lowers("aten._fake_quantize_learnable_per_channel_affine")
def learnable_per_channel(
    b: LoweringBuilder, x: Value, scales: Value, zeros: Value, axis: int, low: int, high: int, grad_factor: Any
) -> Value:
    return fake_per_channel(b, x, scales, _nearest_codes(b, zeros, low, high), axis, low, high)


def _nearest_codes(b: LoweringBuilder, zeros: Value, low: int, high: int) -> Value:
    return Term(b, zeros).to(torch.float32).round().clip(lower=float(low), upper=float(high)).to(torch.int32).value


@lowers("aten.fused_moving_avg_obs_fake_quant")
def fused_observer(b: LoweringBuilder, x: Value, observes: Value, rounds: Value, *arguments: Any) -> Value:
    """Lower a fake quantiser that has its observer built in, and off."""
    if _known(observes, "its observer's switch"):
        raise Unsupported(OBSERVER_IS_ON)
    if not _known(rounds, "its switch"):
        return x
    smallest, largest, scales, zeros = (_known(one, "its range").clone() for one in arguments[:4])
    _, low, high, axis, is_per_channel, _ = settings = arguments[4:]
    if not smallest.numel() or not (smallest <= largest).all():
        raise Unsupported("its observer has seen no data; run the model on some inputs before turning observers off")
    # The kernel ignores the stored scales, and derives them from the observed range again. So it is asked for them.
    shape = with_axis_replaced((1,) * x.rank, axis_of(x, axis), smallest.numel()) if is_per_channel else (1,)
    switches = (_known(one, "its switch") for one in (observes, rounds))
    probe = smallest.new_zeros(shape)  # type: ignore[arg-type]
    aten.fused_moving_avg_obs_fake_quant(probe, *switches, smallest, largest, scales, zeros, *settings)
    if is_per_channel:
        return fake_per_channel(b, x, b.constant(scales), b.constant(zeros), axis, low, high)
    return fake_per_tensor(b, x, b.constant(scales), b.constant(zeros), low, high)


@lowers("aten._fused_moving_avg_obs_fq_helper")
def fused_observer_with_mask(b: LoweringBuilder, *arguments: Any) -> list[Value | None]:
    return _without_mask(b, fused_observer(b, *arguments))


@lowers("aten._fused_moving_avg_obs_fq_helper_functional")
def functional_fused_observer(b: LoweringBuilder, *arguments: Any) -> list[Value | None]:
    return [*fused_observer_with_mask(b, *arguments), *arguments[3:7]]


# torchao, whose other operators decompose into the arithmetic that `find-codes` knows


@lowers("torchao::quantize_affine")
def quantize_affine(
    b: LoweringBuilder, x: Value, block: Sequence[Dim], scale: Value, zero: Value | None, dtype: Any, *limits: Any
) -> Any:
    """Lower the case of one scale for the whole tensor."""
    is_plain = dtype in (torch.int8, torch.uint8) and x.dtype == scale.dtype == torch.float32
    if not (is_plain and zero and scale.type.numel == zero.type.numel == 1):
        return NotImplemented
    widest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    low, high = (default if given is None else given for given, default in zip(limits, widest, strict=True))
    return b.round_to_codes(x, b.reshape(scale, ()), b.reshape(zero, ()), low=low, high=high, codes=dtype)


@lowers("aten._weight_int8pack_mm")
def int8_weight_matmul(b: LoweringBuilder, x: Value, codes: Value, scales: Value) -> Any:
    return b.linear(x, scaled_codes(b, codes, b.cast(b.unsqueeze(scales, 1), x.dtype), None))


@lowers("aten._weight_int4pack_mm_for_cpu")
def int4_weight_matmul(b: LoweringBuilder, x: Value, packed: Value, size: int, scales_and_offsets: Value) -> Any:
    """Multiply by a weight that is `codes * scale + offset` in each group of `size` inputs."""
    if (stored := folded(packed)) is None:
        raise Unsupported("its weight is packed as the model runs; pack it once, and keep it in a buffer")
    (rows, inputs), outputs = x.shape, packed.shape[0]
    codes = b.constant(Recipe(TensorType(torch.int8, (outputs, inputs)), "unpacked", partial(_unpack, size), (stored,)))
    scales, offsets = (b.transpose(b.select(scales_and_offsets, 2, index), (1, 0)) for index in (0, 1))
    groups = inputs // size
    weight = scaled_codes(b, b.reshape(codes, (outputs, groups, size)), widened(b, b.unsqueeze(scales, 2)), None)
    floats = widened(b, x)
    sums = b.reshape(b.reduce_sum(b.reshape(floats, (rows, groups, size)), axes=(2,)), (rows, groups))
    product = b.add(b.linear(floats, b.reshape(weight, codes.shape)), b.linear(sums, widened(b, offsets)))
    return b.cast(product, x.dtype)


def _unpack(size: int, packed: torch.Tensor) -> torch.Tensor:
    """Read codes from -8 to 7 by multiplying the weight with unit vectors, since its layout depends on the CPU."""
    outputs, inputs = len(packed), 2 * packed.shape[1]
    neutral = torch.tensor([1.0, 0.0], device="cpu").expand(inputs // size, outputs, 2).contiguous()
    unit_vectors = torch.eye(inputs, device="cpu")
    codes: torch.Tensor = aten._weight_int4pack_mm_for_cpu(unit_vectors, packed, size, neutral)
    return codes.T.to(torch.int8)
