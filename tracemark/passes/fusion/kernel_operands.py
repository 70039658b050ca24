"""What the attention kernels need of their operands in order to agree with eager."""

import math
from collections.abc import Callable

import torch

from tracemark.ir import Builder, Op, Value
from tracemark.ir.ops.attention import Attention, additive_mask, replaces_scores
from tracemark.ir.ops.control_flow import choose

_FLOAT32 = torch.finfo(torch.float32)
_ONE_STEP_TOWARDS_ZERO = 1 - 2.0**-24


def is_kernel_scale(scale: float) -> bool:
    """The kernels hold it as a float32, and take 0 to mean the default or refuse it."""
    return _FLOAT32.tiny <= scale <= _FLOAT32.max


def fits_kernels(attention: Op) -> bool:
    """Whether it is in float32, with fixed numbers of heads and features, and with no operand that is always empty."""
    q, k, v = attention.operands[:3]
    are_fixed = all(isinstance(size, int) for size in (q.shape[1], k.shape[1], q.shape[3], v.shape[3]))
    is_empty = any(0 in one.shape for one in (q, k, v))
    return q.dtype == torch.float32 and is_kernel_scale(attention["scale"]) and are_fixed and not is_empty


def head_count(x: Value) -> int:
    assert isinstance(x.shape[1], int)
    return x.shape[1]


def kernel_bias(b: Builder, attention: Op, bias: Value) -> Value:
    """All that is done to a mask depends on it alone, and so is computed once for the layers that share it."""
    q, k, _, mask = attention.operands
    if mask.dtype != torch.bool:
        # ONNX Runtime takes the least float for -inf, where eager attends to all such keys alike.
        bias = b.mul(bias, _ONE_STEP_TOWARDS_ZERO)
    return b.expand(bias, (*bias.shape[:2], q.shape[2], k.shape[2]))


def bias_and_row_factor(b: Builder, attention: Op) -> tuple[Value | None, Value | None]:
    """For a kernel that cannot be trusted with a row that sees no key. The factor makes such a row zeros or NaN."""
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
