"""Op definitions by family. Importing this package registers them all."""

from tracemark.ir.ops import (  # noqa: F401
    activations,
    attention,
    attention_kernels,
    complex_numbers,
    control_flow,
    creation,
    deform_conv,
    detection,
    elementwise,
    foreign,
    grid_sample,
    indexing,
    layout,
    normalization,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    resampling,
)
