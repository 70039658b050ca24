"""Recognises attention written by hand, and takes needless copies out of any attention's operands.

The functions after the rules give attention kernels what they need in order to agree with eager PyTorch.
"""

import math
from collections.abc import Callable, Collection

import torch

from tracemark.ir import Builder, Op, Rules, Value
from tracemark.ir.matching import either_order, producer, single_use_producer, split_number, uniform_number
from tracemark.ir.ops.attention import Attention, additive_mask, replaces_scores
from tracemark.ir.ops.control_flow import choose
from tracemark.ir.types import is_half, with_axis_replaced

RULES = Rules()

_FLOAT32 = torch.finfo(torch.float32)
_ONE_STEP_TOWARDS_ZERO = 1 - 2.0**-24


@RULES.on("matmul")
def recognize_attention(b: Builder, op: Op) -> Value | None:
    """Replace `softmax(q @ k.T * scale + mask) @ v` with one op. The scale and the mask are optional.

    Before:
        turned = transpose(k, perm=[0, 1, 3, 2])
        scores = matmul(q, turned)
        scaled = mul(scores, 0.5)
        masked = add(scaled, mask)
        weights = softmax(masked, axis=3)
        y = matmul(weights, v)
    After:
        y = attention(q, k, v, mask, scale=0.5, causal=False, zero_blind_rows=False)
    """
    weights, v = op.operands
    scores = _softmax_input(weights) if weights.rank <= 4 else None
    for raw, mask in _readings(b, scores) if scores else ():
        if not (found := _scaled_product(raw)) or found[0].result.shape != weights.shape:
            continue
        (q, turned_k), scale = found[0].operands, found[1]
        if q.shape[:-2] == turned_k.shape[:-2] == v.shape[:-2]:
            operands = [b.with_rank(one, 4) for one in (q, b.swap_axes(turned_k, -1, -2), v, mask) if one]
            fused = b.attention(*operands, scale=scale, causal=False, zero_blind_rows=False)
            return b.reshape(fused, op.result.shape)
    return None


def _softmax_input(weights: Value) -> Value | None:
    """Return the scores under a softmax, looking through a 16-bit model's casts to float32, which the op makes too."""
    narrowing = single_use_producer(weights, "cast") if is_half(weights.dtype) else None
    softmax = single_use_producer(narrowing.operands[0] if narrowing else weights, "softmax")
    if not softmax or softmax["axis"] != weights.rank - 1:
        return None
    widening = single_use_producer(softmax.operands[0], "cast") if narrowing else None
    scores = widening.operands[0] if widening else softmax.operands[0]
    return scores if scores.dtype == weights.dtype else None


def _readings(b: Builder, scores: Value) -> list[tuple[Value, Value | None]]:
    """List the ways to see `scores` as raw scores and a mask."""
    if added := single_use_producer(scores, "add"):
        return list(either_order(added))
    if choice := single_use_producer(scores, "where"):
        condition, kept, otherwise = choice.operands
        if uniform_number(otherwise) == -math.inf:
            return [(kept, condition)]
        if uniform_number(kept) == -math.inf:
            return [(otherwise, b.logical_not(condition))]
    return [(scores, None)]


def _scaled_product(scores: Value) -> tuple[Op, float] | None:
    scale = 1.0
    if scaled := split_number(single_use_producer(scores, "mul")):
        scores, scale = scaled
    elif (quotient := single_use_producer(scores, "div")) and isinstance(
        divisor := uniform_number(quotient.operands[1]), float
    ):
        scores, scale = quotient.operands[0], 1 / divisor if divisor else math.inf
    product = single_use_producer(scores, "matmul")
    return (product, scale) if product and 0 < scale < math.inf else None


@RULES.on("attention")
def shrink_mask(b: Builder, op: Op) -> Value | None:
    """Drop a mask that hides nothing, and pass a broadcast mask as it was before the broadcast."""
    q, k, v, *masks = op.operands
    for mask in masks:
        if uniform_number(mask) == (True if mask.dtype == torch.bool else 0):
            return b.build("attention", q, k, v, **op.attributes).result
        if expanded := producer(mask, "expand"):
            return b.build("attention", q, k, v, b.with_rank(expanded.operands[0], 4), **op.attributes).result
    return None


