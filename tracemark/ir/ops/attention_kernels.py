"""The forms of attention that runtimes have kernels for. All but caches and masks have their heads joined."""

from tracemark.ir.builder import Builder
from tracemark.ir.definition import define
from tracemark.ir.graph import Value
from tracemark.ir.ops.attention import Attention, join_heads, split_heads, split_type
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


@define("cached_attention")
class CachedAttention:
    """Appends the new keys and values to their caches, and attends to those. Gives the result and both caches.

    The bias spells out its last two axes. `causal` promises that it hides from each query the keys that came after it.
    A `window` promises that in no call does a query see a key before the so many that end with its own.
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
    ) -> tuple[TensorType, ...]:
        check(k.shape[2] == v.shape[2], "the keys and values differ in features")
        keys = Concat.infer(past_keys, split_type(k, key_heads), axis=2)
        values = Concat.infer(past_values, split_type(v, key_heads), axis=2)
        Attention.infer(split_type(q, heads), keys, values, bias, scale=scale, causal=False, zero_blind_rows=False)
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
    ) -> tuple[Value, ...]:
        keys = b.concat([past_keys, split_heads(b, k, key_heads)], 2)
        values = b.concat([past_values, split_heads(b, v, key_heads)], 2)
        operands = split_heads(b, q, heads), keys, values, bias
        return join_heads(b, b.attention(*operands, scale=scale, causal=False, zero_blind_rows=False)), keys, values


def split_heads_and_mask_rows(b: Builder, joined: Value, heads: int, sighted: Value | None) -> Value:
    """Split a kernel's result into heads, and multiply it by the factor from `additive_mask`."""
    sighted = sighted and b.cast(sighted, joined.dtype)
    if sighted and sighted.shape[1] == 1:
        joined, sighted = b.mul(joined, b.reshape(sighted, (sighted.shape[0], sighted.shape[2], 1))), None
    split = split_heads(b, joined, heads)
    return b.build("mul", split, sighted).result if sighted else split
