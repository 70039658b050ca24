"""The QR factorisation by Householder reflections, with LAPACK's choice of signs.

Reflection `k` is `I - scales[k] * v @ v.T`, where `v` is 1 in row `k` and continues with what is packed below it.
"""

from typing import Any

from tracemark.converter.lowering import LoweringBuilder, aten, lowers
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


def _direction(b: LoweringBuilder, rows: Value, k: Value, entries: Value) -> Any:
    return b.where(b.less(k, rows), entries, b.cast(b.equal(rows, k), entries.dtype))


def _reflected(b: LoweringBuilder, x: Value, direction: Value, scale: Value) -> Any:
    return b.sub(x, b.mul(b.mul(direction, scale), b.matmul(transposed(b, direction), x)))


@lowers(aten.geqrf)
def factor(b: LoweringBuilder, a: Value) -> tuple[Value, ...]:
    steps = dims.minimum(*a.shape[-2:])
    rows, columns, positions = row_numbers(b, a), column_numbers(b, a), b.iota(steps)

    def clear_column(b: LoweringBuilder, k: Value, packed: Value, scales: Value) -> list[Value]:
        entries = column(b, packed, k)
        head, is_below = row(b, entries, k), b.less(k, rows)
        remaining = b.where(b.less(rows, k), 0, entries)
        unit = largest_magnitude(b, remaining)
        relative = b.div(remaining, unit)
        length = b.mul(unit, b.sqrt(b.matmul(transposed(b, relative), relative)))
        is_clear = b.equal(b.reduce_sum(b.abs(b.where(is_below, entries, 0)), axes=(a.rank - 2,)), 0)
        # The image has the sign opposite to the head's, so that their difference does not cancel.
        image = b.where(is_clear, head, b.where(b.less(head, 0), length, b.neg(length)))
        gap = b.where(is_clear, 1, b.sub(head, image))
        scale = b.where(is_clear, 0, b.neg(b.div(gap, image)))
        direction = _direction(b, rows, k, b.div(entries, gap))
        finished = b.where(is_below, direction, b.where(b.equal(rows, k), image, entries))
        packed = b.where(b.less(k, columns), _reflected(b, packed, direction, scale), packed)
        return [
            b.where(b.equal(columns, k), finished, packed),
            b.where(b.equal(positions, k), b.reshape(scale, scale.shape[:-1]), scales),
        ]

    return repeat(b, steps, clear_column, a, b.full((*a.shape[:-2], steps), 0, a.dtype))


@lowers(aten.ormqr)
def multiply(
    b: LoweringBuilder, packed: Value, scales: Value, x: Value, left: bool = True, transpose: bool = False
) -> Value:
    rows, count = row_numbers(b, packed), scales.shape[-1]
    scales = b.unsqueeze(scales, -2)

    def reflect(b: LoweringBuilder, step: Value, x: Value) -> list[Value]:
        k = step if left == transpose else b.sub(count - 1, step)
        return [_reflected(b, x, _direction(b, rows, k, column(b, packed, k)), column(b, scales, k))]

    return transposed(b, repeat(b, count, reflect, transposed(b, x, not left))[0], not left)


@lowers(aten.linalg_householder_product)
def orthogonal_factor(b: LoweringBuilder, packed: Value, scales: Value) -> Value:
    return multiply(b, packed, scales, identity(b, packed))


@lowers(aten.linalg_qr)
def qr(b: LoweringBuilder, a: Value, mode: str) -> tuple[Value, Value]:
    packed, scales = factor(b, a)
    r = b.where(b.less(column_numbers(b, a), row_numbers(b, a)), 0, packed)
    if mode == "complete":
        return multiply(b, packed, scales, square_identity(b, a)), r
    count = scales.shape[-1]
    q = b.full((0,), 0, a.dtype) if mode == "r" else orthogonal_factor(b, b.slice(packed, -1, 0, count), scales)
    return q, b.slice(r, -2, 0, count)
