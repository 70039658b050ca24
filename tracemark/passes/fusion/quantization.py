"""Recognises the dequantisation in a model that is already quantised, so that its codes reach the target as codes.

PT2E's operators, fake quantisation, torchao's tensors and hand-written layers all come down to the same arithmetic.

Before:

    floats = cast(codes, dtype=float32)
    w = mul(floats, column_of_scales)
    y = linear(x, w)

After:

    w = dequantize(codes, scales, zeros, axis=0, bits=8)
    y = linear(x, w)
"""

from dataclasses import dataclass
from typing import Self

import torch

from tracemark.ir import Builder, Op, Rules, Shape, Value, dims
from tracemark.ir.matching import (
    REARRANGING,
    before_rearranging,
    either_order,
    producer,
    single_use_producer,
    uniform_number,
)
from tracemark.ir.ops.quantization import FP8, LARGEST_CODE
from tracemark.ir.types import is_float8
from tracemark.passes.folding import folded

RULES = Rules()


@dataclass(frozen=True, slots=True)
class _Scaling:
    """The arithmetic `(codes - zeros) * scales`, whose operands broadcast to the shape of the codes."""

    codes: Value
    scales: Value
    zeros: Value | None

    @classmethod
    def of(cls, value: Value) -> Self | None:
        product = producer(value, "mul")
        for shifted, scales in either_order(product) if product and value.dtype.is_floating_point else ():
            if shifted.shape == value.shape and (found := _shifted_codes(shifted)):
                return cls(found[0], scales, found[1])
        return None

    @property
    def varying_axes(self) -> list[int]:
        """The axes of the codes along which the scales or the zeros vary."""
        shapes = [one.shape for one in (self.scales, self.zeros) if one]
        rank = self.codes.rank
        return sorted({axis for one in shapes for axis, size in enumerate(one, rank - len(one)) if size != 1})


def _shifted_codes(value: Value) -> tuple[Value, Value | None] | None:
    """Return the operands of `codes - zeros`, where the subtraction may be missing, and is in a dtype that holds it."""
    widening, zeros = producer(value, "cast"), None
    difference = producer(widening.operands[0] if widening else value, "sub")
    if difference and difference.result.dtype.itemsize > 1 and difference.result.dtype.is_signed:
        widening, zeros = producer(difference.operands[0], "cast"), difference.operands[1]
    codes = widening.operands[0] if widening else value
    return (codes, zeros) if widening and codes.dtype in LARGEST_CODE and codes.shape == value.shape else None


def rounds_activations(op: Op) -> bool:
    """Return whether the op rounds an activation to at most 8 bits, with which the model then goes on computing."""
    if op.kind not in ("round_to_codes", "cast") or op.result.dtype.itemsize > 1 or op.result.dtype == torch.bool:
        return False
    is_spelled_out = producer(before_rearranging(op.operands[0]), "clip") and _is_widened(op.result)
    return bool(op.kind == "round_to_codes" or is_float8(op.result.dtype) or is_spelled_out) and not folded(op.result)


def _is_widened(codes: Value) -> bool:
    readers = (user for user in codes.users if isinstance(user, Op))
    return any(
        op.kind in ("cast", "dequantize") or (op.kind in REARRANGING and _is_widened(op.result)) for op in readers
    )


@RULES.on("mul")
def find_activation(b: Builder, op: Op) -> Value | None:
    """Replace the scaling of an activation that was rounded to bytes, by one scale, with `dequantize`."""
    found = _Scaling.of(op.result)
    if not found or found.varying_axes or found.codes.dtype == FP8 or op.result.dtype != torch.float32:
        return None
    if not producer(before_rearranging(found.codes), "round_to_codes") or folded(found.codes):
        return None
    zero = found.zeros or b.tensor(0, found.codes.dtype)
    if not _are_codes(zero, found.codes.dtype):
        return None
    grid = b.reshape(found.scales, ()), b.cast(b.reshape(zero, ()), found.codes.dtype)
    scale, zero = (b.constant(constant) if (constant := folded(one)) else one for one in grid)
    return b.build("dequantize", found.codes, scale, zero, axis=0, bits=8).result


@RULES.on("relu")
def clamp_codes(b: Builder, op: Op) -> Value | None:
    """Replace `relu` of a rounded activation with rounding that stops at zero, so that the next layer reads codes."""
    scaling = single_use_producer(op.operands[0], "dequantize")
    rounding = scaling and single_use_producer(scaling.operands[0], "round_to_codes")
    if not scaling or not rounding:
        return None
    scale, zero = map(uniform_number, scaling.operands[1:])
    if not (isinstance(scale, float) and isinstance(zero, int) and scale > 0 and zero <= rounding["high"]):
        return None
    codes = b.round_to_codes(*rounding.operands, **{**rounding.attributes, "low": max(rounding["low"], zero)})
    return b.build("dequantize", codes, *scaling.operands[1:], **scaling.attributes).result


@RULES.on("linear", "conv", "conv_transpose", "gather")
def find_weight(b: Builder, op: Op) -> Value | None:
    """Replace the scaling of a layer's constant codes with `dequantize`."""
    operands, position = list(op.operands), 0 if op.kind == "gather" else 1
    if op.kind == "gather" and (op["axis"] or operands[0].rank != 2):
        return None
    if (weight := _as_dequantize(b, operands[position])) is None:
        return None
    operands[position] = weight
    return b.build(op.kind, *operands, **op.attributes).result


@RULES.on("matmul")
def find_matrix(b: Builder, op: Op) -> Value | None:
    """Replace a product with a matrix of scaled codes by a `linear`, which is the form that targets look for."""
    x, matrix = op.operands
    weight = _as_dequantize(b, matrix, is_turned=True) if matrix.rank == 2 else None
    return weight and b.build("linear", x, weight).result


