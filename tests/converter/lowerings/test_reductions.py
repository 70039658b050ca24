import pytest
import torch
from torch import inf, nan

from tests.helpers.parity import assert_matches

EXTREME = torch.tensor([[1, nan, 2, nan], [-inf, -inf, -inf, -inf], [3, inf, -inf, inf], [2, 0, 2, 0], [0, 1, 2, nan]])
BEYOND_FLOAT64 = torch.tensor([[2**53 + 1, 2, 3], [2**62 + 1, 2**62, -7]])


def matrices(*shapes):
    return [(torch.randn(shape),) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_extremes_propagate_nan_and_prefer_the_first(dtype):
    def extremes(x):
        whole = x.amax(), x.min(), x.argmax(), x.argmin(keepdim=True)
        return whole, x.max(1), x.min(0, keepdim=True), x.amin((0, -1)), x.aminmax(dim=-1)

    trials = [*matrices((3, 4), (1, 1)), (EXTREME,), (EXTREME.repeat(9, 20),)]
    assert_matches(extremes, *[(x.to(dtype),) for (x,) in trials], dynamic=[(0, 1)])


def test_reductions_of_nothing_give_their_identities():
    def totals(x):
        positive, whole = x > 0, (x * 3).long()
        floats = x.sum(1), x.prod(1), x.mean(1), x.mean(), x.logsumexp(1), x.norm(dim=1), x.nansum(0), x.nanmean(1)
        return floats, positive.any(1), positive.all(1), positive.sum(), whole.sum((0, 1)), whole.prod(1)

    assert_matches(totals, *matrices((3, 4), (2, 0), (0, 3), (0, 0), (1, 1)), dynamic=[(0, 1)])


def test_integers_are_exact_and_wrap():
    def totals(x):
        return x.sum(), x.sum(1), x.prod(), x.prod(0), x.cumsum(1), x.cumprod(1), x.amax(1), x.sum(dtype=torch.int32)

    assert_matches(totals, (BEYOND_FLOAT64,))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16])
def test_narrow_dtypes(dtype):
    def totals(x):
        logical = x.any(0), x.all(), torch.any(x, ()), x.sum(1, dtype=torch.bool), x.count_nonzero()
        return logical, x.sum(0), x.prod(1), x.max(1), x.cumsum(0), x.cummax(1)

    assert_matches(totals, (torch.tensor([[0, 200, 200], [1, 0, 3]]).to(dtype),))


def test_tensors_without_axes():
    def totals(x):
        return x.sum(0), x.amax(-1), x.max(0), x.argmin(), x.any(0), x.var(correction=0), x.cumprod(0), x.cummin(0)

    assert_matches(totals, (torch.tensor(-2.5),))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_variances_survive_an_offset_and_too_few_samples():
    def spreads(x):
        return x.var(), x.std(1), torch.var_mean(x, 0, correction=0), torch.std_mean(x, 1, correction=2.5, keepdim=True)

    offset = torch.randn(4, 50) + 1000
    assert_matches(spreads, *matrices((3, 4), (1, 1), (2, 2)), (offset,), dynamic=[(0, 1)])


def test_norms_and_logsumexp_at_extremes():
    def norms(x):
        return x.logsumexp(1), [torch.linalg.vector_norm(x, p, 1) for p in (0, 1, 2, 3, -1, 0.5, inf, -inf)]

    large = torch.tensor([[130.0, -140.0, 95.0], [-200.0, -150.0, -300.0]])
    assert_matches(norms, *matrices((3, 4), (2, 1)), (EXTREME,), (large,), dynamic=[(0, 1)])


def test_long_sums_do_not_drift():
    assert_matches(lambda x: (x.sum(), x.mean(0), x.cumsum(0)), (torch.full((300_000, 2), 0.1),))


@pytest.mark.parametrize(("dynamic", "opset"), [([(0, 1)], 18), (None, 20), ([(0, 1)], 26)])
def test_running_totals(dynamic, opset):
    def totals(x):
        return x.cumsum(1), x.cumprod(1), x.cumprod(0), x.cummax(1), x.cummin(0), x.logcumsumexp(1)

    others = [*matrices((1, 1), (2, 17), (2, 0), (0, 2)), (torch.tensor([[0, 1e30, 1e30, 1e30]]),)] if dynamic else []
    assert_matches(totals, (EXTREME,), *others, dynamic=dynamic, opset=opset)


def test_totals_of_a_selection_that_may_be_empty():
    def totals(x):
        kept = x[x > 0]
        return kept.sum(), kept.mean(), kept.median(), kept.sort(), kept.cumsum(0), kept.unique()

    assert_matches(totals, (torch.randn(9),), (-torch.ones(9),))


def test_an_infinity_makes_the_mean_of_var_mean_nan():
    assert_matches(lambda x: torch.var_mean(x, 1), (torch.tensor([[1, torch.inf, 2], [1, 2, 4.0]]),))
