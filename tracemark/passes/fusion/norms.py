"""Recognises RMS norm, joins it with a residual sum, and folds batch norm into the layer before it."""

from functools import partial

import torch

from tracemark.ir import Builder, Module, Op, Rewriter, Rules, Value
from tracemark.ir.matching import either_order, producer, single_use_producer, split_number, uniform_number
from tracemark.ir.ops.normalization import BatchNorm
from tracemark.ir.types import is_half
from tracemark.passes.fusion.caches import has_cache

RMS_NORM_RULES = Rules()
BATCH_NORM_RULES = Rules()


@RMS_NORM_RULES.on("mul", "div")
def recognize_normalization(b: Builder, op: Op) -> Value | None:
    """Replace `x / sqrt(mean(x * x) + epsilon)` with an `rms_norm` whose weight is all ones.

    Before:
        squares = pow(x, 2.0)
        mean = reduce_mean(squares, axes=[1])
        shifted = add(mean, 1e-06)
        root = sqrt(shifted)
        normal = div(x, root)
        y = mul(w, normal)
    After this rule and `absorb_weight`:
        y = rms_norm(x, w, epsilon=1e-06)  # epsilon as float32 rounds it
    """
    if op.kind == "div":
        candidates = [(op.operands[0], _under_root(op.operands[1]))]
    else:
        candidates = [(x, _under_inverse_root(factor)) for x, factor in either_order(op)]
    for x, radicand in candidates:
        # In 16 bits the author's version can overflow where the fused one does not, so the two differ.
        if not radicand or is_half(x.dtype) or not (shifted := split_number(single_use_producer(radicand, "add"))):
            continue
        mean = single_use_producer(shifted[0], "reduce_mean")
        if mean and _is_square_of(mean.operands[0], x):
            first = x.rank - len(mean["axes"])
            if sorted(mean["axes"]) == list(range(first, x.rank)) and x.type == op.result.type:
                return b.build("rms_norm", x, b.full(x.shape[first:], 1.0, x.dtype), epsilon=shifted[1]).result
    return None


@RMS_NORM_RULES.on("cast")
def absorb_casts(b: Builder, op: Op) -> Value | None:
    """`rms_norm(x.float(), ones).to(x.dtype) -> rms_norm(x, ones)` for a 16-bit `x`, which the op widens itself."""
    norm = _unweighted_norm(op.operands[0])
    widening = norm and norm.result.dtype == torch.float32 and producer(norm.operands[0], "cast")
    if not norm or not widening or not is_half(op["dtype"]) or widening.operands[0].dtype != op["dtype"]:
        return None
    ones = b.full(norm.operands[1].shape, 1.0, op["dtype"])
    return b.build("rms_norm", widening.operands[0], ones, **norm.attributes).result


@RMS_NORM_RULES.on("mul")
def absorb_weight(b: Builder, op: Op) -> Value | None:
    """`rms_norm(x, ones) * weight -> rms_norm(x, weight)`."""
    for normal, weight in either_order(op):
        if (norm := _unweighted_norm(normal)) and weight.shape == norm.operands[1].shape:
            return b.build("rms_norm", norm.operands[0], weight, **norm.attributes).result
    return None


def _unweighted_norm(value: Value) -> Op | None:
    norm = single_use_producer(value, "rms_norm")
    return norm if norm and uniform_number(norm.operands[1]) == 1 else None


def _power(value: Value, exponent: float) -> Value | None:
    power = single_use_producer(value, "pow")
    return power.operands[0] if power and uniform_number(power.operands[1]) == exponent else None


def _under_root(value: Value) -> Value | None:
    root = single_use_producer(value, "sqrt")
    return root.operands[0] if root else _power(value, 0.5)


def _under_inverse_root(value: Value) -> Value | None:
    inverse = single_use_producer(value, "reciprocal")
    return _under_root(inverse.operands[0]) if inverse else _power(value, -0.5)


def _is_square_of(value: Value, x: Value) -> bool:
    product = single_use_producer(value, "mul")
    return product.operands == (x, x) if product else _power(value, 2) is x


def fuse_skip_norms(module: Module, rewriter: Rewriter) -> None:
    """Join a residual sum with the RMS norm after it, in models that decode a token at a time.

    That saves the fixed cost of a kernel, which shows only on a few rows.

    Before:
        total = add(x, skip)
        normal = rms_norm(total, w, epsilon=1e-06)
    After:
        total, normal = skip_rms_norm(x, skip, w, epsilon=1e-06)
    """
    for graph in module.graphs() if has_cache(module) else ():
        for norm in (op for op in graph if op.kind == "rms_norm"):
            total, weight = norm.operands
            addition = producer(total, "add")
            fits = total.dtype == torch.float32 and total.rank == 3 and weight.rank == 1 and weight.type.numel != 0
            if fits and weight.constant and addition and all(one.type == total.type for one in addition.operands):
                rewriter.fuse([addition, norm], addition, partial(_skip_norm, addition, norm))


def _skip_norm(addition: Op, norm: Op, b: Builder) -> tuple[Value, ...]:
    assert norm.operands[1].constant is not None
    # The weight's own op may come after the sum.
    weight = b.constant(norm.operands[1].constant)
    return b.build("skip_rms_norm", *addition.operands, weight, **norm.attributes).results


@BATCH_NORM_RULES.on("batch_norm")
def fold_into_weights(b: Builder, op: Op) -> Value | None:
    """Fold a batch norm into the weights of the convolution or linear layer before it.

    Before:
        hidden = linear(x, w)
        y = batch_norm(hidden, gain, bias, mean, variance, epsilon=1e-05)
    After, once `fold_weights` has made constants of the scaled weight and the shift:
        y = linear(x, scaled, shift)
    """
    x, *parameters = op.operands
    layer = single_use_producer(x, "conv", *(["linear"] if x.rank == 2 else []))
    if not layer or not all(operand.constant for operand in (*parameters, *layer.operands[1:])):
        return None
    given, weight, *bias = layer.operands
    scale, shift = BatchNorm.scale_and_shift(b, *parameters, epsilon=op["epsilon"])
    scaled = b.mul(b.cast(weight, scale.dtype), b.reshape(scale, scale.shape + (1,) * (weight.rank - 1)))
    if bias:
        shift = b.add(b.mul(b.cast(bias[0], scale.dtype), scale), shift)
    return b.build(layer.kind, given, b.cast(scaled, x.dtype), b.cast(shift, x.dtype), **layer.attributes).result
