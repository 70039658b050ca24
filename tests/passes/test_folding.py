import torch

from tests.helpers.ir import kinds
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


def test_constants_are_equal_by_their_bytes():
    data = torch.randn(100, 100)
    nearly = data.clone()
    nearly[37, 41] += 1
    assert len({Stored(data), Stored(data.clone()), Stored(data.T.contiguous().T)}) == 1
    assert len({Stored(data), Stored(nearly), Stored(data.T), Stored(data.flatten())}) == 4
    assert Stored(torch.tensor(0.0)) != Stored(torch.tensor(-0.0))
    assert Stored(torch.tensor(torch.nan)) == Stored(torch.tensor(torch.nan))
