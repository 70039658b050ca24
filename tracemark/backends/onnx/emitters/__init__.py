"""The ONNX form of each op, by family. Importing this package registers them all."""

from tracemark.backends.onnx.emitters import (  # noqa: F401
    attention,
    cached_attention,
    control_flow,
    detection,
    elementwise,
    foreign,
    kernels,
    layers,
    layout,
    quantization,
    random,
    recurrent,
    reductions,
    resizing,
)
