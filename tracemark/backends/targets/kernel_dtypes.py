"""Lists the dtypes that ONNX Runtime's CPU provider has had for each op since 1.24. Standard files keep to them."""

import torch

# float16 is listed wherever float32 is: the runtime widens it by itself on a CPU, and other devices have the kernels.
_FLOAT = frozenset({torch.float16, torch.float32})
_FLOATS = _FLOAT | {torch.float64}
_WIDE_NUMBERS = _FLOATS | {torch.int32, torch.int64}
_MOST_NUMBERS = _WIDE_NUMBERS | {torch.int8, torch.uint8}
_NUMBERS = _MOST_NUMBERS | {torch.int16}

_KINDS = {
    _FLOATS - {torch.float16}: "dft",
    _FLOATS | {torch.int64}: "reduce_sum reduce_mean reduce_prod",
    _FLOAT: "erf tan asin acos atan sinh cosh asinh acosh atanh gelu conv resize",
    _FLOATS: "exp log sqrt reciprocal sigmoid floor ceil round sin cos tanh pow fmod is_nan clip softmax log_softmax "
    "linear layer_norm rms_norm batch_norm nan_marks deform_conv",
    _FLOATS | {torch.int8, torch.int32}: "relu",
    _WIDE_NUMBERS: "matmul cumsum cumprod top_k",
    _WIDE_NUMBERS | {torch.uint8}: "where",
    _MOST_NUMBERS: "minimum maximum reduce_max reduce_min argmax argmin",
    _MOST_NUMBERS | {torch.bool}: "pad border_pad",
    _NUMBERS - {torch.uint8}: "neg",
    _NUMBERS: "add sub mul div abs less less_equal",
    _NUMBERS | {torch.bool}: "equal expand",
}

KERNEL_DTYPES = {kind: dtypes for dtypes, kinds in _KINDS.items() for kind in kinds.split()}
KERNEL_DTYPES |= dict.fromkeys(("conv_transpose", "max_pool", "avg_pool", "repeat_pixels"), _FLOAT)
KERNEL_DTYPES |= dict.fromkeys(("instance_norm", "grid_sample", "recurrent", "rotary_embedding"), _FLOAT)
KERNEL_DTYPES |= dict.fromkeys(("leaky_relu", "elu", "hard_sigmoid", "softplus", "prelu"), _FLOAT)
KERNEL_DTYPES |= dict.fromkeys(("quantize", "dequantize"), _FLOAT)

BFLOAT16_OPSET = 22
"""The first opset in which nearly every operator takes bfloat16."""
BFLOAT16_KINDS = frozenset(KERNEL_DTYPES) - {"dft", "top_k"}
