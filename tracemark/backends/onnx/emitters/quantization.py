"""Quantised ops: ONNX's own, and the fused kernels of ONNX Runtime."""

from collections.abc import Sequence
from functools import partial
from operator import methodcaller
from typing import Any

import torch

from tracemark.backends.onnx.emitters.kernels import ONNXRUNTIME_DOMAIN
from tracemark.backends.onnx.emitters.reductions import nan_marks
from tracemark.backends.onnx.nodes import INT4, NodeWriter, emits, onnx_dtype
from tracemark.ir import Op, TensorType, Value
from tracemark.ir.constants import Constant, Recipe
from tracemark.ir.ops.quantization import FP8, UNSIGNED_ZERO, RowPeaks, kernel_block
from tracemark.ir.refusals import Unsupported
from tracemark.passes.target import Quirk

QUANTIZATION_OPSET = 21
"""The first opset with int4 and with scales by block."""

_KEEP_ACTIVATIONS, _ROUND_ACTIVATIONS_BY_BLOCK = 1, 4
"""MatMulNBits' accuracy levels. At the first, it expands a whole 8-bit weight on every call."""


def _check_opset(w: NodeWriter, op: Op) -> None:
    if w.opset < QUANTIZATION_OPSET:
        name = dict(op.notes).get("precision", "quantisation")
        raise Unsupported(f"{name} cannot be honoured at opset {w.opset}; it needs {QUANTIZATION_OPSET} or later")


def _zero(w: NodeWriter, codes: torch.dtype) -> str:
    return w.scalar(UNSIGNED_ZERO if codes == torch.uint8 else 0, codes)


@emits("quantize")
def quantize(w: NodeWriter, op: Op, x: str, scale: str, *zero: str, codes: torch.dtype) -> str:
    if zero:
        return w.node("QuantizeLinear", x, scale, *zero)
    if codes == FP8:  # given a zero point, ONNX Runtime takes it for the least code and drops a ReLU before it
        _check_opset(w, op)
        return w.node("QuantizeLinear", x, scale, output_dtype=onnx_dtype(FP8))
    return w.node("QuantizeLinear", x, scale, _zero(w, codes))


@emits("dequantize")
def dequantize(w: NodeWriter, op: Op, codes: str, scales: str, *zeros: str, axis: int, bits: int) -> str:
    stored, factors, *shifts = op.operands
    if zeros:  # a model's own codes have been put in a form that the opset has
        zeros = () if stored.dtype == FP8 or (bits == 4 and _is_zero(shifts[0])) else zeros
    elif stored.dtype == FP8 or bits == 4:
        _check_opset(w, op)
    elif w.opset < QUANTIZATION_OPSET and not _fits_oldest_form(factors):
        return _spelled_out(w, op, codes, scales, axis)
    if bits == 4:
        codes = w.namespace.initializer(_Nibbles(_constant(stored)))
        zeros = zeros and (w.namespace.initializer(_Nibbles(_constant(shifts[0]))),)
    if not factors.rank and stored.dtype != FP8 and bits == 8:
        return w.node("DequantizeLinear", codes, scales, *zeros or [_zero(w, stored.dtype)])
    block = stored.shape[axis] // factors.shape[axis] if factors.rank > 1 else None
    values = w.node("DequantizeLinear", codes, scales, *zeros, axis=axis, block_size=block)
    # Inside a branch or a loop, ONNX Runtime would fuse this into a product and then miss the weight, which is outside.
    return w.node("Reshape", values, w.ints(op.result.shape)) if w.is_nested else values


def _fits_oldest_form(scales: Value) -> bool:
    """Return whether DequantizeLinear takes these scales for 8-bit integers in every opset."""
    return scales.rank <= 1 and scales.dtype == torch.float32


def _spelled_out(w: NodeWriter, op: Op, codes: str, scales: str, axis: int) -> str:
    """Scale a weight's signed codes with ordinary nodes, which a runtime computes once, as it loads the model."""
    shape, factors = op.result.shape, op.operands[1].shape
    if len(factors) <= 1:
        factors = (*(1,) * axis, op.operands[1].type.numel, *(1,) * (len(shape) - axis - 1))
    in_blocks = w.ints((*shape[:axis], factors[axis], -1, *shape[axis + 1 :]))
    blocks = w.node("Reshape", w.cast(codes, op.result.dtype), in_blocks)
    aligned = w.node("Reshape", scales, w.ints((*factors[: axis + 1], 1, *factors[axis + 1 :])))
    return w.node("Reshape", w.node("Mul", blocks, aligned), w.ints(shape))


