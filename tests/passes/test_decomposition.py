import pytest
import torch

from tests.helpers.ir import kinds, origin_names, transformed
from tracemark import ConversionError
from tracemark.backends.targets.onnx import onnx_target
from tracemark.ir import Rules
from tracemark.passes.pipeline import lowering_passes
from tracemark.passes.target import Target

TEXT = """
def main(x: float32[2, 4], w: float32[4]):
    normal = rms_norm(x, w, epsilon=1e-06)
    active = gelu(normal, approximate="none")
    return {"y": active}
"""


def test_each_piece_keeps_its_composites_origin():
    graph = transformed(TEXT, *lowering_passes(onnx_target("standard", 18))).graphs()[0]
    pieces = {op.kind: op for op in graph}
    assert (origin_names(pieces["reduce_mean"]), origin_names(pieces["erf"])) == ({"normal"}, {"active"})
    assert pieces["erf"].passes == ("decompose",)


def test_a_missing_kernel_is_made_up_for_by_widening_but_never_by_narrowing():
    passes = lowering_passes(Target("narrow", 20, {}, {"neg": {torch.int32}}, Rules()))
    text = "def main(x: {}[4]):\n y = neg(x)\n return {{'y': y}}"
    assert kinds(transformed(text.format("int8"), *passes)) == ["cast", "neg", "cast"]
    with pytest.raises(ConversionError, match=r"(?s)(?=.*<ir>:2)(?=.*no neg kernel for int64)"):
        transformed(text.format("int64"), *passes)
