import pytest
import torch

from tests.helpers.parity import arrays, assert_same, convert
from tracemark.ir import interpreter
from tracemark.passes.manager import PassManager
from tracemark.passes.pipeline import NARROW_FLOAT64


@pytest.mark.parametrize(
    "model",
    [
        lambda x: (x.double() / 3).cumsum(0),
        lambda x: torch.cond(x.sum() > 0, lambda one: one.double().exp(), lambda one: one.double().sin(), (x,)),
        lambda x: x.double().masked_fill(x > 0, torch.finfo(torch.float64).min).softmax(1),
        lambda x: torch.linalg.svdvals(x),
        lambda x: torch.igamma(x.abs() * 9, x.T.abs() * 9),
        lambda x: torch.polygamma(2, x.abs()),
    ],
)
def test_nothing_stays_wide_and_results_stay_close(model):
    x = torch.randn(4, 4)
    x[0] = x[0].abs()
    module = convert(model, (x,))._module
    PassManager().run(module, [NARROW_FLOAT64])
    (graph,) = module.graphs()
    assert torch.float64 not in {result.dtype for op in graph.walk() for result in op.results}
    assert_same(arrays(interpreter.run(graph, [x])), arrays(model(x).float()), rtol=1e-3, atol=1e-4)
