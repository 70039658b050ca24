"""Quantised arithmetic. A tensor is its codes times its scales.

Scales are one number, one for each position on `axis`, or, with the codes' rank, one for each block along `axis`.
Codes of 4 bits are held as int8, and packed only when they are written.

The codes that a precision policy makes are symmetric. Those that a model brings along have *zeros*, the codes that
stand for 0, with the dtype of the codes and the shape of the scales.
"""

import torch
from torch import Tensor

from tracemark.ir.builder import Builder
from tracemark.ir.constants import Constant, Recipe
from tracemark.ir.definition import define
from tracemark.ir.graph import Value
from tracemark.ir.types import TensorType, broadcast, check, with_axis_replaced

FP8 = torch.float8_e4m3fn
LARGEST_CODE = {torch.int8: 127, torch.uint8: 127, FP8: 448}

UNSIGNED_ZERO = 128
"""The code for zero in a symmetric uint8 tensor. x86 multiplies unsigned activations by signed weights."""


@define("round_to_codes")
class RoundToCodes:
    """Quantises as PyTorch does, to the last bit: multiplies by the scales' reciprocals, rounds, shifts and clamps.

    The scales and the zeros broadcast against `x`, and may have any dtype. A target may make a `quantize` of it.
    """

    @staticmethod
    def infer(
        x: TensorType, scales: TensorType, zeros: TensorType, *, low: int, high: int, codes: torch.dtype
    ) -> TensorType:
        check(x.dtype.is_floating_point and low <= high, "it takes floats and ordered bounds")
        return TensorType(codes, broadcast(x.shape, scales.shape, zeros.shape))

    @staticmethod
    def decompose(
        b: Builder, x: Value, scales: Value, zeros: Value, *, low: int, high: int, codes: torch.dtype
    ) -> Value:
        steps = b.round(b.mul(x, b.cast(b.div(1.0, scales), x.dtype)))
        return b.cast(b.clip(b.add(steps, b.cast(zeros, x.dtype)), lower=float(low), upper=float(high)), codes)


@define("quantize")
class Quantize:
    """Divides by one scale, rounds to even and saturates."""

    @staticmethod
    def infer(x: TensorType, scale: TensorType, zero: TensorType | None = None, *, codes: torch.dtype) -> TensorType:
        check(codes in LARGEST_CODE and scale == x.with_shape(()), "it takes one scale, and gives int8, uint8 or fp8")
        return x.with_dtype(codes)

    @staticmethod
    def evaluate(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, codes: torch.dtype) -> Tensor:
        scaled = x.float() / scale.float()
        if zero is not None:
            return (scaled.round() + zero).clamp(torch.iinfo(codes).min, torch.iinfo(codes).max).to(codes)
        if codes == FP8:
            return scaled.clamp(-LARGEST_CODE[FP8], LARGEST_CODE[FP8]).to(FP8)
        return (scaled.round().clamp(-128, 127) + (UNSIGNED_ZERO if codes == torch.uint8 else 0)).to(codes)


@define("quantize_by_range")
class QuantizeByRange:
    """Spreads a tensor's own range over uint8. Gives the codes, the scale, and the code for zero."""

    @staticmethod
    def infer(x: TensorType) -> tuple[TensorType, ...]:
        check(x.dtype == torch.float32, "it takes float32")
        return x.with_dtype(torch.uint8), x.with_shape(()), TensorType(torch.uint8, ())

    @staticmethod
    def evaluate(x: Tensor) -> tuple[Tensor, ...]:
        low, high = torch.aminmax(x) if x.numel() else (x.new_zeros(()), x.new_zeros(()))
        low, high = low.clamp(max=0), high.clamp(min=0)
        scale = torch.where(high > low, (high - low) / 255, 1)
        zero = (-low / scale).round().clamp(0, 255)
        return ((x / scale).round() + zero).clamp(0, 255).to(torch.uint8), scale, zero.to(torch.uint8)


@define("dequantize", unfolded=True)
class Dequantize:
    """Multiplies codes by their scales. Runtimes fuse it into its reader, so it is never folded."""

    @staticmethod
    def infer(
        codes: TensorType, scales: TensorType, zeros: TensorType | None = None, *, axis: int, bits: int
    ) -> TensorType:
        check(zeros in (None, scales.with_dtype(codes.dtype)), "the zeros do not fit the codes and the scales")
        check(codes.dtype in LARGEST_CODE and scales.rank in (0, 1, codes.rank), "the scales do not fit the codes")
        return codes.with_dtype(scales.dtype)

    @staticmethod
    def evaluate(codes: Tensor, scales: Tensor, zeros: Tensor | None = None, *, axis: int, bits: int) -> Tensor:
        def aligned(one: Tensor) -> Tensor:
            if one.ndim > 1:
                return one.unsqueeze(axis + 1)
            return one.reshape([-1] + [1] * (codes.ndim - axis - 1)) if one.ndim else one

        values = codes.float()
        blocks = values.unflatten(axis, (scales.shape[axis], -1)) if scales.ndim > 1 else values
        if zeros is not None or codes.dtype == torch.uint8:
            blocks.sub_(UNSIGNED_ZERO if zeros is None else aligned(zeros.float()))
        blocks.mul_(aligned(scales))
        return values.to(scales.dtype)


