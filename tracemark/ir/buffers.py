"""The memory that weights pass through on their way to a file."""

import math
from collections.abc import Sequence

import numpy as np
import torch

_LARGE_BYTES = 1 << 22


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
        # Into a contiguous tensor, torch transposes a matrix block by block.
        flat = fresh(flat.shape, flat.dtype).copy_(flat)
    # With one element or none, a contiguous tensor can still have a stride that `view` refuses.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Bytes, not numbers: 0.0 is not -0.0, and a NaN is itself."""
    return (a.dtype, a.shape) == (b.dtype, b.shape) and bytes_of(a).equal(bytes_of(b))
