"""`unique_consecutive` along an axis that is counted from the end, for which tracing would record a wrong shape."""

from typing import Any

import torch
from torch import Tensor

from tracemark.converter.capture.substitutes.table import substitutes


@substitutes(torch.unique_consecutive, Tensor.unique_consecutive)
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    if dim != -1 or input.ndim == 0:
        return NotImplemented
    return torch.unique_consecutive(
        input, return_inverse=return_inverse, return_counts=return_counts, dim=input.ndim - 1
    )
