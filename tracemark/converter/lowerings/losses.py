"""Classification and margin losses. The elementwise ones are left to torch's decompositions."""

from contextlib import suppress
from importlib import import_module
from typing import Any

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.importer.promotion import Scalar, as_tensor
from tracemark.converter.lowerings.checks import checked_indices, require_between
from tracemark.converter.lowerings.reductions import mean, sum_
from tracemark.ir import Dim, Value
from tracemark.ir.ops.activations import widened
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import with_axis_replaced

_NONE, _MEAN, _SUM = range(3)

# The chunked losses are private to torch, which defines them only when this module is imported.
with suppress(ImportError):
    import_module("torch.nn.modules.linear_cross_entropy")


def _reduced(b: LoweringBuilder, losses: Value, reduction: int, weights: Value | None = None) -> Value:
    if reduction == _NONE:
        return losses
    if reduction == _SUM:
        return sum_(b, losses)
    return b.build("div", sum_(b, losses), sum_(b, weights)).result if weights else mean(b, losses)


def _class_axis(x: Value) -> int:
    return min(x.rank - 1, 1)


def _weighted(b: LoweringBuilder, x: Value, weight: Value | None) -> Value:
    if weight is None:
        return x
    per_class = b.reshape(b.cast(weight, x.dtype), with_axis_replaced((1,) * x.rank, _class_axis(x), weight.shape[0]))
    return b.build("mul", x, per_class).result


def _loss_at_targets(
    b: LoweringBuilder,
    log_probabilities: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignore_index: Dim,
    smoothing: float = 0.0,
) -> Value:
    axis, dtype = _class_axis(log_probabilities), log_probabilities.dtype
    target = b.reshape(b.cast(target, torch.int64), with_axis_replaced(log_probabilities.shape, axis))
    ignored = b.equal(target, ignore_index)
    classes = checked_indices(b, b.where(ignored, 0, target), log_probabilities.shape[axis])
    picked = b.reshape(b.gather_elements(log_probabilities, b.unsqueeze(classes, axis), axis=axis), target.shape)
    weights = b.gather(b.cast(weight, dtype), classes, axis=0) if weight else b.tensor(1.0, dtype)
    gains = b.mul(picked, weights)
    if smoothing:
        even = mean(b, _weighted(b, log_probabilities, weight), axis)
        gains = b.add(b.mul(gains, 1 - smoothing), b.mul(even, smoothing))
    return _reduced(b, b.where(ignored, 0.0, b.neg(gains)), reduction, b.where(ignored, 0.0, weights))


@lowers("aten.nll_loss", "aten.nll_loss2d", "aten.nll_loss_nd")
def nll_loss(
    b: LoweringBuilder, x: Value, target: Value, weight: Value | None, reduction: int, ignore_index: Dim
) -> Value:
    return b.cast(_loss_at_targets(b, widened(b, x), target, weight, reduction, ignore_index), x.dtype)


@lowers("aten.cross_entropy_loss")
def cross_entropy(
    b: LoweringBuilder,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignore_index: Dim,
    smoothing: float,
) -> Value:
    axis = _class_axis(x)
    log_probabilities = b.log_softmax(widened(b, x), axis=axis)
    if not target.dtype.is_floating_point:
        loss = _loss_at_targets(b, log_probabilities, target, weight, reduction, ignore_index, smoothing)
        return b.cast(loss, x.dtype)
    dtype = torch.promote_types(torch.promote_types(x.dtype, target.dtype), (weight or x).dtype)
    shares = widened(b, b.cast(target, dtype))
    if smoothing:
        shares = b.add(b.mul(shares, 1 - smoothing), b.div(smoothing, b.tensor(x.shape[axis], shares.dtype)))
    gains = _weighted(b, b.mul(b.cast(log_probabilities, shares.dtype), shares), weight)
    return b.cast(_reduced(b, b.neg(sum_(b, gains, axis)), reduction), dtype)


@lowers("aten.binary_cross_entropy")
def binary_cross_entropy(b: LoweringBuilder, x: Value, target: Value, *others: Any) -> Any:
    """Add the check of ranges that torch's decomposition lacks, and leave the rest to that."""
    for probabilities in (x, target):
        require_between(b, probabilities, 0, 1, "expected an input and a target from 0 to 1")
    return NotImplemented


