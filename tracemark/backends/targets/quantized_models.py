"""Puts the codes that a model brings along into the forms that each target fuses, without changing what it computes.

A runtime that fuses Q/DQ nodes takes liberties with them. Where a fusion would move the results further than rounding
does, the graph gets a form that the runtime leaves alone. The scales are always the model's own.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch

from tracemark.backends.onnx.emitters.quantization import QUANTIZATION_OPSET
from tracemark.ir import Builder, Module, Op, Rewriter, Value, dims
from tracemark.ir.constants import SMALL_ELEMENTS, Constant, Recipe
from tracemark.ir.matching import REARRANGING, producer
from tracemark.ir.ops.quantization import FP8, UNSIGNED_ZERO, kernel_block, scaled_codes
from tracemark.ir.types import is_half, with_axis_replaced
from tracemark.passes.folding import folded
from tracemark.passes.manager import Pass

_LAYERS = ("linear", "conv", "conv_transpose")
_PASSING_CODES = (*REARRANGING, "max_pool")
"""The ops across which ONNX Runtime moves a Q/DQ pair."""
_HALF_SCALES_OPSET = 19
_KERNEL_BLOCKS = (16, 32, 64, 128, 256)
_NIBBLE_ZERO = 8


def needs_newer_forms(dequantize: Op) -> bool:
    """Return whether a `dequantize` is a precision's, or has blocks or 4-bit codes, and so wants a later opset."""
    if len(dequantize.operands) < 3:
        return True
    weight = _Weight.of(dequantize.result)
    return bool(weight and (weight.block or weight.as_nibbles()))


