"""Checks that boxes cover a shape exactly once, in time and memory that depend only on how many there are."""

from bisect import bisect_left
from collections.abc import Sequence

from tracemark.checkpoints.blocks import Sizes

Box = tuple[Sizes, Sizes]
"""Offsets and sizes, none of them 0."""


def tiling_fault(shape: Sizes, boxes: Sequence[Box]) -> str | None:
    """What is wrong with the boxes, to follow "the shards"."""
    for offsets, sizes in boxes:
        ends = zip(offsets, sizes, shape, strict=False)
        if not len(offsets) == len(sizes) == len(shape) or any(low + size > end for low, size, end in ends):
            return f"do not fit its shape {list(shape)}: one has the size {list(sizes)} at {list(offsets)}"
    return None if 0 in shape else _sweep(shape, boxes, ())


def _sweep(shape: Sizes, boxes: Sequence[Box], position: Sizes) -> str | None:
    """The boxes are those that hold `position` in the leading axes. Cut the next axis wherever one starts or ends."""
    axis = len(position)
    if not boxes or axis == len(shape):
        index = [*position, *[0] * (len(shape) - axis)]
        return None if len(boxes) == 1 else f"overlap at {index}" if boxes else f"leave a gap at {index}"
    ranges = [(offsets[axis], offsets[axis] + sizes[axis]) for offsets, sizes in boxes]
    cuts = sorted({0, shape[axis]}.union(*ranges))
    slabs: list[list[Box]] = [[] for _ in cuts[1:]]
    for box, (low, high) in zip(boxes, ranges, strict=True):
        for slab in slabs[bisect_left(cuts, low) : bisect_left(cuts, high)]:
            slab.append(box)
    faults = (_sweep(shape, slab, (*position, cut)) for cut, slab in zip(cuts, slabs, strict=False))
    return next(filter(None, faults), None)
