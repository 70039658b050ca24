from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op, Shape


@emits("resize")
def resize(w: NodeWriter, op: Op, x: str, *, sizes: Shape, mode: str, align_corners: bool) -> str:
    coordinates = "align_corners" if align_corners else "half_pixel"
    return w.node("Resize", x, "", "", w.ints(op.result.shape), mode=mode, coordinate_transformation_mode=coordinates)
