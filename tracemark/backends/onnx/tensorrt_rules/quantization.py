"""TensorRT takes codes only as the operand of a DequantizeLinear, and scales only as constants."""

from tracemark.ir import Builder, Op, Rules, Value
from tracemark.ir.refusals import Unsupported

RULES = Rules()


def is_dynamic_int8(op: Op) -> bool:
    return op.kind == "quantized_linear" and op["activations"] in ("row", "tensor")


@RULES.on("quantized_linear")
def refuse_dynamic_scales(b: Builder, op: Op) -> None:
    if is_dynamic_int8(op):
        name = "int8-dynamic" if op["activations"] == "row" else "int8-dynamic-tensor"
        raise Unsupported(f"{name} cannot be honoured: TensorRT has no MatMulInteger; use int8, int8-static or fp8")


@RULES.on("quantized_gather")
def dequantize_first(b: Builder, op: Op) -> Value:
    indices, codes, scales = op.operands
    return b.build("gather", b.dequantize(codes, scales, axis=scales.rank - 1, bits=op["bits"]), indices, axis=0).result
