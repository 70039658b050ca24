"""Opset 17 has no bitwise ops, no scatter of maxima, and takes a reduction's axes as an attribute."""

import math

import numpy as np
import pytest
import torch

from tests.helpers.parity import assert_matches, convert, onnx_session, run_onnx


def test_reductions_and_norms():
    def reduce(x):
        extremes = x.amax((0, 2)), x.amin(1), x.argmax(-1)
        return *extremes, x.mean(0), x.sum(1), x.prod(-1), torch.layer_norm(x, (4,)), torch.nn.functional.gelu(x)

    holed = torch.randn(1, 3, 4).index_fill(2, torch.tensor(1), math.nan)
    assert_matches(reduce, (torch.randn(2, 3, 4),), (torch.randn(5, 3, 4),), (holed,), dynamic=[(0,)], opset=17)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64])
def test_bitwise_ops(dtype):
    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min, limits.max, limits.max // 3, limits.min // 5, 0, 77], dtype=dtype)
    assert_matches(lambda x, y: (x & y, x | y, x ^ y, ~x, x & 15), (x[:, None], x), opset=17)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_scatters_of_extremes(dtype):
    def scatter(x, index, source):
        kinds = [("amax", True), ("amin", True), ("amin", False)]
        return [x.scatter_reduce(0, index, source, kind, include_self=own) for kind, own in kinds]

    def trial(places, count):
        source = 9 * torch.randn(count, 2)
        source[1:2] = math.nan if dtype.is_floating_point else 0
        return (9 * torch.randn(places, 3)).to(dtype), torch.randint(places, (count, 2)), source.to(dtype)

    assert_matches(scatter, trial(3, 8), trial(7, 40), trial(1, 1), trial(4, 0), dynamic=[(0,)] * 3, opset=17)


def test_random_numbers_are_uniform_and_independent(tmp_path):
    x = torch.zeros(100_000)
    convert(torch.rand_like, (x,)).save_onnx(tmp_path / "m.onnx", opset=17)
    session = onnx_session(tmp_path / "m.onnx")
    (first,), (second,) = (run_onnx(session, [x.numpy()]) for _ in range(2))
    for left, right in ((first[::2], first[1::2]), (first[:50_000], second[:50_000])):
        counts, _, _ = np.histogram2d(left, right, bins=10, range=[(0, 1)] * 2)
        # Each of the 100 cells expects 500, and the statistic has a mean of 99 and a deviation of 14.
        assert ((counts - 500) ** 2 / 500).sum() < 220
