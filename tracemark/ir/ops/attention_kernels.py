"""The forms of attention that runtimes have kernels for. All but caches and masks have their heads joined."""

import torch
from torch import Tensor

from tracemark.ir.builder import Builder
from tracemark.ir.definition import define
from tracemark.ir.graph import Value
from tracemark.ir.ops.attention import Attention, additive_mask, causal_mask, join_heads, split_heads, split_type
from tracemark.ir.ops.layout import Concat
from tracemark.ir.types import TensorType, check


@define("joined_attention")
class JoinedAttention:
    """`attention` that gives zeros for a query that sees no key. A mask spells out its last two axes."""

    @staticmethod
    def infer(
        q: TensorType,
        k: TensorType,
        v: TensorType,
        mask: TensorType | None = None,
        *,
        heads: int,
        key_heads: int,
        scale: float,
        causal: bool,
    ) -> TensorType:
        operands = split_type(q, heads), split_type(k, key_heads), split_type(v, key_heads), mask
        result = Attention.infer(*operands, scale=scale, causal=causal, zero_blind_rows=True)
        return q.with_axis(2, heads * result.shape[3])

    @staticmethod
    def decompose(
        b: Builder, q: Value, k: Value, v: Value, *mask: Value, heads: int, key_heads: int, scale: float, causal: bool
    ) -> Value:
        operands = split_heads(b, q, heads), split_heads(b, k, key_heads), split_heads(b, v, key_heads), *mask
        return join_heads(b, b.attention(*operands, scale=scale, causal=causal, zero_blind_rows=True))


@define("flash_attention")
class FlashAttention:
    """Attention with a key head for each query head, by a kernel that need not store the scores.

    A bias is finite, and spells out its last two axes. With `causal`, there are as many queries as keys.
    """

    @staticmethod
    def infer(*operands: TensorType, heads: int, scale: float, causal: bool = False) -> TensorType:
        return JoinedAttention.infer(*operands, heads=heads, key_heads=heads, scale=scale, causal=causal)

    @staticmethod
    def decompose(b: Builder, *operands: Value, heads: int, scale: float, causal: bool = False) -> Value:
        return b.build("joined_attention", *operands, heads=heads, key_heads=heads, scale=scale, causal=causal).result


@define("round_cache")
class RoundCache:
    """Rounds keys or values to what an int8 cache holds. `scales` has a step for each feature, head after head."""

    @staticmethod
    def infer(x: TensorType, *, scales: tuple[float, ...]) -> TensorType:
        check(x.rank == 4 and x.shape[1] * x.shape[3] == len(scales), "there is not a scale for each head's features")
        return x

    @staticmethod
    def evaluate(x: Tensor, *, scales: tuple[float, ...]) -> Tensor:
        steps = x.new_tensor(scales).reshape(x.shape[1], 1, -1)
        # The gradient passes straight through, for the search of a budget.
        return x + ((x / steps).round().clamp(-128, 127) * steps - x).detach()


@define("cached_attention")
class CachedAttention:
    """Appends the new keys and values to their caches, and attends to those. Gives the result and both caches.

    The bias spells out its last two axes. With `causal`, no query sees the keys that came after it, and a bias must
    hide those too. `is_finite` promises that the queries, keys and values hold no NaN and no infinity.
    A `window` promises that in no call does a query see a key before the so many that end with its own.
    With `scales`, as `round_cache` takes them for the keys and for the values, the caches are int8.
    """

    @staticmethod
    def infer(
        q: TensorType,
        k: TensorType,
        v: TensorType,
        past_keys: TensorType,
        past_values: TensorType,
        bias: TensorType | None = None,
        *,
        heads: int,
        key_heads: int,
        scale: float,
        causal: bool,
        window: int = 0,
        scales: tuple[tuple[float, ...], ...] = (),
        is_finite: bool = False,
    ) -> tuple[TensorType, ...]:
        check(k.shape[2] == v.shape[2], "the keys and values differ in features")
        stored = torch.int8 if scales else q.dtype
        keys = Concat.infer(past_keys, split_type(k, key_heads).with_dtype(stored), axis=2)
        values = Concat.infer(past_values, split_type(v, key_heads).with_dtype(stored), axis=2)
        read = keys.with_dtype(k.dtype), values.with_dtype(v.dtype)
        Attention.infer(split_type(q, heads), *read, bias, scale=scale, causal=False, zero_blind_rows=False)
        return q, keys, values

    @staticmethod
    def decompose(
        b: Builder,
        q: Value,
        k: Value,
        v: Value,
        past_keys: Value,
        past_values: Value,
        bias: Value | None = None,
        *,
        heads: int,
        key_heads: int,
        scale: float,
        causal: bool,
        window: int = 0,
        scales: tuple[tuple[float, ...], ...] = (),
        is_finite: bool = False,
    ) -> tuple[Value, ...]:
        parts = zip((past_keys, past_values), (k, v), scales or ((), ()), strict=True)
        stored, read = zip(
            *(_appended(b, past, split_heads(b, new, key_heads), one) for past, new, one in parts), strict=True
        )
        if causal and not bias and q.shape[1] != 1:
            seen = causal_mask(b, q.shape[1], read[0].shape[2], past_keys.shape[2])
            bias, _ = additive_mask(b, seen, q.dtype, zero_blind_rows=False)
        mixed = b.attention(split_heads(b, q, heads), *read, bias, scale=scale, causal=False, zero_blind_rows=False)
        return join_heads(b, mixed), *stored


def _appended(b: Builder, past: Value, new: Value, scales: tuple[float, ...]) -> tuple[Value, Value]:
    """Return the longer cache as it is stored, and as attention reads it."""
    if not scales:
        return (longer := b.concat([past, new], 2)), longer
    steps = b.constant(cache_scales(scales, past))
    codes = b.cast(b.clip(b.round(b.div(new, steps)), lower=-128.0, upper=127.0), torch.int8)
    return (longer := b.concat([past, codes], 2)), b.mul(b.cast(longer, new.dtype), steps)


def cache_scales(scales: tuple[float, ...], cache: Value) -> Tensor:
    """Return the scales of an int8 cache in the shape that broadcasts against it."""
    heads = cache.shape[1]
    assert isinstance(heads, int)
    return torch.tensor(scales, dtype=torch.float32, device="cpu").reshape(1, heads, 1, -1)


def split_heads_and_mask_rows(b: Builder, joined: Value, heads: int, sighted: Value | None) -> Value:
    """Split a kernel's result into heads, and multiply it by the factor from `additive_mask`."""
    sighted = sighted and b.cast(sighted, joined.dtype)
    if sighted and sighted.shape[1] == 1:
        joined, sighted = b.mul(joined, b.reshape(sighted, (sighted.shape[0], sighted.shape[2], 1))), None
    split = split_heads(b, joined, heads)
    return b.build("mul", split, sighted).result if sighted else split
