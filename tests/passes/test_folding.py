import torch

from tests.helpers.ir import assert_becomes, kinds, transformed
from tracemark.ir.constants import Recipe, Stored
from tracemark.ir.text import parse_module
from tracemark.passes.manager import PassManager
from tracemark.passes.pipeline import FOLD_WEIGHTS, SIMPLIFY

PROJECTION = """
def project(x: float32[2, 40]):
    w = constant(value=weight(float32[50, 40], "w"))
    turned = transpose(w, perm=[1, 0])
    y = matmul(x, turned)
    return {"y": y}
"""
LOOKUP = """
def look_up(ids: int64[3]):
    w = constant(value=weight(float32[50, 40], "w"))
    y = gather(w, ids, axis=0)
    return {"y": y}
"""


def test_small_constants_fold_at_once():
    before = """
    def main(x: int64[3]):
        positions = range(start=1, step=2, length=3)
        squares = mul(positions, positions)
        y = add(x, squares)
        return {"y": y}
    """
    after = """
    def main(x: int64[3]):
        squares = constant(value=tensor(int64[3], [1, 9, 25]))
        y = add(x, squares)
        return {"y": y}
    """
    assert_becomes(before, [SIMPLIFY], after)


def test_work_on_a_weight_waits_until_it_is_written():
    class Watched(Stored):
        reads = 0

        def tensor(self):
            self.reads += 1
            return super().tensor()

    data = torch.randn(50, 40)
    weight = Watched(data, "w")
    module = parse_module(PROJECTION, {"w": weight})
    PassManager().run(module, [SIMPLIFY, FOLD_WEIGHTS])
    folded = module.graphs()[0].last.operands[1].constant
    assert (kinds(module), type(folded), weight.reads) == (["matmul"], Recipe, 0)
    assert torch.equal(folded.tensor(), data.T)


def test_a_weight_tied_across_entry_points_is_not_stored_twice():
    module = transformed(PROJECTION + LOOKUP, SIMPLIFY, FOLD_WEIGHTS, weights={"w": torch.randn(50, 40)})
    assert kinds(module) == ["transpose", "matmul", "gather"]


def test_a_large_broadcast_is_not_stored():
    text = """
    def main():
        one = constant(value=tensor(float32[()], [1.0]))
        y = expand(one, shape=[1000, 1000])
        return {"y": y}
    """
    assert kinds(transformed(text, SIMPLIFY, FOLD_WEIGHTS)) == ["expand"]


def test_constants_are_equal_by_their_bytes():
    data = torch.randn(100, 100)
    nearly = data.clone()
    nearly[37, 41] += 1
    assert len({Stored(data), Stored(data.clone()), Stored(data.T.contiguous().T)}) == 1
    assert len({Stored(data), Stored(nearly), Stored(data.T), Stored(data.flatten())}) == 4
    assert Stored(torch.tensor(0.0)) != Stored(torch.tensor(-0.0))
    assert Stored(torch.tensor(torch.nan)) == Stored(torch.tensor(torch.nan))
