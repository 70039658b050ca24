"""The memory that weights pass through on their way to a file."""

import math
import zlib
from collections.abc import Sequence

import numpy as np
import torch

_LARGE_BYTES = 1 << 22
_MOST_SHUFFLED_BYTES = 1 << 24


def fresh(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Like `torch.empty`. NumPy asks for huge pages, which makes the first write to a large tensor far quicker."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(np.empty(nbytes, np.uint8)).view(dtype).view(shape)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The elements' bytes in row-major order: a view, if the tensor is contiguous."""
    flat = tensor.resolve_conj().resolve_neg()
    if not flat.is_contiguous():
        flat = _contiguous(flat)
    # With one element or none, a contiguous tensor can still have a stride that `view` refuses.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    is_transposed = tensor.ndim == 2 and tensor.T.is_contiguous()
    if is_transposed and tensor.dtype == torch.float32 and tensor.nbytes <= _MOST_SHUFFLED_BYTES:
        # Shuffling the channels of one channels-last pixel is a transposition, and torch's only vectorised one.
        pixel = tensor.T.reshape(1, 1, 1, -1).permute(0, 3, 1, 2)
        return torch.native_channel_shuffle(pixel, tensor.shape[1]).reshape(tensor.shape)
    # Into a contiguous tensor, torch transposes a matrix block by block, which suits one that outgrows the cache.
    return fresh(tensor.shape, tensor.dtype).copy_(tensor)


def same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Bytes, not numbers: 0.0 is not -0.0, and a NaN is itself."""
    return (a.dtype, a.shape) == (b.dtype, b.shape) and bytes_of(a).equal(bytes_of(b))


def checksum(tensor: torch.Tensor) -> int:
    """A CRC of the elements, taken in the order that they lie in memory so that a transposed tensor is not copied."""
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return zlib.crc32(bytes_of(tensor.permute(axes)).numpy().data)
