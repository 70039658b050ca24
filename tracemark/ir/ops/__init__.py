"""Op definitions by family. Importing this package registers them all."""

from tracemark.ir.ops import (  # noqa: F401
    activations,
    attention,
    attention_kernels,
    complex_numbers,
    control_flow,
    convolution,
    creation,
    elementwise,
    foreign,
    fourier,
    grid_sample,
    indexing,
    layout,
    matmul,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
)