@dataclass(frozen=True, slots=True)
class _Weight:
    """The operands and the axis of a `dequantize` of a model's own constant codes."""

    codes: Constant
    scales: Constant
    zeros: Constant
    axis: int

    @classmethod
    def of(cls, value: Value) -> Self | None:
        op = producer(value, "dequantize")
        constants = [constant for one in op.operands if (constant := folded(one))] if op else []
        return cls(constants[0], constants[1], constants[2], op["axis"]) if op and len(constants) == 3 else None

    @property
    def block(self) -> dims.Dim | None:
        """How many codes in a row share a scale, if the scales are by block."""
        return self.codes.type.shape[1] // self.scales.type.shape[1] if self.scales.type.rank > 1 else None

    @property
    def has_row_scales(self) -> bool:
        return self.scales.type.rank > 1 or (self.scales.type.rank, self.axis) == (1, 0)

    @property
    def is_symmetric(self) -> bool:
        return not self.zeros.tensor().float().any()

    def as_dtype(self, dtype: torch.dtype) -> "_Weight":
        """Return the same weight with int8 or uint8 codes."""
        if self.codes.type.dtype in (dtype, FP8):
            return self
        return self._shifted(UNSIGNED_ZERO, dtype)

    def as_nibbles(self) -> "_Weight | None":
        """Return the same weight with codes from -8 to 7, if its codes and zeros take only 4 bits."""
        if self.codes.type.dtype == FP8:
            return None
        ends = [int(end) for one in (self.codes, self.zeros) for end in one.tensor().aminmax()]
        middle = next((one for one in (0, _NIBBLE_ZERO) if one - 8 <= min(ends) and max(ends) < one + 8), None)
        return None if middle is None else self._shifted(-middle, torch.int8)

    def _shifted(self, step: int, dtype: torch.dtype) -> "_Weight":
        codes, zeros = (
            Recipe(one.type.with_dtype(dtype), ("shifted", step), partial(_wrapping_add, step, dtype), (one,))
            for one in (self.codes, self.zeros)
        )
        return _Weight(codes, self.scales, zeros, self.axis)

    def operands(self, b: Builder) -> list[Value]:
        return [b.constant(one) for one in (self.codes, self.scales, self.zeros)]

    def dequantized(self, b: Builder, bits: int = 8) -> Value:
        return b.build("dequantize", *self.operands(b), axis=self.axis, bits=bits).result

    def by_blocks_as_rows(self, b: Builder) -> Value:
        """Build the weight from a `dequantize` that has a scale for each row, where blocks are not to be had."""
        codes, scales, zeros = self.operands(b)
        rows = b.reshape(codes, (scales.type.numel, codes.type.numel // scales.type.numel))
        return b.reshape(b.dequantize(rows, b.flatten(scales), b.flatten(zeros), axis=0, bits=8), codes.shape)

    def spelled_out(self, b: Builder) -> Value:
        """Build the weight from ordinary ops, which a runtime computes once, as it loads the model."""
        codes, scales, zeros = self.operands(b)
        return _scaled(b, codes, scales, None if self.is_symmetric else zeros, self.axis)


def _wrapping_add(step: int, dtype: torch.dtype, codes: torch.Tensor) -> torch.Tensor:
    return (codes.view(torch.uint8) + step % 256).view(dtype)


def _scaled(b: Builder, codes: Value, scales: Value, zeros: Value | None, axis: int) -> Value:
    """Build what `dequantize` computes from ordinary ops."""
    blocks, shape = codes, scales.shape + (1,) * (codes.rank - axis - 1) * scales.rank
    if scales.rank > 1:
        count = scales.shape[axis]
        blocks = b.reshape(codes, with_axis_replaced(codes.shape, axis, count, codes.shape[axis] // count))
        shape = (*scales.shape, 1)
    return b.reshape(scaled_codes(b, blocks, b.reshape(scales, shape), zeros and b.reshape(zeros, shape)), codes.shape)


@dataclass(frozen=True, slots=True)
class _Grid:
    """A `round_to_codes` of a float32 activation, by one scale and one zero that are known."""

    x: Value
    scale: float
    zero: int
    low: int
    high: int

    @classmethod
    def of(cls, codes: Value) -> Self | None:
        op = producer(codes, "round_to_codes")
        if not op or (x := op.operands[0]).type != codes.type.with_dtype(torch.float32):
            return None
        scale, zero = map(_number, op.operands[1:])
        if scale is None or zero is None or not scale > 0 or zero % 1 or not op["low"] <= zero <= op["high"]:
            return None
        return cls(x, scale, int(zero), op["low"], op["high"])

    def quantized(self, b: Builder, shift: int, dtype: torch.dtype, clamps_codes: bool = False) -> Value:
        """Build a `quantize` that gives these codes plus `shift`. A narrow range clamps its input, or its codes."""
        x, limits = self.x, torch.iinfo(dtype)
        if clamps_codes and (self.low + shift, self.high + shift) != (limits.min, limits.max):
            codes = replace(self, low=limits.min - shift, high=limits.max - shift).quantized(b, shift, dtype)
            codes = b.maximum(codes, self.low + shift) if self.low + shift > limits.min else codes
            return b.build("minimum", codes, self.high + shift).result
        if (self.low + shift, self.high + shift) != (limits.min, limits.max):
            x = b.clip(x, lower=(self.low - self.zero) * self.scale, upper=(self.high - self.zero) * self.scale)
        scale, zero = b.tensor(self.scale, x.dtype), b.tensor(self.zero + shift, dtype)
        return b.build("quantize", x, scale, zero, codes=dtype).result


def _number(value: Value) -> float | None:
    constant = folded(value)
    return float(constant.tensor()) if constant and constant.numel == 1 else None


def _source(x: Value, kinds: tuple[str, ...]) -> Value:
    while step := producer(x, *kinds):
        x = step.operands[0]
    return x


@dataclass(frozen=True)
class _Forms(ABC):
    """The choices of one target."""

    opset: int

    def as_pass(self) -> Pass:
        return Pass("fit-codes", self._run)

    def _run(self, module: Module, rewriter: Rewriter) -> None:
        """Visit each op once. As rules, these would match what they had built."""
        ops = list(module.walk())
        # Layers go first, while their inputs still show what they are made of.
        for op in ops:
            if op.kind in (*_LAYERS, "gather") and (weight := _Weight.of(_weight_of(op))):
                rewriter.rewrite(op, partial(self.lookup if op.kind == "gather" else self.layer, weight))
        for op in [op for op in module.walk() if op.kind == "dequantize"][::-1]:
            if len(op.operands) == 3 and not folded(op.operands[0]):
                rewriter.rewrite(op, self.activation)

    @abstractmethod
    def activation(self, b: Builder, op: Op) -> Value:
        """Rebuild the `dequantize` of an activation, with the rounding before it."""

    @abstractmethod
    def weight(self, b: Builder, weight: _Weight, op: Op) -> Value:
        """Build the values of a weight for the op that reads it."""

    def layer(self, weight: _Weight, b: Builder, op: Op) -> Value:
        """Rebuild a layer. A linear one becomes a Gemm, which ONNX Runtime fuses only where that is exact.

        It would fuse a MatMul of floats into a kernel that rounds them to 8 bits. It rounds the bias of an integer
        Gemm, or else does not fuse it, so that bias is added afterwards.
        """
        x, _, *bias = op.operands
        values = b.cast(self.weight(b, weight, op), x.dtype)
        if op.kind != "linear":
            return b.build(op.kind, x, values, *bias, **op.attributes).result
        rows = _as_rows(b, x)
        product = b.add(b.linear(rows, values), *bias) if bias and _reads_codes(op) else b.linear(rows, values, *bias)
        return b.reshape(product, op.result.shape)

    def lookup(self, weight: _Weight, b: Builder, op: Op) -> Value:
        table = b.cast(self.weight(b, weight, op), op.result.dtype)
        return b.build("gather", table, op.operands[1], axis=0).result

    def has_form_for(self, weight: _Weight) -> bool:
        """Return whether the opset's DequantizeLinear takes the weight's dtypes."""
        needs_newer = is_half(weight.scales.type.dtype) or weight.codes.type.dtype == FP8
        return self.opset >= _HALF_SCALES_OPSET or not needs_newer


def _weight_of(op: Op) -> Value:
    return _source(op.operands[0 if op.kind == "gather" else 1], ("cast",))


def _as_rows(b: Builder, x: Value) -> Value:
    """Reshape a layer's input to a matrix, and do so before any rounding, so that the Q/DQ pair stays at the layer."""
    shape = dims.product(x.shape[:-1]), x.shape[-1]
    scaling = producer(x, "dequantize")
    rounding = scaling and producer(scaling.operands[0], "round_to_codes")
    if x.rank == 2 or not scaling or not rounding or any(one.type.numel != 1 for one in rounding.operands[1:]):
        return b.reshape(x, shape)
    floats, scale, zero = rounding.operands
    codes = b.round_to_codes(b.reshape(floats, shape), b.reshape(scale, ()), b.reshape(zero, ()), **rounding.attributes)
    return b.build("dequantize", codes, *scaling.operands[1:], **scaling.attributes).result


def _reads_codes(op: Op) -> bool:
    """Return whether a layer's input is quantised too, so that a runtime may multiply integers."""
    return op.kind in _LAYERS and producer(_source(op.operands[0], _PASSING_CODES), "dequantize") is not None


class OnnxForms(_Forms):
    """Standard Q/DQ nodes, in the patterns that ONNX Runtime fuses into exact kernels."""

    def activation(self, b: Builder, op: Op) -> Value:
        """Make the codes unsigned, as x86's kernels want them, and by a `quantize` if their scale is known."""
        codes, scale, zero = op.operands
        shift = UNSIGNED_ZERO if codes.dtype == torch.int8 else 0
        if (grid := _Grid.of(codes)) and not _invites_other_rounding(grid):
            codes = grid.quantized(b, shift, torch.uint8, clamps_codes=_ends_large_convolution(grid))
        elif rounding := producer(codes, "round_to_codes"):
            x, scales, zeros = rounding.operands
            low, high, zeros = rounding["low"] + shift, rounding["high"] + shift, b.add(b.cast(zeros, x.dtype), shift)
            codes = b.round_to_codes(x, scales, zeros, low=low, high=high, codes=torch.uint8)
        return b.build("dequantize", _unsigned(b, codes), scale, _unsigned(b, zero), **op.attributes).result

    def weight(self, b: Builder, weight: _Weight, op: Op) -> Value:
        if not self.has_form_for(weight):
            return weight.spelled_out(b)
        if _multiplies_integers(weight, op):
            # Without VNNI, x86 adds two products of uint8 and int8 in 16 bits, saturating. Two uint8 never saturate.
            return (weight if _reads_7_bits(op) else weight.as_dtype(torch.uint8)).dequantized(b)
        if _reads_codes(op) and not weight.block:
            return weight.spelled_out(b)
        if self.opset < QUANTIZATION_OPSET:
            return weight.by_blocks_as_rows(b) if weight.block else weight.dequantized(b)
        return nibbles.dequantized(b, bits=4) if (nibbles := weight.as_nibbles()) else weight.dequantized(b)

    def lookup(self, weight: _Weight, b: Builder, op: Op) -> Value:
        """Scale only the rows that are looked up. ONNX's Gather takes neither int4 nor fp8, so those stay a table."""
        if not weight.has_row_scales or weight.codes.type.dtype == FP8:
            return b.build("gather", b.cast(weight.spelled_out(b), op.result.dtype), op.operands[1], axis=0).result
        indices = op.operands[1]
        codes, scales, zeros = (b.gather(one, b.flatten(indices), axis=0) for one in weight.operands(b))
        rows = _scaled(b, codes, scales, None if weight.is_symmetric else zeros, weight.axis)
        return b.cast(b.reshape(rows, op.result.shape), op.result.dtype)


def _unsigned(b: Builder, codes: Value) -> Value:
    if codes.dtype == torch.uint8:
        return codes
    return b.cast(b.add(b.cast(codes, torch.int32), UNSIGNED_ZERO), torch.uint8)


def _multiplies_integers(weight: _Weight, op: Op) -> bool:
    """Return whether ONNX Runtime has an integer kernel for the layer."""
    if not _reads_codes(op) or weight.block or weight.codes.type.dtype == FP8:
        return False
    if op.kind == "conv_transpose" or not weight.scales.type.rank:
        return True
    # QLinearConv fails as it runs if the channels' zeros differ.
    return weight.axis == 0 and (op.kind == "linear" or len(weight.zeros.tensor().unique()) == 1)


def _reads_7_bits(op: Op) -> bool:
    source = producer(_source(op.operands[0], _PASSING_CODES), "dequantize")
    rounding = source and producer(source.operands[0], "round_to_codes")
    return bool(rounding and rounding["codes"] == torch.uint8 and rounding["high"] <= UNSIGNED_ZERO)


def _ends_large_convolution(grid: _Grid) -> bool:
    """Return whether the activation comes from a convolution that is worth fusing, which a clamp between prevents.

    ONNX Runtime's integer kernel rounds the bias, and a small layer would gain little for that.
    """
    layer = producer(_source(grid.x, ("relu", "clip")), "conv")
    return bool(layer and not dims.at_most(layer.operands[1].type.numel, SMALL_ELEMENTS))


def _invites_other_rounding(grid: _Grid) -> bool:
    """Return whether ONNX Runtime would take a QuantizeLinear here as leave to round something else.

    It merges two Q/DQ pairs in a row into one with a new scale, and quantises the float weights of a layer that lies
    between two pairs.
    """
    source = _source(grid.x, (*_PASSING_CODES, "relu", "clip"))
    if earlier := producer(source, "dequantize"):
        same = torch.tensor(grid.scale, dtype=torch.float32, device="cpu").item(), grid.zero
        return tuple(map(_number, earlier.operands[1:])) != same
    layer = producer(_source(source, ("add", "reshape")), *_LAYERS, "matmul")
    return bool(layer and folded(layer.operands[1]))


class OnnxRuntimeForms(OnnxForms):
    """As `OnnxForms`, with ONNX Runtime's own kernels for layers of which only the weight is quantised."""

    def weight(self, b: Builder, weight: _Weight, op: Op) -> Value:
        if _multiplies_integers(weight, op):
            return super().weight(b, weight, op)
        # Its exact kernel for 8-bit weights is several times slower than a product of floats.
        return weight.spelled_out(b)

    def layer(self, weight: _Weight, b: Builder, op: Op) -> Value:
        x, _, *bias = op.operands
        if op.kind != "linear" or _multiplies_integers(weight, op) or not (nibbles := _for_kernels(weight)):
            return super().layer(weight, b, op)
        floats = torch.float16 if x.dtype == weight.scales.type.dtype == torch.float16 else torch.float32
        codes, scales, zeros = nibbles.operands(b)
        scales = b.constant(folded(b.cast(scales, floats)) or weight.scales)
        product = b.nibble_linear(b.cast(x, floats), codes, scales, zeros, *(b.cast(one, floats) for one in bias))
        return b.cast(product, x.dtype)

    def lookup(self, weight: _Weight, b: Builder, op: Op) -> Value:
        nibbles = _for_kernels(weight) if weight.scales.type.dtype != torch.bfloat16 else None
        if not nibbles or not nibbles.is_symmetric:
            return super().lookup(weight, b, op)
        rows = b.quantized_gather(op.operands[1], *nibbles.operands(b)[:2], bits=4, activations="float")
        return b.cast(rows, op.result.dtype)


def _for_kernels(weight: _Weight) -> _Weight | None:
    """Return a matrix in 4 bits, if it is in blocks that ONNX Runtime's kernels take."""
    fits = weight.has_row_scales and kernel_block(weight.codes.type, weight.scales.type) in _KERNEL_BLOCKS
    return weight.as_nibbles() if fits else None


class TensorRTForms(_Forms):
    """TensorRT takes only signed codes whose zero is 0, and scales that are constant and positive."""

    def activation(self, b: Builder, op: Op) -> Value:
        """Count the codes from their zero if int8 then holds them. Otherwise round the activation in floats."""
        codes, scale, zero = op.operands
        grid, limits = _Grid.of(codes), torch.iinfo(torch.int8)
        is_pair = grid and _number(zero) == grid.zero and (_number(scale) or 0) > 0
        if grid and is_pair and limits.min <= grid.low - grid.zero and grid.high - grid.zero <= limits.max:
            signed = grid.quantized(b, -grid.zero, torch.int8)
            return b.build("dequantize", signed, scale, b.tensor(0, torch.int8), **op.attributes).result
        if rounding := producer(codes, "round_to_codes"):
            codes = b.round_to_codes(*rounding.operands, **{**rounding.attributes, "codes": scale.dtype})
        return scaled_codes(b, codes, scale, zero)

    def weight(self, b: Builder, weight: _Weight, op: Op) -> Value:
        if not self.has_form_for(weight) or not (weight.scales.tensor() > 0).all():
            return weight.spelled_out(b)
        has_blocks = self.opset >= QUANTIZATION_OPSET and weight.block in _KERNEL_BLOCKS and op.kind == "linear"
        nibbles = weight.as_nibbles() if has_blocks else None
        weight = nibbles or weight.as_dtype(torch.int8)
        nothing = Recipe(weight.zeros.type, "zeros like", torch.zeros_like, (weight.zeros,))
        centred = _Weight(weight.codes, weight.scales, nothing, weight.axis)
        if nibbles:
            values = centred.dequantized(b, bits=4)
        else:
            values = centred.by_blocks_as_rows(b) if weight.block else centred.dequantized(b)
        if weight.is_symmetric:
            return values
        _, scales, zeros = weight.operands(b)
        offsets = b.mul(b.cast(zeros, scales.dtype), scales)
        return _scaled(b, values, b.full(scales.shape, 1.0, scales.dtype), offsets, weight.axis)
