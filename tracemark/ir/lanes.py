"""Says along which axes an op works on each position separately.

Along such a *lane*, picking positions of the results gives the same as picking them of the operands first. So a slice
can move ahead of the op, and the rows of a batch can be run apart. An op that is not listed here has no lanes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tracemark.ir import dims
from tracemark.ir.dims import Dim
from tracemark.ir.graph import Op, Value
from tracemark.ir.types import Shape


@dataclass(frozen=True, slots=True)
class Lane:
    operands: tuple[int | None, ...]
    """The axis of each operand, or None for one that every position reads whole."""
    results: tuple[int, ...]


_Rule: TypeAlias = Callable[[Op], Iterable[Lane]]
_RULES: dict[str, _Rule] = {}


def lanes_of(op: Op) -> list[Lane]:
    rule = _broadcasting if op.definition.elementwise else _RULES.get(op.kind)
    return list(rule(op)) if rule else []


def shares_rounding(op: Op) -> bool:
    """Return whether the op's lanes hold only up to rounding, since it takes one scale from all of its input."""
    return op.kind == "quantized_linear" and op["activations"] == "tensor"


def after_reshape(old: Shape, axis: int, stride: Dim, count: Dim, new: Shape) -> tuple[int, Dim] | None:
    """Find `count` positions, which lie `stride` apart on an axis, in the reshaped tensor. Return the axis and stride.

    In `[batch * heads, length]`, for example, the batch has the stride `heads` on axis 0. The answer is None if the
    reshape spreads the positions over several axes.
    """
    distance = stride * dims.product(old[axis + 1 :])
    for index in reversed(range(len(new))):
        inner = dims.exact_quotient(distance, dims.product(new[index + 1 :]))
        if inner is not None and dims.exact_quotient(new[index], inner * count) is not None:
            return index, inner
    return None


