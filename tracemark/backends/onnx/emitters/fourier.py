"""The Fourier transform."""

from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op

_AXIS_IS_AN_INPUT = 20


@emits("dft")
def dft(w: NodeWriter, op: Op, x: str, *, axis: int, onesided: bool) -> str:
    if w.opset < _AXIS_IS_AN_INPUT:
        return w.node("DFT", x, axis=axis, onesided=int(onesided))
    return w.node("DFT", x, "", w.scalar(axis), onesided=int(onesided))
