"""The ONNX form of each op, by family. Importing this package registers them all."""

from tracemark.backends.onnx.emitters import (
    attention,
    control_flow,
    elementwise,
    kernels,
    layers,
    layout,
    quantization,
    random,
    recurrent,
    reductions,
)

__all__ = [
    "attention",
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
