"""The dtypes that a signature may name."""

import math

import numpy as np

from tracemark.signatures.signature import TensorSpec

_NUMPY_DTYPES = map(np.dtype, (*np.typecodes["AllInteger"], *np.typecodes["AllFloat"], bool))
ITEM_SIZES = {dtype.name: dtype.itemsize for dtype in _NUMPY_DTYPES} | {"bfloat16": 2, "float8_e4m3fn": 1}

_MOST_ELEMENTS = 2**56


def stored_bytes(spec: TensorSpec) -> int | None:
    """None unless a tensor can have exactly this dtype and shape."""
    sizes = [size for size in spec.shape if isinstance(size, int) and size >= 0]
    if spec.dtype not in ITEM_SIZES or len(sizes) < len(spec.shape) or math.prod(filter(None, sizes)) > _MOST_ELEMENTS:
        return None
    return ITEM_SIZES[spec.dtype] * math.prod(sizes)
