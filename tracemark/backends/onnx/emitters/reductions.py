from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op

_ALONG_AXIS = {"argmax": "ArgMax", "argmin": "ArgMin", "softmax": "Softmax", "log_softmax": "LogSoftmax"}


@emits("reduce_sum", "reduce_mean", "reduce_prod", "reduce_max", "reduce_min")
def reduce(w: NodeWriter, op: Op, x: str, *, axes: tuple[int, ...]) -> str:
    return w.node(op.kind.title().replace("_", ""), x, w.ints(axes))


@emits(*_ALONG_AXIS)
def along_axis(w: NodeWriter, op: Op, x: str, *, axis: int) -> str:
    return w.node(_ALONG_AXIS[op.kind], x, axis=axis)


@emits("cumsum")
def cumsum(w: NodeWriter, op: Op, x: str, *, axis: int) -> str:
    return w.node("CumSum", x, w.scalar(axis))
