"""Scaled dot-product attention and rotary position embedding.

Split heads are `[batch, heads, length, features]`. Projections give them joined: `[batch, length, heads * features]`.
"""

import math

import torch

from tracemark.ir import dims
from tracemark.ir.builder import Builder
from tracemark.ir.definition import define
from tracemark.ir.graph import Value
from tracemark.ir.ops.activations import widened
from tracemark.ir.types import TensorType, broadcast, check, common_dtype, is_half, shapes_differ


@define("attention")
class Attention:
    """`softmax(q @ k.T * scale + mask) @ v` over `[batch, heads, length, features]`.

    Neighbouring query heads share a key head when there are fewer of those. The mask is additive or bool (true lets a
    query see a key), has four axes, and broadcasts to the scores. With `causal`, query i sees keys 0 to i. A query
    that sees no key gives NaN, as the formula does, or with `zero_blind_rows` zeros, as torch's kernel does.
    That kernel adds -inf to the scores that a bool mask hides. The formula replaces them, and so hides a NaN too.
    Beside 16-bit operands the mask may be float32, whose range its fill can need.
    """

    @staticmethod
    def infer(
        q: TensorType,
        k: TensorType,
        v: TensorType,
        mask: TensorType | None = None,
        *,
        scale: float,
        causal: bool,
        zero_blind_rows: bool,
    ) -> TensorType:
        check(q.rank == k.rank == v.rank == 4, "the operands must have four axes")
        check(not shapes_differ(k.shape[:3], v.shape[:3]), "the keys and values do not pair up")
        check(not shapes_differ(q.shape[::3], k.shape[::3]), "the queries and keys differ in batch or features")
        check(dims.exact_quotient(q.shape[1], k.shape[1]) is not None, "the key heads do not divide the query heads")
        if mask:
            scores = (*q.shape[:3], k.shape[2])
            check(mask.rank == 4 and not shapes_differ(broadcast(scores, mask.shape), scores), "the mask does not fit")
            is_usable = mask.dtype in (q.dtype, torch.bool) or (is_half(q.dtype) and mask.dtype == torch.float32)
            check(is_usable and not causal, "a mask is bool or additive, and never causal")
        return TensorType(common_dtype(q, k, v), (*q.shape[:3], v.shape[3]))

    @staticmethod
    def decompose(
        b: Builder,
        q: Value,
        k: Value,
        v: Value,
        mask: Value | None = None,
        *,
        scale: float,
        causal: bool,
        zero_blind_rows: bool,
    ) -> Value:
        dtype = q.dtype
        q, k, v = widened(b, q), widened(b, k), widened(b, v)
        batch, heads, queries, _ = q.shape
        key_heads, keys = k.shape[1:3]
        replaces = replaces_scores(mask, zero_blind_rows)
        if causal:
            mask = causal_mask(b, queries, keys)
        sighted = None
        if mask and not replaces:
            mask, sighted = additive_mask(b, mask, q.dtype, zero_blind_rows and not causal)

        # Stacking the queries that share a key head saves copying the keys and values once per query head.
        stacked = (batch, key_heads, heads // key_heads * queries)
        scores = b.matmul(b.mul(b.reshape(q, (*stacked, q.shape[3])), scale), b.swap_axes(k, 2, 3))
        if mask and mask.shape[1] == 1:
            mask = _for_stacked_queries(b, mask, heads // key_heads, queries)
        elif mask:
            scores = b.reshape(scores, (batch, heads, queries, keys))
        if mask:
            scores = b.where(mask, scores, -math.inf) if replaces else b.add(scores, mask)
        weights = b.softmax(scores, axis=3)
        mixed = b.reshape(b.matmul(b.reshape(weights, (*stacked, keys)), v), (batch, heads, queries, v.shape[3]))
        return b.cast(b.mul(mixed, sighted) if sighted else mixed, dtype)


def replaces_scores(mask: Value | None, zero_blind_rows: bool) -> bool:
    """Return whether the mask replaces scores, as `masked_fill` does. Kernels can only add a bias."""
    return mask is not None and mask.dtype == torch.bool and not zero_blind_rows


def _for_stacked_queries(b: Builder, mask: Value, copies: dims.Dim, queries: dims.Dim) -> Value:
    batch, _, rows, keys = mask.shape
    if rows == 1:
        return mask
    return b.reshape(b.expand(mask, (batch, copies, queries, keys)), (batch, 1, copies * queries, keys))


def causal_mask(b: Builder, queries: dims.Dim, keys: dims.Dim, past: dims.Dim = 0) -> Value:
    """Return which keys each query sees, if `past` keys come before the first query's own."""
    rows = b.iota(queries, 2, 4)
    mask: Value = b.less_equal(b.iota(keys, 3, 4), rows if past == 0 else b.add(rows, b.tensor(past, torch.int64)))
    return mask


def additive_mask(b: Builder, mask: Value, dtype: torch.dtype, zero_blind_rows: bool) -> tuple[Value, Value | None]:
    """Return the mask as a bias, and if asked a factor that is 0 for the rows that see no key and 1 for the others.

    Those rows then get a bias of 0, so that no NaN arises. All of this depends on the mask alone, and is shared by the
    layers that share a mask.
    """
    zero = b.tensor(0.0, dtype)
    bias = b.where(mask, zero, -math.inf) if mask.dtype == torch.bool else b.cast(mask, dtype)
    if not zero_blind_rows:
        return bias, None
    blind = _all_negative(b, bias) if mask.dtype == torch.bool else blind_rows(b, bias)
    return b.where(blind, zero, bias), b.cast(b.logical_not(blind), dtype)


def blind_rows(b: Builder, scores: Value) -> Value:
    """Return which rows of scores, or of a bias, are all -inf. OpenVINO's maximum of such a row would be finite."""
    return _all_negative(b, b.where(b.equal(scores, -math.inf), b.tensor(-1.0, scores.dtype), 0.0))


def _all_negative(b: Builder, rows: Value) -> Value:
    answers: Value = b.less(b.reduce_max(rows, axes=(3,)), 0.0)
    return answers


def split_type(x: TensorType, heads: int) -> TensorType:
    check(x.rank == 3 and x.shape[2] % heads == 0, "an operand is not [batch, length, heads * features]")
    return x.with_shape((x.shape[0], heads, x.shape[1], x.shape[2] // heads))


def split_heads(b: Builder, x: Value, heads: int) -> Value:
    return b.swap_axes(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def join_heads(b: Builder, x: Value) -> Value:
    batch, heads, length, features = x.shape
    return b.reshape(b.swap_axes(x, 1, 2), (batch, length, heads * features))


@define("rotary_embedding")
class RotaryEmbedding:
    """Turns pairs of each head's features in `[batch, length, heads * features]`, by angles `[batch, length, pairs]`.

    A pair is two neighbours if `interleaved`, and else features i and i + pairs. Those beyond the pairs pass through.
    """

    @staticmethod
    def infer(x: TensorType, cos: TensorType, sin: TensorType, *, heads: int, interleaved: bool) -> TensorType:
        check(common_dtype(x, cos, sin).is_floating_point and cos.rank == 3, "it takes floats, and angles by position")
        check(not shapes_differ(cos.shape, sin.shape), "the cosines and sines differ in shape")
        check(not shapes_differ(cos.shape[:2], x.shape[:2]), "the angles do not fit the positions")
        check(dims.at_most(2 * cos.shape[2], split_type(x, heads).shape[3]), "there are more angles than pairs")
        return x

    @staticmethod
    def decompose(b: Builder, x: Value, cos: Value, sin: Value, *, heads: int, interleaved: bool) -> Value:
        (batch, length, pairs), features = cos.shape, x.shape[2] // heads
        whole = b.reshape(x, (batch, length, heads, features))
        # The members of a pair get an axis of their own, so that a table of one angle a pair broadcasts.
        axis, paired = (4, (pairs, 2)) if interleaved else (3, (2, pairs))
        part = b.reshape(b.slice(whole, 3, 0, 2 * pairs), (batch, length, heads, *paired))
        cos, sin = (b.unsqueeze(b.unsqueeze(table, 2), axis) for table in (cos, sin))
        turned = b.concat([b.neg(b.slice(part, axis, 1, 2)), b.slice(part, axis, 0, 1)], axis)
        rotated = b.reshape(b.add(b.mul(part, cos), b.mul(turned, sin)), (batch, length, heads, 2 * pairs))
        rest = [] if 2 * pairs == features else [b.slice(whole, 3, 2 * pairs, features)]
        return b.reshape(b.concat([rotated, *rest], 3), x.shape)
