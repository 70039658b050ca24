"""A tensor as the chunks that it was saved in. Slicing and joining only rearrange the chunks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from tracemark.checkpoints.blocks import Block, Piece, Sizes
from tracemark.errors import ArtifactError
from tracemark.ir.constants import empty_tensor, same_bytes

Box = tuple[Sizes, Sizes]
"""The offsets and sizes of a rectangular part of a tensor. None of the sizes is 0."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """A rectangular part of a tensor, and the stored pieces that each hold a copy of it."""

    offsets: Sizes
    sizes: Sizes
    replicas: tuple[Piece, ...]
    start: Sizes
    """The index in the piece at which the chunk begins."""
    axes: Sizes
    """The piece's axis for each axis of the chunk."""

    @staticmethod
    def of(offsets: Sizes, sizes: Sizes, *replicas: Piece) -> "Chunk":
        return Chunk(offsets, sizes, replicas, (0,) * len(sizes), tuple(range(len(sizes))))

    def clipped(self, axis: int, first: int, stop: int) -> "Chunk":
        """Return the part from `first` up to `stop` along an axis, with its offset counted from `first`."""
        low, high = max(first, self.offsets[axis]), min(stop, self.offsets[axis] + self.sizes[axis])
        inner = self.axes[axis]
        return replace(
            self,
            offsets=_with(self.offsets, axis, low - first),
            sizes=_with(self.sizes, axis, max(high - low, 0)),
            start=_with(self.start, inner, self.start[inner] + low - self.offsets[axis]),
        )

    def read_into(self, whole: torch.Tensor, key: str) -> None:
        target = whole[tuple(slice(low, low + size) for low, size in zip(self.offsets, self.sizes, strict=True))]
        first, *others = (piece.locate().window(self.start, self.axes, self.sizes) for piece in self.replicas)
        first.read_into(target)
        for other in others:
            other.read_into(again := empty_tensor(self.sizes, whole.dtype))
            if not same_bytes(target, again):
                raise ArtifactError(f"the copies of {key!r} in {first.span.name} and {other.span.name} differ")


@dataclass(frozen=True, slots=True)
class LazyTensor:
    """A tensor that is read from its chunks on demand, so a slice reads only its own. Equal ones have equal bytes."""

    dtype: torch.dtype
    shape: Sizes
    chunks: tuple[Chunk, ...]

    @staticmethod
    def whole(block: Block) -> "LazyTensor":
        chunks = (Chunk.of((0,) * len(block.shape), block.shape, block),) if block.extent else ()
        return LazyTensor(block.dtype, block.shape, chunks)

    def read(self, key: str) -> torch.Tensor:
        try:
            tensor = empty_tensor(self.shape, self.dtype)
        except (MemoryError, RuntimeError, ValueError) as error:
            raise ArtifactError(f"there is not enough memory for {key!r}, of shape {list(self.shape)}") from error
        for chunk in self.chunks:
            chunk.read_into(tensor, key)
        return tensor

    def narrow(self, axis: int, first: int, size: int) -> "LazyTensor":
        clipped = (chunk.clipped(axis, first, first + size) for chunk in self.chunks)
        return LazyTensor(self.dtype, _with(self.shape, axis, size), tuple(one for one in clipped if one.sizes[axis]))

    def row(self, index: int) -> "LazyTensor":
        chunks = self.narrow(0, index, 1).chunks
        rows = (replace(one, offsets=one.offsets[1:], sizes=one.sizes[1:], axes=one.axes[1:]) for one in chunks)
        return LazyTensor(self.dtype, self.shape[1:], tuple(rows))


def concatenated(tensors: Sequence[LazyTensor], axis: int) -> LazyTensor:
    chunks: list[Chunk] = []
    size = 0
    for tensor in tensors:
        chunks += (replace(one, offsets=_with(one.offsets, axis, one.offsets[axis] + size)) for one in tensor.chunks)
        size += tensor.shape[axis]
    return LazyTensor(tensors[0].dtype, _with(tensors[0].shape, axis, size), tuple(chunks))


def tiling_fault(shape: Sizes, boxes: Sequence[Box]) -> str | None:
    """Say how boxes fail to cover a shape exactly once, in words that follow "the shards", or return None.

    The time and memory that this takes depend only on the number of boxes.
    """
    for offsets, sizes in boxes:
        ends = zip(offsets, sizes, shape, strict=False)
        if not len(offsets) == len(sizes) == len(shape) or any(low + size > end for low, size, end in ends):
            return f"do not fit its shape {list(shape)}: one has the size {list(sizes)} at {list(offsets)}"
    return None if 0 in shape else _sweep(shape, boxes, ())


def _sweep(shape: Sizes, boxes: Sequence[Box], position: Sizes) -> str | None:
    """Check the boxes that hold `position` in the leading axes, cutting the next axis wherever one starts or ends."""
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


def _with(sizes: Sizes, axis: int, size: int) -> Sizes:
    return (*sizes[:axis], size, *sizes[axis + 1 :])
