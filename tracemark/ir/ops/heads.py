"""Between `[batch, heads, length, features]` and the joined layout that projections give."""

from tracemark.ir.builder import Builder
from tracemark.ir.graph import Value
from tracemark.ir.types import TensorType, check


def split_type(x: TensorType, heads: int) -> TensorType:
    check(x.rank == 3 and x.shape[2] % heads == 0, "an operand is not [batch, length, heads * features]")
    return x.with_shape((x.shape[0], heads, x.shape[1], x.shape[2] // heads))


def split_heads(b: Builder, x: Value, heads: int) -> Value:
    return b.swap_axes(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def join_heads(b: Builder, x: Value) -> Value:
    batch, heads, length, features = x.shape
    return b.reshape(b.swap_axes(x, 1, 2), (batch, length, heads * features))