def scaled_codes(b: Builder, codes: Value, scales: Value, zeros: Value | None) -> Value:
    """Build `(codes - zeros) * scales` from ordinary ops, in the dtype of the scales. The operands broadcast."""
    values = b.cast(codes, scales.dtype)
    return b.build("mul", b.sub(values, b.cast(zeros, scales.dtype)) if zeros else values, scales).result


@define("integer_matmul")
class IntegerMatMul:
    """`(a - zero) @ b` for uint8 or int8 by int8, in int32."""

    @staticmethod
    def infer(a: TensorType, zero: TensorType, b: TensorType) -> TensorType:
        are_bytes = a.dtype in (torch.uint8, torch.int8) and b.dtype == torch.int8
        check(are_bytes and zero.dtype == a.dtype, "it takes uint8 or int8, and int8")
        return TensorType(torch.int32, (*a.shape[:-1], b.shape[1]))

    @staticmethod
    def evaluate(a: Tensor, zero: Tensor, b: Tensor) -> Tensor:
        # Far quicker than torch's integer kernels, and within one part in ten million.
        return ((a.float() - zero) @ b.float()).to(torch.int32)


@define("integer_linear")
class IntegerLinear:
    """`integer_matmul`, scaled back to float32 by one scale for `a` and one for each column of `b`."""

    @staticmethod
    def infer(a: TensorType, zero: TensorType, b: TensorType, *scales_and_bias: TensorType) -> TensorType:
        return IntegerMatMul.infer(a, zero, b).with_dtype(torch.float32)

    @staticmethod
    def decompose(
        b: Builder, a: Value, zero: Value, codes: Value, a_scale: Value, scales: Value, bias: Value | None = None
    ) -> Value:
        product: Value = b.mul(b.cast(b.integer_matmul(a, zero, codes), torch.float32), b.mul(a_scale, scales))
        return b.add(product, bias) if bias else product


@define("quantized_linear")
class QuantizedLinear:
    """`linear` with a constant weight of `[outputs, inputs]` codes. A `tied` one is also a table that is gathered from.

    `activations` says how `x` is rounded: not at all ("float"), by the given `input_scale` ("static"), or by its own
    range, that of each "row" or of the whole "tensor". `is_finite` promises that `x` holds no NaN and no infinity.
    """

    @staticmethod
    def infer(
        x: TensorType, codes: TensorType, scales: TensorType, bias: TensorType | None = None, **form: object
    ) -> TensorType:
        check(codes.rank == 2 and x.dtype == scales.dtype == (bias or x).dtype, "the operands do not fit")
        return x.with_axis(x.rank - 1, codes.shape[0])

    @staticmethod
    def decompose(
        b: Builder,
        x: Value,
        codes: Value,
        scales: Value,
        bias: Value | None = None,
        *,
        bits: int,
        activations: str,
        input_scale: float,
        tied: bool,
        is_finite: bool = False,
    ) -> Value:
        if activations in ("row", "tensor"):
            return in_integers(b, x, codes, scales, bias, activations=activations, input_scale=input_scale, tied=tied)
        shape = with_axis_replaced(x.shape, x.rank - 1, codes.shape[0])
        if tied:
            x = b.reshape(x, (x.type.with_axis(x.rank - 1, 1).numel, x.shape[-1]))
        if activations == "static":
            x = rounded(b, x, input_scale, codes.dtype)
        if tied:
            return b.reshape(b.linear(x, b.dequantize(codes, scales, axis=scales.rank - 1, bits=bits), bias), shape)
        # Runtimes fuse the weight's DequantizeLinear only when it feeds a MatMul directly.
        weight = b.dequantize(_turned(b, codes), _turned(b, scales), axis=2 - scales.rank, bits=bits)
        product: Value = b.matmul(x, weight)
        return b.add(product, bias) if bias else product


