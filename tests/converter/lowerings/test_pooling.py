import pytest
import torch
import torch.nn.functional as F

from tests.helpers.parity import assert_matches, op_kinds


def images(*sizes, channels=2, dtype=torch.float32):
    return [((torch.randn(n, channels, *rest) * 4).to(dtype),) for n, *rest in sizes]


def with_extremes(x):
    """Ties, NaNs, infinities of both signs, and windows with nothing above the lowest finite number."""
    choices = torch.tensor([torch.nan, torch.inf, 1.0, 1.0, torch.finfo().min, *[-torch.inf] * 9])
    return choices[torch.randint(len(choices), x.shape)].to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_average_divisors(dtype):
    def pool(x):
        return (
            F.avg_pool2d(x, (4, 3), (3, 2), 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, 2, 3, ceil_mode=True, divisor_override=5),
            F.avg_pool2d(x, 3, 1, 1),
        )

    assert_matches(pool, *images((2, 9, 6), (1, 12, 12), (3, 3, 6), dtype=dtype), dynamic=[(0, 2, 3)])


def test_static_windows_in_one_and_three_dimensions():
    def pool(x):
        return (
            F.avg_pool3d(x, (2, 3, 2), 2, (1, 1, 0), ceil_mode=True),
            F.avg_pool1d(x[0, 0, 0], 3, 2, 1, ceil_mode=True),
            F.lp_pool2d(x[0], 3, 2, ceil_mode=True),
            F.max_pool3d(x, 2, 3, 1, ceil_mode=True),
            F.max_pool1d(x[0, 0], 2, 1, 1, 3, return_indices=True),
            F.adaptive_avg_pool3d(x, (2, None, 5)),
            F.adaptive_max_pool3d(x[0], (3, 2, 9), return_indices=True),
        )

    assert_matches(pool, (torch.rand(2, 2, 4, 6, 5),))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_maxima_and_indices_with_ties_and_nans(dtype):
    def pool(x):
        return (
            F.max_pool2d(x, 2),
            F.max_pool2d(x.relu(), 3, 2, 1),
            F.max_pool2d(F.max_pool2d(F.silu(x), 3, 1, 1), 2),
            F.max_pool2d(x, 3).relu(),
            F.max_pool2d(x, (3, 2), 2, 1, ceil_mode=True, return_indices=True),
            F.max_pool2d(x, 3, 2, 1, 2, ceil_mode=True, return_indices=True),
        )

    trials = images((2, 9, 8), (1, 5, 12), (0, 5, 4), channels=16, dtype=dtype)
    assert_matches(pool, *trials, (with_extremes(trials[0][0]),), dynamic=[(0, 2, 3)])


def test_a_nan_survives_pooling_between_convolutions():
    layers = torch.nn.Conv2d(3, 16, 1), torch.nn.ReLU(), torch.nn.MaxPool2d(3, 2, 1), torch.nn.Conv2d(16, 16, 1)
    x = torch.randn(1, 3, 12, 12)
    x[0, 1, 4, 7] = torch.nan
    program = assert_matches(torch.nn.Sequential(*layers), (x,))
    assert op_kinds(program) == ["conv", "relu", "max_pool", "conv"]


def test_adaptive_pooling_of_dynamic_sizes():
    def pool(x):
        return F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_max_pool2d(x, (4, 3), return_indices=True)

    assert_matches(pool, *images((2, 7, 10), (1, 9, 8), (1, 1, 2), (3, 12, 12)), dynamic=[(0, 2, 3)])


def test_unpooling_puts_values_back():
    def round_trip(x):
        peaks, indices = F.max_pool2d(x, 3, 2, return_indices=True)
        return indices, F.max_unpool2d(peaks, indices, 3, 2, output_size=x.shape[-2:])

    assert_matches(round_trip, *images((2, 5, 6), (1, 5, 6)), dynamic=[(0,)])


def test_fractional_pooling_with_given_samples():
    def pool(x, samples):
        return (
            F.fractional_max_pool3d(x, 2, (3, 1, 6), return_indices=True, _random_samples=samples),
            F.fractional_max_pool2d(x[:, :, 0], (2, 3), (4, 5), return_indices=True, _random_samples=samples[..., :2]),
        )

    assert_matches(pool, (torch.randn(2, 3, 7, 9, 11), torch.rand(2, 3, 3)))


@pytest.mark.filterwarnings("ignore:the converted model does not take every size")
@pytest.mark.parametrize("settings", [(2,), (3, 2, 1), ((3,), (1,), (0,), (2,)), (3, 2, 0, 1, True)])
def test_max_pool1d_keeps_its_sizes_dynamic(settings):
    def pooled(x):
        return F.max_pool1d(x, *settings), F.max_pool1d(x[0], *settings)

    assert_matches(pooled, (torch.randn(2, 4, 12),), (torch.randn(3, 4, 17),), dynamic=[(0, 2)])