@emits("quantize_by_range")
def quantize_by_range(w: NodeWriter, op: Op, x: str) -> list[str]:
    return w.nodes("DynamicQuantizeLinear", x, outputs=3)


@emits("row_peaks")
def row_peaks(w: NodeWriter, op: Op, x: str) -> str:
    axes = (op.result.rank - 1,)
    # Reading the rows twice is quicker than storing their magnitudes.
    high, low = (w.node(op_type, x, w.ints(axes)) for op_type in ("ReduceMax", "ReduceMin"))
    least = w.scalar(RowPeaks.LEAST, op.result.dtype)
    return w.node("Max", high, w.node("Neg", low), least, nan_marks(w, op, x, axes=axes))


@emits("integer_matmul")
def integer_matmul(w: NodeWriter, op: Op, a: str, zero: str, b: str) -> str:
    return w.node("MatMulInteger", a, b, zero)


@emits("integer_linear")
def integer_linear(w: NodeWriter, op: Op, a: str, zero: str, b: str, a_scale: str, scales: str, *bias: str) -> str:
    return w.node("MatMulIntegerToFloat", a, b, a_scale, scales, zero, "", *bias, domain=ONNXRUNTIME_DOMAIN)


def has_blockwise_kernel(op: Op) -> bool:
    """Return whether a `quantized_linear` or `quantized_gather` has its codes as ONNX Runtime's kernels read them."""
    _, codes, scales, *_ = op.operands
    return codes.dtype != FP8 and op["activations"] == "float" and kernel_block(codes.type, scales.type) is not None


@emits("quantized_linear")
def quantized_linear(w: NodeWriter, op: Op, x: str, _: str, __: str, *bias: str, bits: int, **form: object) -> str:
    if Quirk.ROUNDED_ACTIVATIONS not in w.quirks:
        return _matmul_n_bits(w, op, x, "", bias, bits, _KEEP_ACTIVATIONS, is_tied=bool(form["tied"]))
    product = _matmul_n_bits(w, op, x, "", bias, bits, _ROUND_ACTIVATIONS_BY_BLOCK, is_tied=bool(form["tied"]))
    if form.get("is_finite"):
        return product
    # Rounding the activations turns NaN into a number.
    return w.node("Add", product, nan_marks(w, op, x, axes=(op.result.rank - 1,)))


