"""The ONNX form of each op, by family. Importing this package registers them all."""

from tracemark.backends.onnx.emitters import (
    control_flow,
    convolution,
    creation,
    elementwise,
    foreign,
    fourier,
    indexing,
    kernels,
    layers,
    layout,
    pooling,
    quantization,
    random,
    recurrent,
    reductions,
    resize,
)

__all__ = [
    "control_flow",
    "convolution",
    "creation",
    "elementwise",
    "foreign",
    "fourier",
    "indexing",
    "kernels",
    "layers",
    "layout",
    "pooling",
    "quantization",
    "random",
    "recurrent",
    "reductions",
    "resize",
]
