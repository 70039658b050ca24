"""Proves, from how an attention's mask is built, which keys it hides. The queries are the last keys."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tracemark.ir import Dim, Op, Value, dims
from tracemark.ir.matching import producer, uniform_number

_DEEPEST_PROOF = 12
_SWAMPING_FILL = -1e30
_LARGEST_BIAS = 1e20


def is_causal(attention: Op) -> bool:
    """Return whether leaving out the keys after each query changes no result."""
    if attention.operands[0].shape[2] == 1:
        return True
    if (mask := _full_mask(attention)) is None:
        return False
    past, reaches = mask.shape[3] - mask.shape[2], map(_reach, _hiding_gaps(mask, _DEEPEST_PROOF))
    return any(one is not None and dims.at_most(one, past) for one in reaches) or _swamps(mask, past)


def is_only_causal(attention: Op) -> bool:
    """Return whether the mask hides the keys after each query, and changes no other score."""
    if (mask := _full_mask(attention)) is None or mask.shape[3] != attention.operands[1].shape[2]:
        return False
    test, hidden_when = mask, False
    if mask.dtype != torch.bool and (choice := producer(_beneath_broadcasts(mask), "where")):
        test, *sides = choice.operands
        hidden_when = uniform_number(sides[1]) == 0
        shown, fill = map(uniform_number, sides[::-1] if hidden_when else sides)
        if shown != 0 or not (isinstance(fill, float) and fill <= _SWAMPING_FILL):
            return False
    while negation := producer(_beneath_broadcasts(test), "logical_not"):
        test, hidden_when = negation.operands[0], not hidden_when
    gap = _gap(test, hidden_when)
    return gap is not None and _reach(gap) == mask.shape[3] - mask.shape[2]


def window_of(attention: Op) -> int | None:
    """Return `n` if a query sees no key before the `n` that end with its own."""
    if (mask := _full_mask(attention)) is None:
        return None
    rows, columns = mask.shape[2:]
    # These show the columns from `row + offset` on. A single row is row 0, whatever it is multiplied by.
    gaps = (gap for gap in _hiding_gaps(mask, _DEEPEST_PROOF) if gap.per_column == -1)
    widths = (columns - rows - gap.offset + 1 for gap in gaps if gap.per_row == 1 or rows == 1)
    return min((max(width, 1) for width in widths if isinstance(width, int)), default=None)


def _full_mask(attention: Op) -> Value | None:
    """Return the mask, if it is broadcast along neither the queries nor the keys."""
    q, _, _, *masks = attention.operands
    return next((one for one in masks if one.shape[2] == q.shape[2] and one.shape[3] != 1), None)


def _hiding_gaps(mask: Value, depth: int, hidden_when: bool = False) -> Iterator["_Affine"]:
    """Yield gaps, each of which is above 0 only where the mask is -inf, or `hidden_when` if it is bool."""
    op = _beneath_broadcasts(mask).op
    if gap := _gap(mask, hidden_when):
        yield gap
    elif op is None or not depth:
        return
    elif op.kind == "logical_not":
        yield from _hiding_gaps(op.operands[0], depth - 1, not hidden_when)
    elif op.kind == ("logical_or" if hidden_when else "logical_and") or (op.kind == "add" and mask.dtype != torch.bool):
        for operand in op.operands:
            yield from _hiding_gaps(operand, depth - 1, hidden_when)
    elif op.kind == "where":
        condition, *sides = op.operands
        fill = hidden_when if mask.dtype == torch.bool else -math.inf
        for side in (side for side in (0, 1) if uniform_number(sides[side]) == fill):
            yield from _hiding_gaps(condition, depth - 1, side == 0)
            yield from _hiding_gaps(sides[1 - side], depth - 1, hidden_when)


def _swamps(mask: Value, past: Dim) -> bool:
    """Return whether a huge negative fill hides the later keys.

    A finite fill hides nothing from a query that sees only the fill, so every query must be known to see itself.
    """
    if not (choice := producer(_beneath_broadcasts(mask), "where")):
        return False
    for side in (1, 2):
        fill, gap = uniform_number(choice.operands[side]), _gap(choice.operands[0], side == 1)
        if isinstance(fill, float) and fill <= _SWAMPING_FILL and gap and _reach(gap) == past:
            return _is_moderate(choice.operands[3 - side])
    return False


def _is_moderate(bias: Value) -> bool:
    while moved := producer(bias, "reshape", "expand", "transpose", "slice", "gather"):
        bias = moved.operands[0]
    return bias.constant is not None and bool((bias.constant.tensor().abs() < _LARGEST_BIAS).all())


def _beneath_broadcasts(value: Value) -> Value:
    while op := producer(value, "expand", "reshape"):
        if op.kind == "reshape" and op.operands[0].shape[-2:] != value.shape[-2:]:
            break
        value = op.operands[0]
    return value


@dataclass(frozen=True, slots=True)
class _Affine:
    """`per_row * row + per_column * column + offset`, by position on the last two axes."""

    per_row: int
    per_column: int
    offset: Dim

    def plus(self, other: "_Affine", sign: int) -> "_Affine":
        return _Affine(
            self.per_row + sign * other.per_row,
            self.per_column + sign * other.per_column,
            self.offset + sign * other.offset,
        )


def _reach(gap: _Affine) -> Dim | None:
    """Return `n` if the gap shows exactly the columns up to `row + n`."""
    return -gap.offset if (gap.per_row, gap.per_column) == (-1, 1) else None


def _gap(mask: Value, hidden_when: bool) -> _Affine | None:
    """Return what is above 0 exactly where the mask hides a key, if the mask compares positions."""
    comparison = producer(_beneath_broadcasts(mask), "less", "less_equal")
    left, right = (_affine(one, _DEEPEST_PROOF) for one in comparison.operands) if comparison else (None, None)
    if not comparison or not left or not right:
        return None
    hides_ties = (comparison.kind == "less") != hidden_when
    return (right.plus(left, -1) if hidden_when else left.plus(right, -1)).plus(_Affine(0, 0, int(hides_ties)), 1)


def _affine(value: Value, depth: int) -> _Affine | None:
    value = _beneath_broadcasts(value)
    if value.dtype != torch.int64 or value.op is None or not depth:
        return None
    if isinstance(number := uniform_number(value), int):
        return _Affine(0, 0, number)
    op = value.op
    if op.kind == "size":
        return _Affine(0, 0, op["value"])
    if op.kind == "range":
        # A single position is broadcast, and so does not count along with the columns.
        return _Affine(0, 0 if value.shape == (1,) else op["step"], op["start"])
    if op.kind in ("add", "sub"):
        left, right = (_affine(one, depth - 1) for one in op.operands)
        return left.plus(right, 1 if op.kind == "add" else -1) if left and right else None
    if op.kind != "reshape" or op.operands[0].rank > 1 or not (line := _affine(op.operands[0], depth - 1)):
        return None
    if op.operands[0].shape in ((), value.shape[-1:]):
        return line
    return _Affine(line.per_column, 0, line.offset) if value.shape[-2:] == (*op.operands[0].shape, 1) else None
