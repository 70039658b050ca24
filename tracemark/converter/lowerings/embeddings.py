"""Table look-ups: embeddings, bags of them, and one-hot codes."""

from typing import Any

import torch
from torch import Tensor

from tracemark.converter.lowering import LoweringBuilder, aten, decomposes, lowers
from tracemark.converter.lowerings.joining import run_numbers
from tracemark.converter.lowerings.scattering import index_reduce
from tracemark.ir import Dim, Value

_BAG_REDUCTIONS = ("sum", "mean", "amax")


@lowers(aten.embedding)
def embedding(b: LoweringBuilder, weight: Value, indices: Value, *training_options: Any) -> Value:
    return b.build("gather", weight, b.cast(indices, torch.int64), axis=0).result


@decomposes(aten.embedding_renorm)
def embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    used = indices.flatten()
    rows = weight.index_select(0, used)
    norms = torch.linalg.vector_norm(rows, norm_type, dim=1, keepdim=True)
    return weight.index_put((used,), torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))


@lowers(aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    b: LoweringBuilder,
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    sample_weights: Value | None,
    include_last_offset: bool,
    padding_index: int | None = None,
) -> list[Value | None]:
    """The other three results only serve the backward pass."""
    indices, count = b.flatten(b.cast(indices, torch.int64)), offsets.shape[0] - include_last_offset
    rows = embedding(b, weight, indices)
    if sample_weights is not None:
        rows = b.mul(rows, b.unsqueeze(b.flatten(sample_weights), 1))
    # Bags are numbered from 1. What belongs to none goes to a spare row at either end.
    bags = run_numbers(b, b.cast(offsets, torch.int64), indices.shape[0])
    if padding_index is not None and padding_index >= 0:
        bags = b.where(b.equal(indices, padding_index), 0, bags)
    zeros = b.full((count + 2, weight.shape[1]), 0, weight.dtype)
    reduced = index_reduce(b, zeros, 0, bags, rows, _BAG_REDUCTIONS[mode], include_self=mode == 0)
    return [b.slice(reduced, 0, 1, count + 1), None, None, None]


@lowers(aten.one_hot)
def one_hot(b: LoweringBuilder, labels: Value, classes: Dim) -> Value:
    if classes == -1:
        classes = b.as_size(b.add(b.reduce_max(b.flatten(labels), axes=(0,)), 1), lower=1)
    return b.cast(b.equal(b.unsqueeze(labels, -1), b.iota(classes)), torch.int64)
