import pytest

from tracemark.debugging import OperationRecord, Origin, Position
from tracemark.debugging.attribution import main_origin, main_origins
from tracemark.debuginfo.records import metadata_entries

MASK = "arange unsqueeze ge __and__"
CALLED = f"{MASK} scaled_dot_product_attention"
BY_HAND = f"{MASK} matmul div masked_fill softmax matmul"
RMS_NORM = "pow mean add rsqrt mul mul"


def fused(kind, torch_ops, holds=()):
    """Its origins are numbered from 0, and one that starts with ~ is derived."""
    origins = tuple(
        Origin(
            f"aten.{name.lstrip('~')}.default",
            str(number),
            "",
            "",
            (),
            Position.DERIVED if "~" in name else Position.EXACT,
        )
        for number, name in enumerate(torch_ops.split())
    )
    return OperationRecord(0, kind, kind, ("result",), origins, metadata_entries({"fx_values": [list(holds)]}))


@pytest.mark.parametrize(
    ("kind", "torch_ops", "wanted"),
    [
        *(
            (kind, CALLED, "scaled_dot_product_attention")
            for kind in ("Softmax", "Add", "Mul", "Equal", "Cast", "MatMul")
        ),
        ("Transpose", f"transpose {CALLED}", "transpose"),
        ("Softmax", BY_HAND, "softmax"),
        ("Mul", BY_HAND, "div"),
        ("Add", BY_HAND, "masked_fill"),
        ("MatMul", BY_HAND, "matmul matmul"),
        ("If", BY_HAND, "matmul matmul"),
        ("If", "cond softmax", "cond softmax"),
        ("Exp", f"{MASK} softplus", "softplus"),
        ("ReduceMean", RMS_NORM, "mean"),
        ("Div", RMS_NORM, "rsqrt"),
        ("RMSNormalization", RMS_NORM, RMS_NORM),
        ("Conv", "conv2d batch_norm", "conv2d"),
        ("Mul", "~mul linear", "linear"),
    ],
)
def test_an_op_is_charged_to_what_does_its_work(kind, torch_ops, wanted):
    op = fused(kind, torch_ops)
    assert [origin.torch_op.split(".")[1] for origin in main_origins(op)] == wanted.split()
    assert main_origin(op) == main_origins(op)[0]


def test_among_equals_the_one_whose_result_it_holds_comes_first():
    op = fused("RMSNormalization", RMS_NORM, holds=["5"])
    assert main_origin(op).fx_node == "5"
    assert main_origin(fused("Add", "")) is None
