"""Rotary position embedding."""

from tracemark.ir import dims
from tracemark.ir.builder import Builder
from tracemark.ir.definition import define
from tracemark.ir.graph import Value
from tracemark.ir.ops.heads import split_type
from tracemark.ir.types import TensorType, check, common_dtype, shapes_differ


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
