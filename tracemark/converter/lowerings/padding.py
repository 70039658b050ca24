"""Padding in every mode. A negative amount crops."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.importer.promotion import Scalar, as_tensor
from tracemark.ir import Dim, Shape, Value, dims


def _by_axis(x: Value, amounts: Sequence[Dim]) -> tuple[Shape, Shape]:
    """Return the amounts before and after each axis. torch lists them in pairs, from the last axis backwards."""
    untouched = (0,) * (x.rank - len(amounts) // 2)
    return (*untouched, *reversed(amounts[::2])), (*untouched, *reversed(amounts[1::2]))


def _pad_then_crop(b: LoweringBuilder, x: Value, amounts: Sequence[Dim], grow: Callable[..., Value]) -> Value:
    """Pad by the positive amounts, and only then crop, because one side may mirror elements that the other crops."""
    before, after = _by_axis(x, [dims.maximum(amount, 0) for amount in amounts])
    padded = grow(before=before, after=after) if any(amount != 0 for amount in before + after) else x
    for axis, (size, first, last) in enumerate(zip(x.shape, *_by_axis(x, amounts), strict=True)):
        start = dims.maximum(-first, 0)
        padded = b.slice(padded, axis, start, start + first + size + last)
    return padded


@lowers("aten.constant_pad_nd")
def constant_pad(b: LoweringBuilder, x: Value, amounts: Sequence[Dim], fill: Scalar) -> Value:
    for size, first, last in zip(x.shape, *_by_axis(x, amounts), strict=True):
        b.ensure_at_most(dims.maximum(-first, 0) + dims.maximum(-last, 0), size)
    return _pad_then_crop(b, x, amounts, partial(b.pad, x, as_tensor(b, fill, x.dtype)))


def _border_pad(mode: str, b: LoweringBuilder, x: Value, amounts: Sequence[Dim]) -> Value:
    b.ensure_at_most(1, x.shape[-len(amounts) // 2 - 1])
    padded = _pad_then_crop(b, x, amounts, partial(b.border_pad, x, mode=mode))
    # Eager asks only that one of the padded axes is left with an element.
    b.ensure_at_most(1, reduce(dims.maximum, padded.shape[-len(amounts) // 2 :]))
    return padded


for _rank in (1, 2, 3):
    lowers(f"aten.reflection_pad{_rank}d")(partial(_border_pad, "reflect"))
    lowers(f"aten.replication_pad{_rank}d")(partial(_border_pad, "replicate"))


@lowers("aten._pad_circular")
def circular_pad(b: LoweringBuilder, x: Value, amounts: Sequence[Dim]) -> Value:
    # Unlike the other modes, this one crops first, and wraps around what is left.
    for axis, (before, after) in enumerate(zip(*_by_axis(x, amounts), strict=True)):
        if before == after == 0:
            continue
        kept = b.slice(x, axis, dims.maximum(-before, 0), x.shape[axis] - dims.maximum(-after, 0))
        size, head, tail = kept.shape[axis], dims.maximum(before, 0), dims.maximum(after, 0)
        b.ensure_at_most(dims.maximum(head, tail), size)
        wrapped = b.concat([b.slice(kept, axis, size - head, size), kept, b.slice(kept, axis, 0, tail)], axis)
        x = b.reshape(wrapped, x.type.with_axis(axis, before + x.shape[axis] + after).shape)
    return x


@lowers("aten.pad")
def pad(b: LoweringBuilder, x: Value, amounts: Sequence[Dim], mode: str, fill: Scalar | None) -> Value:
    if mode == "constant":
        return constant_pad(b, x, amounts, 0 if fill is None else fill)
    return circular_pad(b, x, amounts) if mode == "circular" else _border_pad(mode, b, x, amounts)