@RULES.on("mul")
def find_scaled_product(b: Builder, op: Op) -> Value | None:
    """Move the scales of `(x @ codes.T) * scales` into the weight."""
    for product, scales in either_order(op):
        layer = single_use_producer(product, "linear", "matmul")
        if not layer or len(layer.operands) > 2 or product.shape != op.result.shape:
            continue
        x, matrix = layer.operands
        if matrix.rank != 2 or dims.product(scales.shape[:-1]) != 1 or not matrix.dtype.is_floating_point:
            continue
        turn = producer(matrix, "transpose")
        if not (found := _shifted_codes(turn.operands[0] if turn else matrix)):
            continue
        is_turned = (layer.kind == "matmul") != bool(turn)
        factors = b.reshape(scales, (1, scales.type.numel) if is_turned else (scales.type.numel, 1))
        if weight := _dequantized(b, _Scaling(found[0], factors, found[1]), found[0].shape, matrix.dtype, is_turned):
            return b.build("linear", x, weight).result
    return None


@RULES.on("cast")
def find_integer_product(b: Builder, op: Op) -> Value | None:
    """Replace `_int_mm(a, codes).float()` with a `linear` of two tensors of codes whose scales are 1."""
    product = single_use_producer(op.operands[0], "matmul")
    if not product or product.result.dtype != torch.int32 or op["dtype"] not in (torch.float32, torch.bfloat16):
        return None
    x, matrix = (widening.operands[0] if (widening := producer(one, "cast")) else one for one in product.operands)
    if not x.dtype == matrix.dtype == torch.int8 or matrix.rank != 2:
        return None
    one = b.tensor(1.0, torch.float32)
    weight = _dequantized(b, _Scaling(matrix, one, None), matrix.shape, one.dtype, is_turned=True)
    return weight and b.cast(b.linear(b.dequantize(x, one, b.tensor(0, x.dtype), axis=0, bits=8), weight), op["dtype"])


def _as_dequantize(b: Builder, weight: Value, is_turned: bool = False) -> Value | None:
    """Rebuild a weight, or with `is_turned` its transpose, as a `dequantize` of constants."""
    dtype = weight.dtype
    while step := producer(weight, "cast") or (producer(weight, "transpose") if weight.rank == 2 else None):
        weight, is_turned = step.operands[0], is_turned != (step.kind == "transpose")
        if step.result.dtype not in (dtype, torch.float32, torch.float64):  # the model rounds the weight again
            return None
    shape = weight.shape
    while step := producer(weight, "reshape", "cast"):
        weight = step.operands[0]
        if step.result.dtype not in (dtype, torch.float32, torch.float64):
            return None
    found = _Scaling.of(weight)
    return _dequantized(b, found, shape, dtype, is_turned) if found else None


def _dequantized(b: Builder, found: _Scaling, shape: Shape, dtype: torch.dtype, is_turned: bool) -> Value | None:
    """Build the scaled codes, reshaped to `shape` and perhaps turned, if they are constants laid out as ONNX allows."""
    if dtype == torch.float64 or not dtype.is_floating_point or 0 in shape:
        return None
    codes, zeros = found.codes, found.zeros or b.tensor(0, torch.int8)
    if not (all(map(folded, (codes, found.scales, zeros))) and _are_codes(zeros, codes.dtype)):
        return None
    if not (layout := _layout(found, shape)) or (is_turned and len(layout[2]) > 1):
        return None
    axis, spread, kept = layout
    # A product in 16 bits is rounded to them, and one in float64 is as good as one in float32.
    floats = torch.float32 if found.scales.dtype == torch.float64 else found.scales.dtype
    scales, zeros = (
        b.cast(b.reshape(b.expand(b.with_rank(one, codes.rank), spread), kept), wanted)
        for one, wanted in ((found.scales, floats), (zeros, codes.dtype))
    )
    codes = b.reshape(codes, shape)
    if is_turned:
        codes, axis = b.transpose(codes, (1, 0)), 1 - axis if kept else 0
    constants = [b.constant(constant) for one in (codes, scales, zeros) if (constant := folded(one))]
    return b.cast(b.dequantize(*constants, axis=axis, bits=8), dtype) if len(constants) == 3 else None


def _layout(found: _Scaling, shape: Shape) -> tuple[int, Shape, Shape] | None:
    """Return the `axis` for codes of this shape, the shape to broadcast the scales to, and the one to store them in."""
    sizes, varying = found.codes.shape, found.varying_axes
    if not varying:
        return 0, (1,) * len(sizes), ()
    if len(varying) == 1 and sizes == shape:
        (axis,) = varying
        return axis, tuple(size if one == axis else 1 for one, size in enumerate(sizes)), (sizes[axis],)
    # Each scale covers a run of codes that lie side by side, whatever the shape.
    leading, trailing = sizes[: varying[-1] + 1], sizes[varying[-1] + 1 :]
    spread, run, row = leading + (1,) * len(trailing), dims.product(trailing), dims.product(shape[1:])
    if run == row:
        return 0, spread, shape[:1]
    return (1, spread, (shape[0], row // run)) if len(shape) == 2 and run != 1 and row % run == 0 else None


def _are_codes(zeros: Value, dtype: torch.dtype) -> bool:
    """Return whether the zeros are whole numbers that the codes' dtype holds. Only constants can be looked at."""
    if (constant := folded(zeros)) is None:
        while widening := producer(zeros, "cast", "reshape"):
            if not (zeros := widening.operands[0]).dtype.is_floating_point:
                return True
        return False
    values = constant.tensor().double()
    return not values.any() if dtype == FP8 else values.to(dtype).double().equal(values)
