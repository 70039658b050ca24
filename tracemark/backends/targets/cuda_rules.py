"""Rewrites ops into the forms that ONNX Runtime's CUDA provider has kernels for, and computes as eager does."""

import torch

from tracemark.backends.onnx.emitters.quantization import has_blockwise_kernel
from tracemark.backends.targets.attention_rules import unless_empty
from tracemark.backends.targets.onnx_rules import expand_weight_once
from tracemark.ir import Builder, Module, Op, Rewriter, Rules, Value, dims
from tracemark.ir.integer_bounds import integer_bounds
from tracemark.ir.matching import producer, uniform_number
from tracemark.ir.ops.attention import causal_mask, join_heads
from tracemark.ir.ops.attention_kernels import split_heads_and_mask_rows
from tracemark.ir.ops.indexing import require_indices
from tracemark.ir.ops.quantization import UNSIGNED_ZERO, in_integers, scaled_codes
from tracemark.ir.types import is_integer, with_axis_replaced
from tracemark.passes.fusion.attention import bias_and_row_factor, fits_kernels, head_count, recomputed_on_nan
from tracemark.passes.fusion.biases import with_moderate_bias

REWRITES = Rules()
SUBSTITUTES = Rules()

MOST_HEAD_FEATURES = 1024
_FEATURE_MULTIPLE = 8
"""The fused attention kernels read a head's features this many at a time."""
_KERNEL_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@REWRITES.on("attention")
def use_attention_kernel(b: Builder, op: Op) -> Value | None:
    """Replace `attention` with `flash_attention`, which takes a bias here, but no grouped heads."""
    q, k, v = op.operands[:3]
    if not fits_kernels(op, _KERNEL_FLOATS) or not _has_fused_heads(q, v):
        return None
    # A cache lies head by head, and is read in place by products that stack the queries which share a key head.
    if producer(v, "concat") or not (producer(v, "transpose") or v.shape[1] == 1 or v.shape[2] == 1):
        return None
    # The kernel's causal form lines up the last query with the last key, and eager's the first with the first.
    if op["causal"] and q.shape[2] != k.shape[2]:
        shown = causal_mask(b, q.shape[2], k.shape[2])
        return b.build("attention", q, k, v, shown, scale=op["scale"], causal=False, zero_blind_rows=True).result
    heads, (bias, factor) = head_count(q), bias_and_row_factor(b, op)
    if bias:
        q, bias = with_moderate_bias(b, op, bias)
    joined = [join_heads(b, _with_heads(b, one, heads)) for one in (q, k, v)]
    form = {"heads": heads, "scale": op["scale"], "causal": op["causal"]}
    mixed = unless_empty(b, op, lambda inner: inner.build("flash_attention", *joined, bias, **form).result)
    return recomputed_on_nan(b, op, split_heads_and_mask_rows(b, mixed, heads, factor))


def _has_fused_heads(q: Value, v: Value) -> bool:
    features = q.shape[3]
    fits = isinstance(features, int) and features <= MOST_HEAD_FEATURES and not features % _FEATURE_MULTIPLE
    return fits and features == v.shape[3]


