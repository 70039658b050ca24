"""Matrix products, and the composites that have one kernel."""

from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op

ONNXRUNTIME_DOMAIN = "com.microsoft"
TRANSFORMER_OPSET = 23
"""The first opset with RMS norm and rotary embedding. Before it, only ONNX Runtime has operators for them."""


@emits("matmul")
def matmul(w: NodeWriter, op: Op, a: str, b: str) -> str:
    return w.node("MatMul", a, b)


@emits("linear")
def linear(w: NodeWriter, op: Op, x: str, weight: str, *bias: str) -> str:
    if op.result.rank == 2:
        return w.node("Gemm", x, weight, *bias, transB=1)
    product = w.node("FusedMatMul", x, weight, domain=ONNXRUNTIME_DOMAIN, transB=1)
    return w.node("Add", product, *bias) if bias else product


@emits("gelu")
def gelu(w: NodeWriter, op: Op, x: str, *, approximate: str) -> str:
    return w.node("Gelu", x, approximate=approximate)


@emits("layer_norm", "rms_norm")
def trailing_norm(w: NodeWriter, op: Op, *operands: str, epsilon: float) -> str:
    rms_norm = "RMSNormalization" if w.opset >= TRANSFORMER_OPSET else "SimplifiedLayerNormalization"
    op_type = "LayerNormalization" if op.kind == "layer_norm" else rms_norm
    return w.node(op_type, *operands, axis=-op.operands[1].rank, epsilon=epsilon)


@emits("skip_rms_norm")
def skip_rms_norm(w: NodeWriter, op: Op, *operands: str, epsilon: float) -> tuple[str, str]:
    kind = "SkipSimplifiedLayerNormalization"
    normal, _, _, total = w.nodes(kind, *operands, outputs=4, domain=ONNXRUNTIME_DOMAIN, epsilon=epsilon)
    # The two between are statistics that the CPU kernel does not fill in.
    w.graph.nodes[-1].outputs = [normal, "", "", total]
    return total, normal


@emits("batch_norm")
def batch_norm(w: NodeWriter, op: Op, *operands: str, epsilon: float) -> str:
    return w.node("BatchNormalization", *operands, epsilon=epsilon)
