"""What each kind of op does with the signs of its operands.

A rule takes the op and its operands, and returns the signs of the result or raises `DoesNotCancel`. Multiplying by the
same sign twice cancels it, and a sum can take out only the signs that all its terms share.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, TypeAlias, TypeVar

import torch

from tracemark.converter.importer.signs.diagonals import is_built_diagonal, require_diagonal
from tracemark.converter.importer.signs.patterns import Index, Sign
from tracemark.ir import Builder, Dim, Op, Shape, Value, dims
from tracemark.ir.matching import before_rearranging, producer, uniform_number
from tracemark.ir.types import with_axis_replaced

Signs: TypeAlias = frozenset[Sign]
Rule: TypeAlias = Callable[..., Iterable[Sign]]

RULES: dict[str, Rule] = {}

_Function = TypeVar("_Function", bound=Rule)


class DoesNotCancel(Exception):
    """The op does more with signs than pass them on or cancel them."""


@dataclass(frozen=True, slots=True)
class Operand:
    value: Value
    signs: Signs

    @property
    def is_zero(self) -> bool:
        """Whether it is all zeros, which can be taken to carry any signs."""
        return uniform_number(before_rearranging(self.value)) == 0


def broadcast(signs: Iterable[Sign], shape: Shape) -> Signs:
    """Return the signs for a shape. Those that it makes equal cancel."""
    result: Signs = frozenset()
    for sign in signs:
        result ^= {sign.moved(lambda index: index.broadcast(shape))}
    return result


def _rule(*kinds: str) -> Callable[[_Function], _Function]:
    def add(rule: _Function) -> _Function:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return add


def _expect(condition: object) -> None:
    if not condition:
        raise DoesNotCancel


def _moved(signs: Iterable[Sign], move: Callable[[Index], Index]) -> list[Sign]:
    return [sign.moved(move) for sign in signs]


def _builder_before(op: Op) -> Builder:
    assert op.graph is not None
    return Builder(op.graph, op.origins, before=op)


def _cancel(op: Op, signs: Iterable[Sign], shape: Shape) -> None:
    """Make sure that the vectors are open only to their sign, which those of a larger null space are not."""
    for sign in sorted(signs, key=repr):
        paired, count, last = sign.source.paired, sign.source.count, sign.vector.highest(shape)
        if sign.derivation or dims.at_most(count, paired + 1) or dims.at_most(last + 1, paired):
            continue
        excess = dims.minimum(count - paired - 1, last + 1 - paired)
        _expect((dims.example(excess) or 0) <= 0)
        b = _builder_before(op)
        message = "expected no more singular vectors to be used than there are singular values"
        b.require(b.less_equal(b.tensor(excess, torch.int64), 0), message=message)


def _renumbered(op: Op, x: Operand, sign: Sign, axes: Container[int]) -> Sign:
    """Return a new sign that varies along these axes of the result, for one that has moved beyond following."""
    _cancel(op, [sign], x.value.shape)
    shape = op.result.shape
    return Sign(sign.source, Index.counting(shape, axes), Index.counting(shape, ()), (op, sign))


# Arithmetic.


@_rule("neg", "reciprocal", "round", "sin", "tan", "asin", "atan", "sinh", "tanh", "asinh", "atanh", "erf", "expand")
def odd(op: Op, x: Operand) -> Signs:
    return x.signs


@_rule("abs", "cos", "cosh", "is_nan")
def _even(op: Op, x: Operand) -> Signs:
    _cancel(op, x.signs, x.value.shape)
    return frozenset()


@_rule("cast")
def _cast(op: Op, x: Operand) -> Signs:
    _expect(op.result.dtype.is_floating_point)
    return x.signs


@_rule("pow")
def _power(op: Op, x: Operand, exponent: Operand) -> Iterable[Sign]:
    number = uniform_number(exponent.value)
    _expect(isinstance(number, int | float) and number % 1 == 0)
    return x.signs if number % 2 else _even(op, x)  # type: ignore[operator]


def _product(op: Op, left: Iterable[Sign], right: Iterable[Sign], shape: Shape) -> Signs:
    first, second = broadcast(left, shape), broadcast(right, shape)
    _cancel(op, first & second, shape)
    return first ^ second


@_rule("mul", "div")
def _multiply(op: Op, x: Operand, y: Operand) -> Signs:
    return _product(op, x.signs, y.signs, op.result.shape)


@_rule("add", "sub")
def _shared(op: Op, *terms: Operand) -> Signs:
    # The branches of a `cond` are not broadcast.
    kinds = {one.signs if op.regions else broadcast(one.signs, op.result.shape) for one in terms if not one.is_zero}
    _expect(len(kinds) == 1)
    return kinds.pop()


@_rule("where")
def choice(op: Op, condition: Operand, *sides: Operand) -> Signs:
    _expect(not condition.signs)
    return _shared(op, *sides)


@_rule("reduce_sum", "reduce_mean", "cumsum")
def _sum(op: Op, x: Operand) -> Signs:
    axes = [op["axis"]] if op.kind == "cumsum" else op["axes"]
    _expect(not any(sign.varies_along(axis) for sign in x.signs for axis in axes))
    return x.signs


@_rule("matmul")
def _matmul(op: Op, x: Operand, y: Operand) -> list[Sign]:
    """Sum the terms `x[i, k] * y[k, j]`, which have the axes `(*batch, i, k, j)`."""
    *batch, rows, columns = op.result.shape
    shape, (i, k, j) = (*batch, rows, x.value.shape[-1], columns), range(len(batch), len(batch) + 3)
    left = _moved(x.signs, lambda index: index.permuted([*range(x.value.rank), None]))
    right = _moved(y.signs, lambda index: index.permuted([*range(y.value.rank - 2), None, -2, -1]))
    terms: Iterable[Sign] = _product(op, left, right, shape)
    if any(sign.varies_along(k) for sign in terms):
        # A diagonal matrix leaves one term in each sum.
        diagonal, axis = (x, i) if y.signs else (y, j)
        _expect(not diagonal.signs and is_built_diagonal(diagonal.value))
        message = "expected a diagonal matrix beside vectors whose signs are arbitrary"
        require_diagonal(_builder_before(op), diagonal.value, message)
        terms = _moved(terms, lambda index: index.merged(k, axis))
    return _moved(terms, lambda index: index.permuted([*range(k), j]))


@_rule("linear")
def _linear(op: Op, x: Operand, weight: Operand, bias: Operand | None = None) -> Signs:
    # A matrix is diagonal if its transpose is, so only the weight's signs need to be turned.
    turned = Operand(weight.value, frozenset(_moved(weight.signs, lambda index: index.permuted([1, 0]))))
    product = Operand(op.result, broadcast(_matmul(op, x, turned), op.result.shape))
    return _shared(op, product, bias) if bias else product.signs


def determinant(op: Op, x: Operand) -> Iterator[Sign]:
    """Take out the product of the signs of all the rows, or of all the columns."""
    _cancel(op, x.signs, x.value.shape)
    for sign in x.signs:
        _expect(not (sign.varies_along(-2) and sign.varies_along(-1)))
        steps: tuple[Hashable, ...] = tuple(sum(index.strides[-2:]) for index in (sign.matrix, sign.vector))
        first = sign.moved(lambda index: index.permuted(range(x.value.rank - 2)))
        yield replace(first, derivation=(*sign.derivation, "product", x.value.shape[-1], steps))


# Moving elements.


@_rule("transpose")
def _transpose(op: Op, x: Operand) -> list[Sign]:
    return _moved(x.signs, lambda index: index.permuted(op["perm"]))


@_rule("reshape")
def _reshape(op: Op, x: Operand) -> Iterator[Sign]:
    for sign in x.signs:
        matrix, vector = (index.reshaped(x.value.shape, op.result.shape) for index in (sign.matrix, sign.vector))
        if matrix and vector:
            yield replace(sign, matrix=matrix, vector=vector)
        else:
            yield _renumbered(op, x, sign, range(op.result.rank))


def _sliced(signs: Iterable[Sign], axis: int, start: Dim, step: int) -> list[Sign]:
    return _moved(signs, lambda index: index.sliced(axis, start, step))


@_rule("slice")
def _slice(op: Op, x: Operand) -> list[Sign]:
    return _sliced(x.signs, op["axis"], op["start"], op["step"])


@_rule("flip")
def _flip(op: Op, x: Operand) -> Iterable[Sign]:
    signs: Iterable[Sign] = x.signs
    for axis in op["axes"]:
        signs = _sliced(signs, axis, x.value.shape[axis] - 1, -1)
    return signs


@_rule("concat")
def _concat(op: Op, *parts: Operand) -> Signs:
    """Find signs for the whole of which each part's are a slice."""
    axis = op["axis"]
    starts = accumulate((part.value.shape[axis] for part in parts), initial=0)
    placed = [pair for pair in zip(parts, starts, strict=False) if not pair[0].is_zero and 0 not in pair[0].value.shape]
    _expect(placed)
    first, first_start = placed[0]
    # A part that is one vector wide does not show how the vectors are numbered along the axis.
    guesses = [first.signs] + [
        first.signs - {sign} | {replace(sign, vector=Index(sign.vector.offset, strides))}
        for sign in first.signs
        for strides in (with_axis_replaced(sign.vector.strides, axis, step) for step in (1, -1))
    ]
    for guess in guesses:
        whole = frozenset(_sliced(guess, axis, -first_start, 1))
        if all(broadcast(_sliced(whole, axis, start, 1), part.value.shape) == part.signs for part, start in placed):
            return whole
    raise DoesNotCancel