def _with_heads(b: Builder, x: Value, heads: int) -> Value:
    """Repeat each head of keys or values for the query heads that share it."""
    batch, own, length, features = x.shape
    if own == heads:
        return x
    by_token = b.unsqueeze(b.swap_axes(x, 1, 2), 3)
    repeated = b.expand(by_token, (batch, length, own, heads // own, features))
    return b.swap_axes(b.reshape(repeated, (batch, length, heads, features)), 1, 2)


@REWRITES.on("check_indices")
def check_both_ends(b: Builder, op: Op) -> Value:
    """Replace `check_indices` with a `require` on both ends of the range, since the gathers take any index."""
    (indices,), size = op.operands, op["size"]
    require_indices(b, indices, -size if op["from_end"] else 0, size)
    return indices


def check_divisors(module: Module, rewriter: Rewriter) -> None:
    """Have a run fail on an integer division by zero, as it does on a CPU. The kernels give a number.

    This is a pass and not a rule, since a rule would match the checked op again.
    """
    for op in [op for op in module.walk() if op.kind in ("div", "remainder", "fmod") and is_integer(op.result.dtype)]:
        low, high = integer_bounds(op.operands[1])
        if not (dims.at_most(1, low) or dims.at_most(high, -1)):
            rewriter.rewrite(op, _after_checking_divisor)


def _after_checking_divisor(b: Builder, op: Op) -> Value:
    zeros = b.flatten(b.cast(b.equal(op.operands[1], 0), torch.float32))
    b.require(b.equal(b.reshape(b.reduce_sum(zeros, axes=(0,)), ()), 0.0), message="an integer was divided by zero")
    return b.build(op.kind, *op.operands).result


@REWRITES.on("quantized_linear")
def rewrite_quantized_layer(b: Builder, op: Op) -> Value | None:
    """Take the bias out of a blockwise `quantized_linear`, whose kernel has none. Multiply static int8 as integers."""
    x, codes, scales, *bias = op.operands
    if bias and has_blockwise_kernel(op):
        return b.build("add", b.quantized_linear(x, codes, scales, **op.attributes), *bias).result
    if op["activations"] != "static" or codes.dtype != torch.int8:
        return None
    form = {name: value for name, value in op.attributes.items() if name != "bits"}
    return in_integers(b, x, codes, scales, bias[0] if bias else None, **form)


@REWRITES.on("nibble_linear")
def add_bias_afterwards(b: Builder, op: Op) -> Value | None:
    """`nibble_linear(x, ..., bias) -> nibble_linear(x, ...) + bias`, since the kernel takes no bias."""
    layer, bias = op.operands[:4], op.operands[4:]
    return b.build("add", b.nibble_linear(*layer), *bias).result if bias else None


@REWRITES.on("quantize_by_range")
def spell_out_range(b: Builder, op: Op) -> list[Value]:
    """Replace `quantize_by_range`, which has no kernel, with its formula."""
    (x,) = op.operands
    with_zero = b.concat([b.flatten(x), b.full((1,), 0.0, x.dtype)], 0)
    low, high = (b.reshape(b.build(kind, with_zero, axes=(0,)).result, ()) for kind in ("reduce_min", "reduce_max"))
    scale = b.where(b.less(low, high), b.div(b.sub(high, low), 255.0), 1.0)
    zero = b.round(b.div(b.neg(low), scale))
    codes = b.clip(b.add(b.round(b.div(x, scale)), zero), lower=0.0, upper=255.0)
    return [b.cast(codes, torch.uint8), scale, b.cast(zero, torch.uint8)]


@REWRITES.on("integer_matmul")
def multiply_signed(b: Builder, op: Op) -> Value | None:
    """Shift the activations of `integer_matmul`, and their zero, from uint8 to int8, which is all that cuBLAS takes."""
    codes, zero, weight = op.operands
    if codes.dtype == torch.int8:
        return None
    if (quantizer := producer(codes, "quantize")) and uniform_number(zero) == UNSIGNED_ZERO:
        signed = b.quantize(*quantizer.operands, codes=torch.int8), b.tensor(0, torch.int8)
    else:
        signed = _signed(b, codes), _signed(b, zero)
    return b.build("integer_matmul", *signed, weight).result


def _signed(b: Builder, codes: Value) -> Value:
    return b.cast(b.sub(b.cast(codes, torch.int32), UNSIGNED_ZERO), torch.int8)


@REWRITES.on("dequantize")
def scale_activations_plainly(b: Builder, op: Op) -> Value | None:
    """Replace `dequantize` of an activation with `cast` and `mul`.

    The provider fuses no Q/DQ pair. ONNX Runtime would still round the bias of a layer between two of them to int32,
    which only the CPU can scale back.
    """
    codes, scale, *zero = op.operands
    if codes.constant or scale.rank or (codes.dtype == torch.uint8 and not zero):
        return None
    return scaled_codes(b, codes, scale, zero[0] if zero else None)


REWRITES.on("dequantize")(expand_weight_once)


@SUBSTITUTES.on("avg_pool")
def pad_before_pooling(b: Builder, op: Op) -> Value | None:
    """Move uneven padding out of an `avg_pool`. cuDNN pads both ends as it is told to pad the start."""
    (x,), before, after = op.operands, op["before"], op["after"]
    if before == after:
        return None

    def pooled(values: Value) -> Value:
        padded = b.pad(values, b.tensor(0.0, x.dtype), before=(0, 0, *before), after=(0, 0, *after))
        none = (0,) * len(before)
        return b.build("avg_pool", padded, **{**op.attributes, "before": none, "after": none}).result

    if op["count_padding"]:
        return pooled(x)
    return b.build("div", pooled(x), pooled(b.full((1, 1, *x.shape[2:]), 1.0, x.dtype))).result


@SUBSTITUTES.on("argmax", "argmin")
def select_integers_by_top_k(b: Builder, op: Op) -> Value | None:
    """Replace `argmax` or `argmin` of integers, which have no kernel, with a `top_k` of one."""
    (x,) = op.operands
    if x.dtype.is_floating_point:
        return None
    wide = x if x.dtype == torch.int64 else b.cast(x, torch.int32)
    return b.build("top_k", wide, axis=op["axis"], k=1, largest=op.kind == "argmax").results[1]


@SUBSTITUTES.on("pad")
def pad_integers_by_joining(b: Builder, op: Op) -> Value | None:
    """Replace `pad` of integers, which has no kernel, with a `concat` on each padded axis."""
    x, fill = op.operands
    if not is_integer(x.dtype) or not all(dims.at_most(0, one) for one in (*op["before"], *op["after"])):
        return None
    for axis, widths in enumerate(zip(op["before"], op["after"], strict=True)):
        start, end = ([b.full(with_axis_replaced(x.shape, axis, one), fill, x.dtype)] * (one != 0) for one in widths)
        x = b.concat([*start, x, *end], axis)
    return x


@SUBSTITUTES.on("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
def compute_by_formula(b: Builder, op: Op) -> Value | None:
    """Widen a function that has no kernel at all to float64, in which every target builds it from other ops."""
    (x,) = op.operands
    return None if x.dtype == torch.float64 else b.cast(b.build(op.kind, b.cast(x, torch.float64)).result, x.dtype)
