"""Quantised ops in the forms that ONNX Runtime runs fastest."""

from collections.abc import Sequence

import torch

from tracemark.backends.onnx.emitters.quantization import has_blockwise_kernel
from tracemark.ir import Builder, Op, Rules, Value
from tracemark.ir.matching import producer
from tracemark.ir.ops.quantization import QuantizedLinear, in_integers

STANDARD_RULES = Rules()
RULES = Rules()


@STANDARD_RULES.on("dequantize")
@RULES.on("dequantize")
def make_activations_unsigned(b: Builder, op: Op) -> Value | None:
    """It would do this itself, and break the graph if it has first moved the pair across a reshape or a pool."""
    quantizer = producer(op.operands[0], "quantize")
    if not quantizer or quantizer["codes"] != torch.int8:
        return None
    codes = b.quantize(*quantizer.operands, codes=torch.uint8)
    return b.build("dequantize", codes, op.operands[1], **op.attributes).result


@RULES.on("quantized_linear")
def multiply_integers(b: Builder, op: Op) -> Value | None:
    """It fuses Q/DQ pairs only in some graphs, and otherwise multiplies floats."""
    x, codes, scales, *bias = op.operands
    if op["activations"] != "static" or codes.dtype != torch.int8:
        return None
    form = {name: value for name, value in op.attributes.items() if name != "bits"}
    return in_integers(b, x, codes, scales, bias[0] if bias else None, **form)


@STANDARD_RULES.on("quantized_linear")
def keep_nan_rows(b: Builder, op: Op) -> Value | None:
    """It fuses integer weights into a product that rounds the activations too, which turns NaN into a number."""
    if op["activations"] != "float" or op.operands[1].dtype != torch.int8:
        return None
    product = QuantizedLinear.decompose(b, *op.operands, **op.attributes)
    return b.build("add", product, b.nan_marks(op.operands[0], axes=(product.rank - 1,))).result


@RULES.on("quantized_linear")
def keep_nan_rows_without_kernel(b: Builder, op: Op) -> Value | Sequence[Value] | None:
    return None if has_blockwise_kernel(op) else keep_nan_rows(b, op)


@RULES.on("dequantize")
def expand_weight_once(b: Builder, op: Op) -> Value | None:
    """It would dequantise a weight on every run, but folds a cast and a product when it loads the model."""
    codes, scales = op.operands
    if not codes.constant or scales.rank != 1 or (codes.dtype == torch.int8 and _meets_codes(op.result)):
        return None
    per_channel = b.reshape(scales, scales.shape + (1,) * (codes.rank - op["axis"] - 1))
    weight: Value = b.mul(b.cast(codes, scales.dtype), per_channel)
    return weight


def _meets_codes(weight: Value) -> bool:
    """Whether a layer multiplies it by quantised activations, which makes the layer an integer kernel."""
    inputs = (user.operands[0] for user in weight.users if user.operands[0] is not weight)
    return any(producer(one, "dequantize") for one in inputs)
