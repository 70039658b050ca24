from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op

OP_TYPES = {
    "gather": "Gather",
    "gather_elements": "GatherElements",
    "gather_nd": "GatherND",
    "scatter_elements": "ScatterElements",
    "scatter_nd": "ScatterND",
    "nonzero": "NonZero",
}


@emits(*OP_TYPES)
def direct(w: NodeWriter, op: Op, *operands: str, **attributes: int | str) -> str:
    return w.node(OP_TYPES[op.kind], *operands, **attributes)