def _for(*kinds: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def _of_first(op: Op, axes: Iterable[int], count: int = 1) -> Iterator[Lane]:
    """Yield lanes that run straight from the first `count` operands to every result."""
    whole = (None,) * (len(op.operands) - count)
    return (Lane((axis,) * count + whole, (axis,) * len(op.results)) for axis in axes)


def _all_but(op: Op, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(op.results[0].rank) if axis not in axes]


def _aligned(operand: Value, result: Value, axis: int) -> int | None:
    """Return the operand's axis that broadcasting pairs with one of the result, unless it stretches."""
    own = axis - result.rank + operand.rank
    return own if own >= 0 and (operand.shape[own] != 1 or result.shape[axis] == 1) else None


@_for("expand", "round_to_codes", "quantize")
def _broadcasting(op: Op) -> Iterator[Lane]:
    for axis in range(op.result.rank):
        yield Lane(tuple([_aligned(operand, op.result, axis) for operand in op.operands]), (axis,))


@_for("dequantize")
def _dequantize(op: Op) -> Iterable[Lane]:
    return () if op.operands[1].rank else _broadcasting(op)


@_for("transpose")
def _transpose(op: Op) -> Iterator[Lane]:
    return (Lane((source,), (axis,)) for axis, source in enumerate(op["perm"]))


@_for("slice", "softmax", "log_softmax", "cumsum", "cumprod", "argmax", "argmin", "top_k")
def _beside_an_axis(op: Op) -> Iterator[Lane]:
    return _of_first(op, _all_but(op, [op["axis"]]))


@_for("flip", "reduce_sum", "reduce_mean", "reduce_prod", "reduce_max", "reduce_min", "nan_marks")
def _beside_axes(op: Op) -> Iterator[Lane]:
    return _of_first(op, _all_but(op, op["axes"]))


@_for("dft")
def _dft(op: Op) -> Iterator[Lane]:
    return _of_first(op, _all_but(op, [op["axis"], op.result.rank - 1]))


@_for("concat")
def _concat(op: Op) -> Iterator[Lane]:
    return _of_first(op, _all_but(op, [op["axis"]]), len(op.operands))


@_for("pad", "border_pad")
def _pad(op: Op) -> Iterator[Lane]:
    amounts = enumerate(zip(op["before"], op["after"], strict=True))
    return _of_first(op, [axis for axis, amount in amounts if amount == (0, 0)])


@_for("linear", "quantized_linear", "nibble_linear")
def _linear(op: Op) -> Iterator[Lane]:
    return _of_first(op, range(op.result.rank - 1))


@_for("matmul")
def _matmul(op: Op) -> Iterator[Lane]:
    (a, b), rank = op.operands, op.result.rank
    yield from list(_broadcasting(op))[:-2]
    yield Lane((a.rank - 2, None), (rank - 2,))
    yield Lane((None, b.rank - 1), (rank - 1,))


@_for("round_cache")
def _round_cache(op: Op) -> Iterator[Lane]:
    return _of_first(op, [0, 2])


@_for("layer_norm", "rms_norm")
def _trailing_norm(op: Op) -> Iterator[Lane]:
    return _of_first(op, range(op.result.rank - op.operands[1].rank))


@_for("batch_norm")
def _batch_norm(op: Op) -> Iterator[Lane]:
    return _of_first(op, _all_but(op, [1]))


@_for("conv", "conv_transpose", "instance_norm")
def _by_sample(op: Op) -> Iterator[Lane]:
    return _of_first(op, [0])


@_for("max_pool", "avg_pool", "resize", "antialiased_resize", "repeat_pixels")
def _by_channel(op: Op) -> Iterator[Lane]:
    return _of_first(op, [0, 1])


@_for("grid_sample")
def _grid_sample(op: Op) -> Iterator[Lane]:
    return _of_first(op, [0], 2)


@_for("deform_conv")
def _deform_conv(op: Op) -> Iterator[Lane]:
    yield Lane((0, None, 0, None, 0)[: len(op.operands)], (0,))


@_for("recurrent")
def _recurrent(op: Op) -> Iterator[Lane]:
    yield Lane((1, None, None, None, 1, 1, None)[: len(op.operands)], (2, 1, 1)[: len(op.results)])


@_for("rotary_embedding")
def _rotary_embedding(op: Op) -> Iterator[Lane]:
    return _of_first(op, [0, 1], 3)


@_for("attention")
def _attention(op: Op) -> Iterator[Lane]:
    masks = op.operands[3:]
    yield Lane((0, 0, 0, *(_aligned(mask, op.result, 0) for mask in masks)), (0,))
    if op.operands[0].shape[1] == op.operands[1].shape[1]:
        yield Lane((1, 1, 1, *(_aligned(mask, op.result, 1) for mask in masks)), (1,))
    if not op["causal"]:
        yield Lane((2, None, None, *(_aligned(mask, op.result, 2) for mask in masks)), (2,))


@_for("gather")
def _gather(op: Op) -> Iterator[Lane]:
    (x, indices), axis = op.operands, op["axis"]
    yield from _of_first(op, range(axis))
    yield from (Lane((None, own), (axis + own,)) for own in range(indices.rank))
    yield from (Lane((own, None), (own + indices.rank - 1,)) for own in range(axis + 1, x.rank))


@_for("quantized_gather")
def _quantized_gather(op: Op) -> Iterator[Lane]:
    return _of_first(op, range(op.operands[0].rank))


@_for("gather_nd")
def _gather_nd(op: Op) -> Iterator[Lane]:
    x, tuples = op.operands
    yield from (Lane((None, own), (own,)) for own in range(tuples.rank - 1))
    taken = range(1, op.result.rank - tuples.rank + 2)
    yield from (Lane((x.rank - back, None), (op.result.rank - back,)) for back in taken)


@_for("gather_elements", "scatter_elements")
def _by_element(op: Op) -> Iterator[Lane]:
    x, indices = op.operands[:2]
    alike = [axis for axis in _all_but(op, [op["axis"]]) if x.shape[axis] == indices.shape[axis]]
    yield from _of_first(op, alike, len(op.operands))
    if op.kind == "gather_elements":
        yield Lane((None, op["axis"]), (op["axis"],))


@_for("scatter_nd")
def _scatter_nd(op: Op) -> Iterator[Lane]:
    x, tuples, updates = op.operands
    for back in range(1, updates.rank - tuples.rank + 2):
        yield Lane((x.rank - back, None, updates.rank - back), (x.rank - back,))