@define("nibble_linear")
class NibbleLinear:
    """`linear` with a constant weight of `[outputs, inputs]` 4-bit codes and their zeros. `x` is not rounded."""

    @staticmethod
    def infer(
        x: TensorType, codes: TensorType, scales: TensorType, zeros: TensorType, bias: TensorType | None = None
    ) -> TensorType:
        return QuantizedLinear.infer(x, codes, scales, bias)

    @staticmethod
    def decompose(b: Builder, x: Value, codes: Value, scales: Value, zeros: Value, bias: Value | None = None) -> Value:
        return b.build("linear", x, b.dequantize(codes, scales, zeros, axis=scales.rank - 1, bits=4), bias).result


@define("quantized_gather")
class QuantizedGather:
    """Rows of a constant table of codes. `activations` is that of a layer tied to it, whose layout it must share."""

    @staticmethod
    def infer(indices: TensorType, codes: TensorType, scales: TensorType, **form: object) -> TensorType:
        check(indices.dtype == torch.int64 and codes.rank == 2, "it takes int64 indices and a table")
        return TensorType(scales.dtype, (*indices.shape, codes.shape[1]))

    @staticmethod
    def decompose(b: Builder, indices: Value, codes: Value, scales: Value, *, bits: int, activations: str) -> Value:
        if bits == 8 and codes.dtype == torch.int8:
            picked, factors = b.cast(b.gather(codes, indices, axis=0), scales.dtype), b.gather(scales, indices, axis=0)
            blocks = b.reshape(picked, (*factors.shape, codes.type.numel // scales.type.numel))
            return b.reshape(b.mul(blocks, b.unsqueeze(factors, -1)), picked.shape)
        # ONNX's Gather takes neither int4 nor fp8.
        return b.build("gather", b.dequantize(codes, scales, axis=scales.rank - 1, bits=bits), indices, axis=0).result


def kernel_block(codes: TensorType, scales: TensorType) -> int | None:
    """Return a block size for kernels that take only scales by block: the weight's own, or one dividing its rows."""
    if scales.rank == 1:
        return next((block for block in (64, 32, 16) if codes.shape[1] % block == 0), None)
    block = codes.shape[1] // scales.shape[1]
    assert isinstance(block, int)
    return block


def rounded(b: Builder, x: Value, scale: float, codes: torch.dtype) -> Value:
    """Return `x` after a round trip through codes."""
    factor = b.tensor(scale, x.dtype)
    result: Value = b.dequantize(b.quantize(x, factor, codes=codes), factor, axis=0, bits=8)
    return result


def in_integers(
    b: Builder,
    x: Value,
    codes: Value,
    scales: Value,
    bias: Value | None,
    *,
    activations: str,
    input_scale: float,
    tied: bool,
) -> Value:
    """Build a `quantized_linear` whose activations are rounded too, as a product of integers."""
    dtype, weight = x.dtype, b.transpose(codes, (1, 0)) if tied else _turned(b, codes)
    x, scales, bias = b.cast(x, torch.float32), b.cast(scales, torch.float32), bias and b.cast(bias, torch.float32)
    if activations == "tensor":
        x_codes, scale, zero = b.quantize_by_range(x)
        # A NaN spoils the range, and so every row.
        scales = b.add(scales, b.reshape(b.nan_marks(x, axes=range(x.rank)), (1,)))
        return b.cast(b.integer_linear(x_codes, zero, weight, scale, scales, bias), dtype)
    zero, scale = b.tensor(UNSIGNED_ZERO, torch.uint8), b.tensor(input_scale, torch.float32)
    if activations == "static":
        x_codes = b.quantize(x, scale, codes=torch.uint8)
        return b.cast(b.integer_linear(x_codes, zero, weight, scale, scales, bias), dtype)
    peaks, scale = b.row_peaks(x), b.tensor(1 / LARGEST_CODE[torch.uint8], torch.float32)
    x_codes = b.quantize(b.div(x, peaks), scale, codes=torch.uint8)
    product = b.mul(b.integer_linear(x_codes, zero, weight, scale, scales), peaks)
    return b.cast(b.add(product, bias) if bias else product, dtype)


@define("row_peaks")
class RowPeaks:
    """The largest magnitude along the last axis, but never zero. It is not finite unless the whole row is."""

    LEAST = 1e-30

    @staticmethod
    def infer(x: TensorType) -> TensorType:
        return x.with_axis(x.rank - 1, 1)

    @staticmethod
    def evaluate(x: Tensor) -> Tensor:
        return x.abs().amax(-1, keepdim=True).clamp(min=RowPeaks.LEAST)


def _turned(b: Builder, matrix: Value) -> Value:
    if matrix.rank < 2:
        return matrix
    return b.constant(transposed(matrix.constant)) if matrix.constant else b.transpose(matrix, (1, 0))


def transposed(matrix: Constant) -> Constant:
    return Recipe(matrix.type.with_shape(matrix.type.shape[::-1]), "transposed", torch.t, (matrix,))
