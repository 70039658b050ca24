import pytest
import torch
from torch import inf, nan

import tracemark
from tests.helpers.parity import Function, assert_matches, convert
from tracemark.runtime import Model

EXTREME = torch.tensor([[1, nan, 2, nan, 1], [nan] * 5, [3, inf, -inf, inf, 0], [2, 0, 2, -0.0, 2]])


def test_sorts_are_stable_and_put_nan_last():
    def sorts(x):
        return x.sort(stable=True), x.sort(dim=0, descending=True, stable=True), x.argsort(0), x.msort()

    trials = [EXTREME, torch.randint(3, (3, 200)).float(), torch.ones(1, 1), torch.ones(0, 2), torch.ones(2, 0)]
    assert_matches(sorts, *[(x,) for x in trials], dynamic=[(0, 1)])


def test_selection_by_rank():
    def select(x):
        return x.topk(2), x.topk(x.shape[1] - 1, largest=False), x.kthvalue(2), x.kthvalue(1, 0, keepdim=True)

    assert_matches(select, *[(torch.randn(shape),) for shape in ((3, 5), (1, 3), (2, 40))], dynamic=[(0, 1)])


def test_selecting_nothing():
    assert_matches(lambda x: (x.topk(0), x[:0].sort(0)), (torch.randn(2, 3),))


def test_integers_give_values_but_no_arbitrary_indices():
    x = torch.randint(3, (40,))
    assert_matches(lambda x: (x.topk(2).values, x.kthvalue(7).values, x.mode().values), (x,))
    with pytest.raises(tracemark.ConversionError, match="among equal values"):
        convert(lambda x: x.topk(2).indices, (x,))


@pytest.mark.filterwarnings("ignore:.*among equal values")
def test_medians_and_modes():
    def middles(x):
        return x.median(), x.nanmedian(), x.median(1), x.nanmedian(1, keepdim=True), x.nan_to_num().mode(1)

    trials = [EXTREME, torch.randint(3, (9, 8)).float(), torch.ones(1, 1), torch.ones(0, 2)]
    assert_matches(middles, *[(x,) for x in trials], dynamic=[(0, 1)])


def test_quantiles():
    def quantiles(x, q):
        kinds = ("linear", "lower", "higher", "nearest", "midpoint")
        along_rows = [f(x, q, 1, interpolation=kind) for kind in kinds for f in (torch.quantile, torch.nanquantile)]
        return along_rows, x.quantile(0.3), x.nanquantile(q, 0, keepdim=True)

    q = torch.tensor([0, 0.375, 0.5, 1])
    assert_matches(quantiles, (EXTREME, q), (torch.randn(2, 8), q), (torch.randn(1, 1), q[1:2]), dynamic=[(0, 1), (0,)])


@pytest.mark.parametrize("dynamic", [None, [(0,), (0,)]])
def test_searches(dynamic):
    def search(edges, x):
        rows = torch.searchsorted(torch.stack([edges, edges + 1]), torch.stack([x, x]), side="right")
        reversed_ = torch.searchsorted(edges.flip(0), x, sorter=torch.arange(edges.shape[0]).flip(0))
        return rows, reversed_, torch.bucketize(x, edges, out_int32=True), torch.isin(x, edges, invert=True)

    x = torch.tensor([-inf, -2, 0, 1, 2, 3, 8, inf, nan])
    others = [[], [1], [1, 2, nan], range(64)] if dynamic else []
    trials = [(torch.tensor(edges, dtype=torch.float32), x) for edges in ([0, 1, 1, 3], *others)]
    assert_matches(search, *trials, dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_unique_values_and_runs(dtype):
    def distinct(x):
        everything = {"return_inverse": True, "return_counts": True}
        return [f(x, dim=dim, **everything) for f in (torch.unique, torch.unique_consecutive) for dim in (None, 0, -1)]

    trials = [torch.randint(-1, 2, shape) for shape in ((12, 2), (2, 12), (1, 1))] + [torch.ones(3, 3)]
    assert_matches(distinct, *[(x.to(dtype),) for x in trials], dynamic=[(0, 1)])


def test_every_nan_is_unique():
    def distinct(x):
        return x.unique(return_counts=True), x.unique_consecutive(return_inverse=True)

    assert_matches(distinct, (EXTREME.flatten(),), (torch.ones(0),), dynamic=[(0,)])


def test_runs_along_the_last_axis_are_refused_only_where_the_export_is_wrong():
    model, x = Function(lambda x: x.unique_consecutive(dim=-1)), torch.tensor([[1, 1, 2], [3, 3, 3]])
    assert_matches(model, (x,))
    with pytest.raises(tracemark.ConversionError, match="or a positive dim"):
        tracemark.Converter().add_exported_program(torch.export.export(model, (x,))).convert()


def test_counts(tmp_path):
    def count(x, weights):
        return x.bincount(), x.bincount(weights, minlength=6).float()

    trials = [(torch.randint(top, (n,)), torch.randn(n)) for top, n in ((4, 9), (30, 5), (1, 1), (1, 0))]
    program = assert_matches(count, *trials[:-1], dynamic=[(0,), (0,)])
    assert_matches(torch.bincount, *[trial[:1] for trial in trials], dynamic=[(0,)])
    program.save_asset(tmp_path / "m.tmk")
    with pytest.raises(tracemark.ExecutionError, match="with weights needs at least one value"):
        Model.open(tmp_path / "m.tmk").run(*trials[-1])


def test_histograms():
    def histograms(x):
        uneven = x.histogram(torch.tensor([-1, 0, 0.5, 2]), weight=x.abs())
        return x.histc(4), x.histc(5, -1, 1), x.histogram(4), x.histogram(4, range=(-1, 1), density=True), uneven

    on_edges = torch.tensor([-1, -0.5, 0, 0.5, 1, 2, 3])
    assert_matches(histograms, (on_edges,), (torch.randn(7),), (torch.ones(7),))


def test_histograms_of_points():
    assert_matches(lambda x: torch.histogramdd(x, [2, 3], density=True), (torch.randn(20, 2),))


def test_segments():
    def segments(x, lengths):
        kinds = ("sum", "mean", "prod", "max", "min")
        return [torch.segment_reduce(x, kind, lengths=lengths, initial=start) for kind in kinds for start in (None, 2)]

    assert_matches(segments, (EXTREME.T.contiguous(), torch.tensor([2, 0, 3])))
