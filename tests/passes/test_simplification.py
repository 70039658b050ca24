import pytest
import torch

from tests.helpers.ir import assert_becomes, kinds, origin_names, transformed
from tests.helpers.parity import assert_matches
from tracemark.passes.pipeline import COMMON_SUBEXPRESSIONS, DEAD_CODE, SIMPLIFY


def test_reshapes_and_transposes_collapse():
    before = """
    @size("n")
    def main(x: float32[n, 2, 3]):
        a = transpose(x, perm=[1, 0, 2])
        b = transpose(a, perm=[1, 0, 2])
        c = reshape(b, shape=[n, 6])
        d = reshape(c, shape=[n, 1, 6])
        e = transpose(d, perm=[1, 0, 2])
        return {"y": e}
    """
    after = """
    @size("n")
    def main(x: float32[n, 2, 3]):
        y = reshape(x, shape=[1, n, 6])
        return {"y": y}
    """
    assert_becomes(before, [SIMPLIFY], after)


def test_a_size_that_may_be_one_is_not_treated_as_one():
    text = """
    @size("n")
    def main(x: float32[n, 6]):
        y = transpose(x, perm=[1, 0])
        return {"y": y}
    """
    assert_becomes(text, [SIMPLIFY], text)


def test_work_is_done_before_broadcasting():
    before = """
    @size("n")
    def main(x: float32[n, 1]):
        wide = expand(x, shape=[n, 50])
        lifted = reshape(wide, shape=[n, 1, 50])
        y = exp(lifted)
        return {"y": y}
    """
    after = """
    @size("n")
    def main(x: float32[n, 1]):
        lifted = reshape(x, shape=[n, 1, 1])
        small = exp(lifted)
        y = expand(small, shape=[n, 1, 50])
        return {"y": y}
    """
    assert_becomes(before, [SIMPLIFY], after)


@pytest.mark.parametrize(
    ("dtype", "call", "is_dropped"),
    [
        ("float32", "mul(x, 1.0)", True),
        ("float32", "sub(x, 0.0)", True),
        ("float32", "add(x, -0.0)", True),
        ("int64", "add(x, 0)", True),
        ("bool", "logical_and(x, True)", True),
        ("float32", "add(x, 0.0)", False),
        ("float32", "add(x, 1e-30)", False),
        ("float32", "sub(0.0, x)", False),
        ("float32", "div(1.0, x)", False),
        ("float32", "mul(x, 0.0)", False),
    ],
)
def test_only_exact_identities_are_dropped(dtype, call, is_dropped):
    module = transformed(f"def main(x: {dtype}[4]):\n y = {call}\n return {{'y': y}}", SIMPLIFY)
    assert (kinds(module) == []) == is_dropped


@pytest.mark.parametrize(("through", "casts"), [("float64", 0), ("float16", 2), ("int32", 2)])
def test_a_round_trip_is_dropped_only_when_it_loses_nothing(through, casts):
    text = f"def main(x: float32[4]):\n a = cast(x, dtype={through})\n y = cast(a, dtype=float32)\n return {{'y': y}}"
    assert kinds(transformed(text, SIMPLIFY)) == ["cast"] * casts


def test_a_mask_that_is_always_true_disappears():
    text = """
    @size("n")
    def main(mask: bool[n]):
        positions = range(start=0, step=1, length=n)
        valid = less_equal(0, positions)
        y = logical_and(valid, mask)
        return {"y": y}
    """
    assert kinds(transformed(text, SIMPLIFY)) == []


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


def test_dead_code_goes_but_checks_and_needed_sizes_stay():
    text = """
    @size("used")
    @size("unused")
    def main(x: bool[4]):
        dead = logical_not(x)
        also_dead = nonzero(dead, binds=[unused])
        counted = nonzero(x, binds=[used])
        true = constant(value=tensor(bool[()], [True]))
        require(true, message="kept")
        y = range(start=0, step=1, length=used)
        return {"y": y}
    """
    assert kinds(transformed(text, DEAD_CODE)) == ["nonzero", "require", "range"]


@pytest.mark.parametrize("shape", [(4,), (1, 1, 4)])
def test_prelu_keeps_the_broadcast_of_its_input(shape):
    slope = torch.rand(3)
    assert_matches(lambda x: torch.prelu(x.expand(2, 3, 4), slope), (torch.randn(shape),))
