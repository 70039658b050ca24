"""Operators that join or repeat tensors."""

from collections.abc import Sequence

from tracemark.converter.lowering import LoweringBuilder, aten, lowers
from tracemark.converter.promotion import promoted
from tracemark.ir import Value


@lowers(aten.cat.default, aten.concat.default, aten.concatenate.default)
def cat(b: LoweringBuilder, tensors: Sequence[Value], dim: int) -> Value:
    parts = promoted(b, *tensors)
    # torch skips an empty 1-d tensor whatever the others' rank.
    return b.concat([part for part in parts if part.shape != (0,)] or parts[:1], dim)


@lowers(aten.stack)
def stack(b: LoweringBuilder, tensors: Sequence[Value], dim: int) -> Value:
    return cat(b, [b.unsqueeze(tensor, dim) for tensor in tensors], dim)
