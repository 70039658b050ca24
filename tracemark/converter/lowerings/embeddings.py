"""Table look-ups: embeddings, bags of them, and one-hot codes."""

import math
from typing import Any

import torch
from torch import Tensor

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, decomposes, lowers
from tracemark.converter.lowerings.checks import checked_indices, require_all
from tracemark.converter.lowerings.rearranging import run_numbers
from tracemark.converter.lowerings.scattering import index_reduce, scatter
from tracemark.ir import Dim, Value
from tracemark.ir.matching import producer

_BAG_REDUCTIONS = ("sum", "mean", "amax")
_NO_PADDING = -1


@lowers("aten.embedding")
def embedding(b: LoweringBuilder, weight: Value, indices: Value, *training_options: Any) -> Value:
    return b.build("gather", weight, checked_indices(b, indices, weight.shape[0]), axis=0).result


@decomposes("aten.embedding_renorm")
def embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    used = indices.flatten()
    rows = weight.index_select(0, used)
    norms = torch.linalg.vector_norm(rows, norm_type, dim=1, keepdim=True)
    return weight.index_put((used,), torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))


def _without_later_nans(b: LoweringBuilder, rows: Value, bags: Value, count: Dim) -> Value:
    """Replace each NaN after a bag's first row with -inf. Eager starts from that row and takes only greater values."""
    places = b.iota(rows.shape[0])
    firsts = index_reduce(b, b.full((count,), rows.shape[0], torch.int64), 0, bags, places, "amin")
    is_later = b.unsqueeze(b.less(b.gather(firsts, bags, axis=0), places), 1)
    return b.build("where", b.logical_and(is_later, b.is_nan(rows)), -math.inf, rows).result


def _checked_offsets(b: LoweringBuilder, offsets: Value, length: Dim) -> Value:
    steps = producer(offsets, "range")
    offsets, count = b.cast(offsets, torch.int64), offsets.shape[0]
    if not (steps and steps["start"] == 0 and steps["step"] > 0):
        earlier = b.slice(b.concat([b.full((1,), 0, torch.int64), offsets], 0), 0, 0, count)
        is_ordered = b.where(b.equal(b.iota(count), 0), b.equal(offsets, 0), b.less_equal(earlier, offsets))
        require_all(b, is_ordered, "expected offsets that start at 0 and never decrease")
    return checked_indices(b, offsets, length + 1, from_end=True)


@lowers("aten.embedding_bag.default", "aten._embedding_bag", "aten._embedding_bag_forward_only")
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
    padding_index: Dim = _NO_PADDING,
) -> list[Value | None]:
    """Return the reduced bags, and None for the other three results, which serve only the backward pass."""
    indices, count = b.flatten(b.cast(indices, torch.int64)), offsets.shape[0] - include_last_offset
    rows = embedding(b, weight, indices)
    if sample_weights is not None:
        rows = b.mul(rows, b.unsqueeze(b.flatten(sample_weights), 1))
    # Bags are numbered from 1. What belongs to none goes to a spare row at either end.
    bags = run_numbers(b, _checked_offsets(b, offsets, indices.shape[0]), indices.shape[0])
    if padding_index != _NO_PADDING:
        bags = b.where(b.equal(indices, padding_index), 0, bags)
    reduce = _BAG_REDUCTIONS[mode]
    if reduce == "amax":
        rows = _without_later_nans(b, rows, bags, count + 2)
    zeros = b.full((count + 2, weight.shape[1]), 0, weight.dtype)
    reduced = index_reduce(b, zeros, 0, bags, rows, reduce, include_self=reduce == "sum")
    return [b.slice(reduced, 0, 1, count + 1), None, None, None]


@lowers("aten.embedding_bag.padding_idx")
def embedding_bag_with_padding(b: LoweringBuilder, weight: Value, *arguments: Any) -> Any:
    # In this overload a negative padding index counts from the end.
    *others, padding = arguments
    return b.call(
        aten._embedding_bag.default, weight, *others, _NO_PADDING if padding is None else padding % weight.shape[0]
    )


@lowers("aten.one_hot")
def one_hot(b: LoweringBuilder, labels: Value, classes: Dim) -> Value:
    if classes == -1:
        classes = b.as_size(b.add(b.reduce_max(b.flatten(labels), axes=(0,)), 1), lower=1)
    zeros = b.full((*labels.shape, classes), 0, torch.int64)
    return scatter(b, zeros, -1, b.unsqueeze(labels, -1), 1)
