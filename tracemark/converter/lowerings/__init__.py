"""Lowerings of torch operators, by family. Importing this package registers them all."""

from tracemark.converter.lowerings import (
    activations,
    arithmetic,
    attention,
    control_flow,
    convolution,
    copies,
    creation,
    indexing,
    joining,
    matmul,
    normalization,
    pooling,
    python_numbers,
    reductions,
    resize,
    views,
)

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "control_flow",
    "convolution",
    "copies",
    "creation",
    "indexing",
    "joining",
    "matmul",
    "normalization",
    "pooling",
    "python_numbers",
    "reductions",
    "resize",
    "views",
]
