"""Classification losses. The elementwise ones are left to torch's decompositions."""

import math
from collections.abc import Sequence

import torch

from tracemark.converter.lowering import LoweringBuilder, aten, lowers
from tracemark.converter.lowerings.reductions import amax, mean, sum_
from tracemark.converter.lowerings.statistics import logsumexp
from tracemark.ir import Dim, Value
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.creation import INDEX_SCALAR
from tracemark.ir.types import replaced

_NONE, _MEAN, _SUM = range(3)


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
    per_class = b.reshape(b.cast(weight, x.dtype), replaced((1,) * x.rank, _class_axis(x), weight.shape[0]))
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
    target = b.reshape(b.cast(target, torch.int64), replaced(log_probabilities.shape, axis))
    ignored = b.equal(target, ignore_index)
    classes = b.where(ignored, 0, target)
    picked = b.reshape(b.gather_elements(log_probabilities, b.unsqueeze(classes, axis), axis=axis), target.shape)
    weights = b.gather(b.cast(weight, dtype), classes, axis=0) if weight else b.tensor(1.0, dtype)
    gains = b.mul(picked, weights)
    if smoothing:
        even = mean(b, _weighted(b, log_probabilities, weight), axis)
        gains = b.add(b.mul(gains, 1 - smoothing), b.mul(even, smoothing))
    return _reduced(b, b.where(ignored, 0.0, b.neg(gains)), reduction, b.where(ignored, 0.0, weights))


@lowers(aten.nll_loss, aten.nll_loss2d, aten.nll_loss_nd)
def nll_loss(
    b: LoweringBuilder, x: Value, target: Value, weight: Value | None, reduction: int, ignore_index: Dim
) -> Value:
    return b.cast(_loss_at_targets(b, widened(b, x), target, weight, reduction, ignore_index), x.dtype)


@lowers(aten.cross_entropy_loss)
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


def _lengths(b: LoweringBuilder, lengths: Value | Sequence[Dim]) -> Value:
    """As a column, one row a sample."""
    parts = [lengths] if isinstance(lengths, Value) else lengths
    return b.unsqueeze(b.concat([b.flatten(b.tensor(part, torch.int64)) for part in parts], 0), 1)


def _label_rows(b: LoweringBuilder, targets: Value, lengths: Value, blank: int) -> Value:
    """Each sample's labels, followed by blanks. `targets` has them in padded rows, or end to end."""
    targets = b.cast(targets, torch.int64)
    if targets.rank == 2:
        return b.build("where", b.less(b.iota(targets.shape[1]), lengths), targets, blank).result
    places = b.iota(b.as_size(b.maximum(amax(b, lengths), 0), lower=0))
    starts = b.sub(b.cumsum(lengths, axis=0), lengths)
    ending_in_blank = b.concat([targets, b.full([1], blank, torch.int64)], 0)
    return b.build(
        "gather", ending_in_blank, b.where(b.less(places, lengths), b.add(starts, places), -1), axis=0
    ).result


def _alignment_likelihoods(b: LoweringBuilder, x: Value, labels: Value, frames: Value, blank: int) -> Value:
    """The forward algorithm. The states are the labels with a blank before, between and after them."""
    batch, width = labels.shape
    count = 2 * width + 1
    blanks = b.full((batch, width, 1), blank, torch.int64)
    pairs = b.reshape(b.concat([blanks, b.unsqueeze(labels, 2)], 2), (batch, 2 * width))
    states = b.concat([pairs, b.full((batch, 1), blank, torch.int64)], 1)

    def earlier(inner: LoweringBuilder, row: Value, distance: int, fill: float) -> Value:
        padded = inner.pad(row, inner.tensor(fill, row.dtype), before=(0, distance), after=(0, 0))
        return inner.slice(padded, 1, 0, count)

    cannot_skip = b.equal(states, earlier(b, states, 2, blank))

    def advance(inner: LoweringBuilder, frame: Value, alpha: Value) -> list[Value]:
        skipping = inner.where(cannot_skip, -math.inf, earlier(inner, alpha, 2, -math.inf))
        arrivals = [inner.unsqueeze(one, 0) for one in (alpha, earlier(inner, alpha, 1, -math.inf), skipping)]
        emitted = inner.gather_elements(inner.gather(x, frame, axis=0), states, axis=1)
        advanced = inner.add(logsumexp(inner, inner.concat(arrivals, 0), 0, False), emitted)
        return [inner.where(inner.less(frame, frames), advanced, alpha)]

    start = b.expand(b.where(b.equal(b.iota(count), 0), b.tensor(0.0, x.dtype), -math.inf), (batch, count))
    body = b.region([INDEX_SCALAR, start.type], advance)
    return b.build("scan", start, regions=[body], length=x.shape[0], rows=()).result


@lowers(aten.ctc_loss)
def ctc_loss(
    b: LoweringBuilder,
    x: Value,
    targets: Value,
    input_lengths: Value | Sequence[Dim],
    target_lengths: Value | Sequence[Dim],
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Value:
    lengths = _lengths(b, target_lengths)
    labels = _label_rows(b, targets, lengths, blank)
    batched = x if x.rank == 3 else b.unsqueeze(x, 1)
    alpha = _alignment_likelihoods(b, batched, labels, _lengths(b, input_lengths), blank)
    # An alignment ends on the last label or on the blank after it.
    is_end = b.equal(b.div(b.add(b.iota(alpha.shape[1]), 1), 2), lengths)
    losses = b.neg(logsumexp(b, b.where(is_end, alpha, -math.inf), 1, True))
    if zero_infinity:
        losses = b.where(b.equal(losses, math.inf), 0.0, losses)
    if reduction == _MEAN:
        losses = b.div(losses, b.cast(b.maximum(lengths, 1), x.dtype))
    return _reduced(b, b.reshape(losses, x.shape[1:-1]), reduction)
