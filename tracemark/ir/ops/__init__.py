"""Op definitions by family. Importing this package registers them all."""

from tracemark.ir.ops import (
    activations,
    attention,
    control_flow,
    convolution,
    creation,
    elementwise,
    grid_sample,
    indexing,
    layout,
    matmul,
    normalization,
    pooling,
    recurrent,
    reductions,
    resize,
)

__all__ = [
    "activations",
    "attention",
    "control_flow",
    "convolution",
    "creation",
    "elementwise",
    "grid_sample",
    "indexing",
    "layout",
    "matmul",
    "normalization",
    "pooling",
    "recurrent",
    "reductions",
    "resize",
]
