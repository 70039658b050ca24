"""The dtypes that ONNX Runtime's CPU provider computes each op in. Standard files keep to them too, so they run."""

import torch

# float16 is listed wherever float32 is: the runtime widens it by itself on a CPU, and other devices have the kernels.
FLOAT = frozenset({torch.float16, torch.float32})
FLOATS = FLOAT | {torch.float64}
WIDE_NUMBERS = FLOATS | {torch.int32, torch.int64}
MOST_NUMBERS = WIDE_NUMBERS | {torch.int8, torch.uint8}
NUMBERS = MOST_NUMBERS | {torch.int16}

_KINDS = {
    FLOATS - {torch.float16}: "dft",
    FLOATS | {torch.int64}: "reduce_sum reduce_mean reduce_prod",
    FLOAT: "erf tan asin acos atan sinh cosh asinh acosh atanh gelu conv resize",
    FLOATS: "exp log sqrt reciprocal sigmoid floor ceil round sin cos tanh pow fmod is_nan clip softmax log_softmax "
    "linear layer_norm rms_norm batch_norm nan_marks",
    FLOATS | {torch.int8, torch.int32}: "relu",
    WIDE_NUMBERS: "matmul cumsum cumprod",
    MOST_NUMBERS: "where minimum maximum reduce_max reduce_min argmax argmin top_k",
    MOST_NUMBERS | {torch.bool}: "pad border_pad",
    NUMBERS - {torch.uint8}: "neg",
    NUMBERS: "add sub mul div abs less less_equal",
    NUMBERS | {torch.bool}: "equal expand",
}

KERNEL_DTYPES = {kind: dtypes for dtypes, kinds in _KINDS.items() for kind in kinds.split()}
KERNEL_DTYPES |= dict.fromkeys(("conv_transpose", "max_pool", "avg_pool", "repeat_pixels"), FLOAT)
KERNEL_DTYPES |= dict.fromkeys(("instance_norm", "grid_sample", "recurrent", "rotary_embedding"), FLOAT)
KERNEL_DTYPES |= dict.fromkeys(("leaky_relu", "elu", "hard_sigmoid", "softplus", "prelu"), FLOAT)
KERNEL_DTYPES |= dict.fromkeys(("quantize", "dequantize"), FLOAT)

BFLOAT16_OPSET = 22
"""The first in which nearly every operator takes bfloat16."""
BFLOAT16_KINDS = frozenset(KERNEL_DTYPES) - {"dft", "top_k"}
