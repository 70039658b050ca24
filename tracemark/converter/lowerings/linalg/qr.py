"""The QR factorisation by Householder reflections, with LAPACK's choice of signs.

Reflection `k` is `I - scales[k] * v @ v.T`, where `v` is 1 in row `k` and continues with what is packed below it.
"""

from typing import Any

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.linalg.matrices import (
    column,
    column_numbers,
    identity,
    largest_magnitude,
    repeat,
    row,
    row_numbers,
    square_identity,
    transposed,
)
from tracemark.ir import Value, dims
from tracemark.ir.formulas.arithmetic import copysign
from tracemark.ir.formulas.terms import Term, where


def _length(b: LoweringBuilder, entries: Term) -> Term:
    unit = Term(b, largest_magnitude(b, entries.value))
    relative = entries / unit
    return unit * (relative * relative).reduce_sum(axes=(entries.value.rank - 2,)).sqrt()


def _direction(b: LoweringBuilder, k: Value, entries: Value) -> Any:
    rows = row_numbers(b, entries)
    return b.where(b.less(k, rows), entries, b.cast(b.equal(rows, k), entries.dtype))


def _reflected(b: LoweringBuilder, x: Value, direction: Value, scale: Value) -> Any:
    return b.sub(x, b.mul(b.mul(direction, scale), b.matmul(transposed(b, direction), x)))


@lowers("aten.geqrf")
def factor(b: LoweringBuilder, a: Value) -> tuple[Value, ...]:
    steps = dims.minimum(*a.shape[-2:])

    def clear_column(b: LoweringBuilder, k: Value, packed: Value, scales: Value) -> list[Value]:
        rows, columns, step = Term(b, row_numbers(b, a)), Term(b, column_numbers(b, a)), Term(b, k)
        entries = Term(b, column(b, packed, k))
        head, length = Term(b, row(b, entries.value, k)), _length(b, where(rows < step, 0, entries))
        is_clear = abs(where(rows > step, entries, 0)).reduce_sum(axes=(a.rank - 2,)).equal(0)
        # The image has the sign opposite to the head's, so that their difference does not cancel.
        image = where(is_clear, head, -copysign(length, head))
        gap = where(is_clear, 1, head - image)
        scale = where(is_clear, 0, -gap / image)
        direction = _direction(b, k, (entries / gap).value)
        finished = where(rows > step, Term(b, direction), where(rows.equal(step), image, entries))
        ahead = Term(b, _reflected(b, packed, direction, scale.value))
        return [
            where(columns > step, ahead, where(columns.equal(step), finished, Term(b, packed))).value,
            b.where(b.equal(b.iota(steps), k), b.reshape(scale.value, scale.value.shape[:-1]), scales),
        ]

    return repeat(b, steps, clear_column, a, b.full((*a.shape[:-2], steps), 0, a.dtype))


@lowers("aten.ormqr")
def multiply(
    b: LoweringBuilder, packed: Value, scales: Value, x: Value, left: bool = True, transpose: bool = False
) -> Value:
    count = scales.shape[-1]
    scales = b.unsqueeze(scales, -2)

    def reflect(b: LoweringBuilder, step: Value, x: Value) -> list[Value]:
        k = step if left == transpose else b.sub(count - 1, step)
        return [_reflected(b, x, _direction(b, k, column(b, packed, k)), column(b, scales, k))]

    return transposed(b, repeat(b, count, reflect, transposed(b, x, not left))[0], not left)


@lowers("aten.linalg_householder_product")
def orthogonal_factor(b: LoweringBuilder, packed: Value, scales: Value) -> Value:
    return multiply(b, packed, scales, identity(b, packed))


@lowers("aten.linalg_qr")
def qr(b: LoweringBuilder, a: Value, mode: str) -> tuple[Value, Value]:
    packed, scales = factor(b, a)
    r = b.where(b.less(column_numbers(b, a), row_numbers(b, a)), 0, packed)
    if mode == "complete":
        return multiply(b, packed, scales, square_identity(b, a)), r
    count = scales.shape[-1]
    q = b.full((0,), 0, a.dtype) if mode == "r" else orthogonal_factor(b, b.slice(packed, -1, 0, count), scales)
    return q, b.slice(r, -2, 0, count)