@RULES.on("attention")
def share_key_heads(b: Builder, op: Op) -> Value | None:
    """Pass keys and values as they were before their heads were repeated, since `attention` shares heads itself."""
    q, *repeated = op.operands[:3]
    k, v = (_before_repeating_heads(b, one) for one in repeated)
    if not k or not v or k.shape[1] != v.shape[1]:
        return None
    return b.build("attention", q, k, v, *op.operands[3:], **op.attributes).result


def _before_repeating_heads(b: Builder, heads: Value) -> Value | None:
    """Return `x` if `heads` is `x[:, :, None].expand(...).flatten(1, 2)`."""
    merge = producer(heads, "reshape")
    repeat = merge and producer(merge.operands[0], "expand")
    if not repeat or repeat.result.rank != 5:
        return None
    single, (batch, groups, copies, *rest) = repeat.operands[0], repeat.result.shape
    if single.shape != with_axis_replaced(repeat.result.shape, 2, 1) or heads.shape != (batch, groups * copies, *rest):
        return None
    return b.reshape(single, with_axis_replaced(single.shape, 2))


def is_kernel_scale(scale: float) -> bool:
    """Return whether the kernels can take this scale. They hold it as a float32, and refuse 0 or use a default."""
    return _FLOAT32.tiny <= scale <= _FLOAT32.max


def fits_kernels(attention: Op, dtypes: Collection[torch.dtype] = (torch.float32,)) -> bool:
    """Return whether the op is in one of the dtypes, with fixed heads and features, and no always empty operand."""
    q, k, v = attention.operands[:3]
    are_fixed = all(isinstance(size, int) for size in (q.shape[1], k.shape[1], q.shape[3], v.shape[3]))
    is_empty = any(0 in one.shape for one in (q, k, v))
    return q.dtype in dtypes and is_kernel_scale(attention["scale"]) and are_fixed and not is_empty


def head_count(x: Value) -> int:
    assert isinstance(x.shape[1], int)
    return x.shape[1]


def kernel_bias(b: Builder, attention: Op, bias: Value) -> Value:
    """Return the bias as a kernel takes it. This depends on the mask alone, so layers that share one share the work."""
    q, k, _, mask = attention.operands
    if mask.dtype != torch.bool:
        # ONNX Runtime takes the least float for -inf, where eager attends to all such keys alike.
        bias = b.mul(bias, _ONE_STEP_TOWARDS_ZERO)
    return b.expand(bias, (*bias.shape[:2], q.shape[2], k.shape[2]))


def bias_and_row_factor(b: Builder, attention: Op) -> tuple[Value | None, Value | None]:
    """Return a bias and a factor for the result, for a kernel that cannot be trusted with a row that sees no key.

    The factor makes such a row zeros or NaN. Both are None if there is no mask.
    """
    if len(attention.operands) < 4:
        return None, None
    bias, sighted = additive_mask(b, attention.operands[3], torch.float32, zero_blind_rows=True)
    factor = sighted if attention["zero_blind_rows"] else b.where(b.equal(sighted, 1.0), sighted, math.nan)
    return kernel_bias(b, attention, bias), factor


def recomputed_on_nan(
    b: Builder, attention: Op, result: Value, keys_and_values: Callable[[Builder], list[Value]] | None = None
) -> Value:
    """Make a kernel's result exact for a mask that replaces scores.

    The kernel adds the mask, so a hidden score of NaN or infinity turns its row into NaN. That is the only way in which
    the two differ, so the formula is run only when the result holds a NaN.
    """
    q, k, v, *masks = attention.operands
    if not masks or not replaces_scores(masks[0], attention["zero_blind_rows"]):
        return result

    def by_formula(inner: Builder) -> Value:
        operands = keys_and_values(inner) if keys_and_values else [k, v]
        return Attention.decompose(inner, q, *operands, *masks, **attention.attributes)

    has_nan = b.is_nan(b.reshape(b.nan_marks(result, axes=range(result.rank)), ()))
    return choose(b, has_nan, by_formula, lambda _: result)
