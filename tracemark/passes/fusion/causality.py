"""Proves from how a mask is built that it hides from each query the keys that came after it."""

import math
from dataclasses import dataclass

import torch

from tracemark.ir import Dim, Value, dims
from tracemark.ir.matching import producer, uniform

_DEEPEST_PROOF = 12
_SWAMPING_FILL = -1e30
_LARGEST_BIAS = 1e20


def is_causal(mask: Value) -> bool:
    """The queries are the last of the keys. If so, leaving out the later keys changes no result."""
    queries, keys = mask.shape[2:]
    return _hides(mask, keys - queries, _DEEPEST_PROOF) or _swamps(mask, keys - queries)


def _hides(mask: Value, past: Dim, depth: int, hidden_when: bool = False) -> bool:
    """Whether it is -inf, or `hidden_when` for a bool, wherever the key's position is above the query's plus `past`."""
    op = _beneath_broadcasts(mask).op
    if (reach := _reach(mask, hidden_when)) is not None:
        return dims.at_most(reach, past)
    if op is None or not depth:
        return False
    if op.kind == "logical_not":
        return _hides(op.operands[0], past, depth - 1, not hidden_when)
    if op.kind == ("logical_or" if hidden_when else "logical_and") or (op.kind == "add" and mask.dtype != torch.bool):
        return any(_hides(operand, past, depth - 1, hidden_when) for operand in op.operands)
    if op.kind != "where":
        return False
    condition, *sides = op.operands
    fill = hidden_when if mask.dtype == torch.bool else -math.inf
    filled = [uniform(side) == fill for side in sides]
    return any(
        filled[side]
        and (_hides(condition, past, depth - 1, side == 0) or _hides(sides[1 - side], past, depth - 1, hidden_when))
        for side in (0, 1)
    )


def _swamps(mask: Value, past: Dim) -> bool:
    """A finite fill hides nothing from a query that sees only the fill, so every query must be known to see itself."""
    if not (choice := producer(_beneath_broadcasts(mask), "where")):
        return False
    for side in (1, 2):
        fill = uniform(choice.operands[side])
        if isinstance(fill, float) and fill <= _SWAMPING_FILL and _reach(choice.operands[0], side == 1) == past:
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


def _reach(mask: Value, hidden_when: bool) -> Dim | None:
    """`n` when the mask shows exactly the columns up to `row + n`."""
    comparison = producer(_beneath_broadcasts(mask), "less", "less_equal")
    left, right = (_affine(one, _DEEPEST_PROOF) for one in comparison.operands) if comparison else (None, None)
    if not comparison or not left or not right:
        return None
    # A position is shown where `gap` is below 0, or at it too unless the comparison is strict.
    gap = right.plus(left, -1) if hidden_when else left.plus(right, -1)
    is_strict = (comparison.kind == "less") != hidden_when
    return -gap.offset - is_strict if (gap.per_row, gap.per_column) == (-1, 1) else None


def _affine(value: Value, depth: int) -> _Affine | None:
    value = _beneath_broadcasts(value)
    if value.dtype != torch.int64 or value.op is None or not depth:
        return None
    if isinstance(number := uniform(value), int):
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
    if value.shape[-1:] == op.operands[0].shape:
        return line
    return _Affine(line.per_column, 0, line.offset) if value.shape[-2:] == (*op.operands[0].shape, 1) else None