def _hinge(b: LoweringBuilder, shortfall: Value, counts: Value) -> Value:
    """Keep the positive shortfalls that count, and zero the others. As in eager, that leaves out a NaN."""
    return b.build("where", b.logical_and(counts, b.less(0.0, shortfall)), shortfall, 0.0).result


@lowers("aten.multi_margin_loss")
def multi_margin_loss(
    b: LoweringBuilder, x: Value, target: Value, p: int, margin: Scalar, weight: Value | None, reduction: int
) -> Value:
    scores = b.with_rank(widened(b, x), 2)
    classes = b.reshape(checked_indices(b, target, scores.shape[1]), (scores.shape[0], 1))
    shortfalls = b.add(b.sub(as_tensor(b, margin, scores.dtype), b.gather_elements(scores, classes, axis=1)), scores)
    hinges = _hinge(b, shortfalls, b.logical_not(b.equal(b.iota(scores.shape[1]), classes)))
    terms = hinges if p == 1 else b.mul(hinges, hinges)
    losses = mean(b, b.mul(terms, b.gather(widened(b, weight), classes, axis=0)) if weight else terms, 1)
    return b.cast(_reduced(b, b.reshape(losses, target.shape), reduction), x.dtype)


@lowers("aten.multilabel_margin_loss_forward")
def multilabel_margin_loss(b: LoweringBuilder, x: Value, target: Value, reduction: int) -> tuple[Value, Value]:
    # Each row of `target` lists classes up to its first negative entry. torch's decomposition reads past that.
    scores, target = b.with_rank(widened(b, x), 2), b.with_rank(target, 2)
    require_between(b, target, -1, scores.shape[1] - 1, f"expected classes from -1 to {scores.shape[1] - 1}")
    is_listed = b.equal(b.cumsum(b.cast(b.less(target, 0), torch.int64), axis=1), 0)
    classes = b.where(is_listed, target, 0)
    listings = b.scatter_elements(
        b.full(target.shape, 0, torch.int64), classes, b.cast(is_listed, torch.int64), axis=1, reduction="add"
    )
    margins = b.sub(1.0, b.gather_elements(scores, classes, axis=1))
    counts = b.logical_and(b.unsqueeze(is_listed, 2), b.unsqueeze(b.equal(listings, 0), 1))
    hinges = _hinge(b, b.add(b.unsqueeze(margins, 2), b.unsqueeze(scores, 1)), counts)
    loss = _reduced(b, b.reshape(mean(b, sum_(b, hinges, 1), 1), x.shape[:-1]), reduction)
    return b.cast(loss, x.dtype), b.reshape(b.cast(b.less(0, listings), x.dtype), x.shape)


def _chunked_losses(
    b: LoweringBuilder,
    x: Value,
    matrix: Value,
    target: Value,
    bias: Value | None,
    weight: Value | None,
    reduction: int,
    ignore_index: int,
) -> Value:
    """Compute the loss in one piece. Chunking saves memory in training, and does not change the result."""
    logits = b.linear(widened(b, x), widened(b, matrix), bias and widened(b, bias))
    return b.cast(cross_entropy(b, logits, target, weight, reduction, ignore_index, 0.0), x.dtype)


@lowers("torch_nn._linear_cross_entropy_batch_chunked_no_reduction")
def chunked_per_sample(b: LoweringBuilder, *arguments: Any) -> Value:
    x, matrix, target, bias, weight, ignore_index, *_ = arguments
    return _chunked_losses(b, x, matrix, target, bias, weight, _NONE, ignore_index)


@lowers("torch_nn._linear_cross_entropy_batch_chunked")
def chunked_total(b: LoweringBuilder, *arguments: Any) -> list[Value]:
    """Return the loss, and zeros for three gradients, which serve the backward pass, so that only shapes matter."""
    x, matrix, target, bias, weight, reduction, ignore_index, smoothing, *_ = arguments
    if smoothing or any(map(b.is_read, (1, 2, 3))):
        raise Unsupported("only its loss can be converted, and without label smoothing")
    loss = _chunked_losses(b, x, matrix, target, bias, weight, _MEAN if reduction == "mean" else _SUM, ignore_index)
    gradients = zip((x.shape, matrix.shape, matrix.shape[:1]), arguments[-3:], strict=True)
    return [loss, *(b.full(shape if is_wanted else [0] * len(shape), 0.0, x.dtype) for shape, is_wanted in gradients)]
