"""Checks that boxes cover a shape exactly once, in time and memory that depend only on how many there are."""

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
    waiting = sorted(boxes, key=lambda box: -box[0][axis])
    starts = {offsets[axis] for offsets, _ in boxes}
    cuts = {0, *starts, *(offsets[axis] + sizes[axis] for offsets, sizes in boxes)} - {shape[axis]}
    slab: list[Box] = []
    for cut in sorted(cuts):
        slab = [box for box in slab if box[0][axis] + box[1][axis] > cut]
        while waiting and waiting[-1][0][axis] == cut:
            slab.append(waiting.pop())
        if fault := _sweep(shape, slab, (*position, cut)):
            return fault
    return None