def _only_position(indices: Value, size: Dim) -> Dim | None:
    """Return the position that all the indices are known to name, if there is one."""
    indices = before_rearranging(indices)
    if checked := producer(indices, "check_indices"):
        return _only_position(checked.operands[0], size)
    made = producer(indices, "size")
    position: Any = made["value"] if made else uniform_number(indices)
    if position is None or not (dims.at_most(0, position) or dims.at_most(position, -1)):
        return None
    from_start: Dim = position if dims.at_most(0, position) else position + size
    return from_start


def _varying_axes(x: Value) -> set[int]:
    """Return the axes, counted from the end, along which the elements may differ."""
    if x.op and (x.op.kind == "expand" or x.op.definition.elementwise) and not x.dtype.is_floating_point:
        return {axis for operand in x.op.operands for axis in _varying_axes(operand)}
    return {axis for axis in range(-x.rank, 0) if x.shape[axis] != 1}


@_rule("gather", "gather_elements")
def _gather(op: Op, x: Operand, indices: Operand) -> Iterator[Sign]:
    _expect(not indices.signs)
    axis, is_whole_slices = op["axis"], op.kind == "gather"
    added = indices.value.rank if is_whole_slices else 1
    order = [*range(axis), *[None] * added, *range(axis + 1, x.value.rank)]
    position = _only_position(indices.value, x.value.shape[axis])
    for sign in x.signs:
        picked = sign.moved(lambda index: index.sliced(axis, position or 0, 0).permuted(order))
        if position is None and sign.varies_along(axis):
            end = axis + added if is_whole_slices else op.result.rank
            axes = {end + one for one in _varying_axes(indices.value)}
            picked = _renumbered(op, x, sign, axes.union(filter(picked.varies_along, range(op.result.rank))))
        yield picked


@_rule("scatter_elements", "scatter_nd")
def _scatter(op: Op, x: Operand, indices: Operand, updates: Operand) -> Signs:
    """Keep the signs if what is written carries those of what it replaces, as in `U[:, -1] *= d`."""
    _expect(not indices.signs and op.attributes.get("reduction", "none") in ("none", "add"))
    if updates.is_zero:
        return x.signs
    _expect(op.kind == "scatter_elements" or indices.value.shape[1:] == (1,))
    axis = op.attributes.get("axis", 0)
    position = _only_position(indices.value, x.value.shape[axis])
    _expect(position is not None or not any(sign.varies_along(axis) for sign in x.signs))
    _expect(broadcast(_sliced(x.signs, axis, position or 0, 0), updates.value.shape) == updates.signs)
    return x.signs
