"""Reading by index tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from tracemark.converter.lowering import LoweringBuilder, aten, axis_of, lowers
from tracemark.ir import Value
from tracemark.ir.types import broadcast


@lowers(aten.embedding)
def embedding(b: LoweringBuilder, weight: Value, indices: Value, *training_options: Any) -> Value:
    return b.build("gather", weight, b.cast(indices, torch.int64), axis=0).result


@lowers(aten.gather.default)
def gather(b: LoweringBuilder, x: Value, dim: int, indices: Value, *, sparse_grad: bool) -> Value:
    rank = max(x.rank, 1)
    positions = b.with_rank(b.cast(indices, torch.int64), rank)
    return b.reshape(b.gather_elements(b.with_rank(x, rank), positions, axis=axis_of(x, dim)), indices.shape)


@lowers(aten.index.Tensor)
def index(b: LoweringBuilder, x: Value, indices: Sequence[Value | None]) -> Any:
    given = {axis: one for axis, one in enumerate(indices) if one is not None}
    if any(one.dtype in (torch.bool, torch.uint8) for one in given.values()):
        return NotImplemented
    axes, positions = list(given), [b.cast(one, torch.int64) for one in given.values()]
    if len(axes) == 1:
        return b.gather(x, positions[0], axis=axes[0])
    shape = broadcast(*(one.shape for one in positions))
    tuples = b.concat([b.unsqueeze(b.expand(one, shape), -1) for one in positions], -1)
    picked = b.gather_nd(b.transpose(x, [*axes, *(axis for axis in range(x.rank) if axis not in given)]), tuples)
    # Adjacent indexed axes are replaced where they stand; scattered ones move to the front.
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    rank = len(shape)
    return b.transpose(picked, [*range(rank, rank + first), *range(rank), *range(rank + first, picked.rank)])
