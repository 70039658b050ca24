"""Inputs on which some supported release of ONNX Runtime is wrong by itself. `make installs` tries the oldest."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.helpers.parity import assert_matches, convert
from tracemark import ExecutionError
from tracemark.debugging import read_debug_infos
from tracemark.runtime import Model


@pytest.mark.parametrize("descending", [False, True])
def test_nan_sorts_beyond_infinity(descending):
    x = torch.tensor([1, math.nan, math.inf, 3, -math.inf, math.nan, 2, math.inf, torch.finfo().max])

    def sort(x):
        return x.sort(stable=True, descending=descending), [x.topk(k, largest=descending)[0] for k in (1, 3, 6, 8)]

    assert_matches(sort, (torch.stack([x, x.flip(0), torch.randn(9)]),))


def test_no_rows_are_sorted():
    assert_matches(lambda x: x.topk(2), *[(torch.randn(rows, 4),) for rows in (3, 0)], dynamic=[(0,)])


def test_integers_that_differ_only_in_their_low_half_are_ordered():
    def extremes(x):
        return torch.maximum(x, x.flip(1)), x.clamp(0, 2**31), x.relu(), x.amax(1), x.amin(1), x.max(), x.amin((0, 1))

    assert_matches(extremes, *[(torch.randint(2**32, shape),) for shape in ((3, 64), (2, 999))], dynamic=[(0, 1)])


def test_all_of_nothing_is_true():
    assert_matches(lambda x: (x.all(1), x.any(1)), *[(torch.rand(2, n) < 0.8,) for n in (3, 0)], dynamic=[(1,)])


def test_products_over_nothing_are_zeros():
    def products(x):
        return -(x @ x.mT), -(x[0] @ x.mT)

    assert_matches(products, *[(torch.randn(2, 8, n),) for n in (3, 5, 0, 5, 0)], dynamic=[(2,)])


def test_nan_outlives_erf_and_a_float64_cosine_runs():
    assert_matches(lambda x: (x.erf(), x.double().cos()), (torch.tensor([math.nan, math.inf, 0.0, -0.7, 1e9]),))


def test_an_average_counts_padding_that_differs_by_side():
    def pool(x):
        return F.avg_pool2d(x, (4, 3), (3, 2), 1, ceil_mode=True), F.avg_pool2d(x, 3, 1, (1, 0))

    assert_matches(pool, (torch.randn(1, 2, 9, 6),))


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_a_division_by_zero_fails_the_call_unless_nothing_is_divided(divide, tmp_path):
    convert(divide, (torch.arange(3), torch.tensor(2)), [(0,), ()]).save_asset(tmp_path / "m.tmk")
    model = Model.open(tmp_path / "m.tmk")
    assert model.run(torch.arange(0), torch.tensor(0))["output"].shape == (0,)
    with pytest.raises(ExecutionError, match=r"failed at \S+\.py:\d+"):
        model.run(torch.arange(3), torch.tensor(0))


def test_what_cannot_meet_a_fault_gets_no_guard(tmp_path):
    def safe(x):
        return x.topk(2)[1].clamp(max=1), (x > 0).long().sort(stable=True)[1], (x > 0).any()

    convert(lambda x: safe(x.int().float()), (torch.randn(5),)).save_onnx(tmp_path / "m.onnx")
    kinds = [op.kind for op in read_debug_infos(tmp_path / "m.onnx")[0].operations]
    assert (kinds.count("TopK"), kinds.count("Where"), kinds.count("Concat")) == (2, 0, 0)
