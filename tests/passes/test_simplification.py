import pytest
import torch

from tests.helpers.ir import origin_names, transformed
from tests.helpers.parity import assert_matches
from tracemark.passes.pipeline import COMMON_SUBEXPRESSIONS


def test_a_merged_op_keeps_both_origins():
    text = """
    def main(x: float32[4]):
        first = mul(x, 2.0)
        second = mul(x, 2.0)
        negative_zero = mul(x, -0.0)
        zero = mul(x, 0.0)
        return {"a": first, "b": second, "c": negative_zero, "d": zero}
    """
    products = [op for op in transformed(text, COMMON_SUBEXPRESSIONS).graphs()[0] if op.kind == "mul"]
    assert list(map(origin_names, products)) == [{"first", "second"}, {"negative_zero"}, {"zero"}]


@pytest.mark.parametrize("shape", [(4,), (1, 1, 4)])
def test_prelu_keeps_the_broadcast_of_its_input(shape):
    slope = torch.rand(3)
    assert_matches(lambda x: torch.prelu(x.expand(2, 3, 4), slope), (torch.randn(shape),))