@emits("nibble_linear")
def nibble_linear(w: NodeWriter, op: Op, x: str, *operands: str) -> str:
    codes, scales, zeros = op.operands[1:4]
    packed = ""
    if not _is_zero(zeros):
        rows, blocks = codes.shape[0], codes.shape[1] // (kernel_block(codes.type, scales.type) or 1)
        type = TensorType(torch.uint8, (rows, (blocks + 1) // 2))
        packed = w.namespace.initializer(Recipe(type, "zeros", partial(_zeros_by_block, blocks), (_constant(zeros),)))
    return _matmul_n_bits(w, op, x, packed, operands[3:], 4, _KEEP_ACTIVATIONS, is_tied=False)


def _matmul_n_bits(
    w: NodeWriter, op: Op, x: str, zeros: str, bias: Sequence[str], bits: int, accuracy: int, is_tied: bool
) -> str:
    block, codes, scales = _blockwise(op, bits)
    (outputs, inputs), blob = op.operands[1].shape, block * bits // 8
    shape = outputs, inputs // block, blob
    if is_tied:
        packed = w.node("Reshape", w.namespace.initializer(codes), w.ints(shape))
    else:
        view = methodcaller("reshape", shape)
        packed = w.namespace.initializer(Recipe(codes.type.with_shape(shape), "in blocks", view, (codes,)))
    optional = (zeros, "", *bias) if bias else (zeros,) * bool(zeros)
    return w.node(
        "MatMulNBits",
        *(x, packed, w.namespace.initializer(scales), *optional),
        domain=ONNXRUNTIME_DOMAIN,
        K=inputs,
        N=outputs,
        bits=bits,
        block_size=block,
        accuracy_level=accuracy,
    )


@emits("quantized_gather")
def quantized_gather(w: NodeWriter, op: Op, indices: str, *weight: str, bits: int, activations: str) -> str:
    block, *stored = _blockwise(op, bits)
    codes, scales = map(w.namespace.initializer, stored)
    if Quirk.MISREAD_TABLES in w.quirks:
        return _unpacked_rows(w, op, w.node("Gather", codes, indices), w.node("Gather", scales, indices), block)
    # The kernel gives zeros for a row beyond the table. Looking up the row's few scales fails, as a plain table does.
    w.node("Gather", scales, indices)
    return w.node(
        "GatherBlockQuantized", codes, indices, scales, domain=ONNXRUNTIME_DOMAIN, bits=bits, block_size=block
    )


def _unpacked_rows(w: NodeWriter, op: Op, packed: str, scales: str, block: int) -> str:
    """Emit the values of some rows of a table, given their bytes and scales as `_blockwise` stores them."""
    dtype, last, bits = op.result.dtype, w.ints([-1]), op["bits"]
    codes = w.cast(packed, torch.int32)
    if bits == 4:
        pairs, base = w.node("Unsqueeze", codes, last), w.scalar(2**bits, torch.int32)
        codes = w.node("Concat", w.node("Mod", pairs, base), w.node("Div", pairs, base), axis=-1)
    blocks = w.ints((*op.result.shape[:-1], op.result.shape[-1] // block, block))
    steps = w.node("Sub", w.node("Reshape", codes, blocks, allowzero=1), w.scalar(2 ** (bits - 1), torch.int32))
    values = w.node("Mul", w.cast(steps, dtype), w.node("Unsqueeze", scales, last))
    return w.node("Reshape", values, w.ints(op.result.shape), allowzero=1)


def _blockwise(op: Op, bits: int) -> tuple[int, Constant, Constant]:
    """Return the block size, the codes as unsigned packed bytes, and a scale for each block."""
    codes, scales = map(_constant, op.operands[1:3])
    block = kernel_block(codes.type, scales.type)
    assert block is not None
    rows, columns = codes.type.shape
    if scales.type.rank == 1:
        shape = rows, columns // block
        scales = Recipe(scales.type.with_shape(shape), "by block", partial(_repeated, shape), (scales,))
    packed = TensorType(torch.uint8, (rows, columns * bits // 8))
    return block, Recipe(packed, "unsigned", partial(_unsigned, bits), (codes,)), scales


def _repeated(shape: Any, scales: torch.Tensor) -> torch.Tensor:
    return scales[:, None].expand(shape)


def _unsigned(bits: int, codes: torch.Tensor) -> torch.Tensor:
    shifted = codes.view(torch.uint8) + 2 ** (bits - 1)
    return shifted if bits == 8 else _in_pairs(shifted).reshape(len(codes), -1)


def _zeros_by_block(blocks: Any, zeros: torch.Tensor) -> torch.Tensor:
    """Pack a zero for each block, with each row starting on a new byte."""
    return _unsigned(4, torch.nn.functional.pad(zeros.reshape(len(zeros), -1).expand(-1, blocks), (0, blocks % 2)))


def _is_zero(value: Value) -> bool:
    return not _constant(value).tensor().any()


def _in_pairs(nibbles: torch.Tensor) -> torch.Tensor:
    flat = nibbles.reshape(-1)
    if len(flat) % 2:
        flat = torch.nn.functional.pad(flat, (0, 1))
    return flat[0::2] & 0xF | flat[1::2] << 4


def _constant(value: Value) -> Constant:
    assert value.constant is not None
    return value.constant


class _Nibbles(Recipe):
    """Codes as ONNX's int4, two to a byte."""

    def __init__(self, codes: Constant) -> None:
        super().__init__(codes.type.with_dtype(INT4), "int4", lambda one: _in_pairs(one.view(torch.uint8)), (codes,))

    @property
    def nbytes(self) -> int:
        return (self.numel + 1) // 2
