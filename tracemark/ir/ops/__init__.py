"""Op definitions by family. Importing this package registers them all."""

from tracemark.ir.ops import (
    activations,
    attention,
    control_flow,
    convolution,
    creation,
    elementwise,
    indexing,
    layout,
    matmul,
    normalization,
    pooling,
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
    "indexing",
    "layout",
    "matmul",
    "normalization",
    "pooling",
    "reductions",
    "resize",
]
