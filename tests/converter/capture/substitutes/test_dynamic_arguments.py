"""Sizes stay dynamic through the functions that take them as plain numbers."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.needs import swept_except
from tests.helpers.parity import assert_matches

sweep = pytest.mark.sweep


def images(*sizes):
    return [(torch.randn(2, 3, height, width),) for height, width in sizes]


def test_a_kernel_that_is_the_whole_image_is_a_reduction():
    def pools(x):
        return (
            F.avg_pool2d(x, x.shape[2:]),
            nn.MaxPool2d((1, x.size(3)))(x),
            F.max_pool1d(x[0], kernel_size=x.shape[3]).squeeze(2),
            F.avg_pool3d(x, x.shape[1:], divisor_override=2),
        )

    assert_matches(pools, *images((6, 8), (9, 5), (1, 1)), dynamic=[(2, 3)])


def test_spatial_pyramid_pooling():
    def pool(x):
        height, width = x.shape[2:]
        return F.max_pool2d(x, (math.ceil(height / 2), math.ceil(width / 2)), (height // 2, width // 2))

    assert_matches(pool, *images((6, 8), (9, 5)), dynamic=[(2, 3)])


# Each takes an image, its height and its width.
FROM_SIZES = {
    "avg-overhang": lambda x, h, w: F.avg_pool2d(x, (h // 2, w // 2), (2, 1), 1, ceil_mode=True),
    "avg-without-padding": lambda x, h, w: F.avg_pool2d(x, (h // 2, w // 2), None, 1, True, False),
    "avg-square": lambda x, h, w: F.avg_pool2d(x, h // 2),
    "avg-divisor": lambda x, h, w: F.avg_pool2d(x, (h, w // 2), divisor_override=3),
    "max-ties": lambda x, h, w: F.max_pool2d(x.round(), (h // 2, 2), 2, 1, (1, 2), True, return_indices=True),
    "max-nan": lambda x, h, w: F.max_pool2d((x + 1).sqrt(), (h, w), return_indices=True),
    "lp": lambda x, h, w: F.lp_pool2d(x, 2, (h, w)),
    "adaptive-max": lambda x, h, w: (F.adaptive_max_pool2d(x, (None, 1)), F.adaptive_max_pool1d(x[0], w // 2, True)),
    "adaptive-avg": lambda x, h, w: F.adaptive_avg_pool1d(x[0], w // 2),
    "nearest": lambda x, h, w: [F.interpolate(x, None, 13 / h, mode) for mode in ("nearest", "nearest-exact")],
    "nearest-doubled": lambda x, h, w: F.interpolate(x, scale_factor=(2 * h + 0.9) / h),
    "bilinear": lambda x, h, w: F.interpolate(x, scale_factor=13 / h, mode="bilinear"),
    "bicubic": lambda x, h, w: F.interpolate(x, scale_factor=(13 / h, 0.7), mode="bicubic"),
    "corners": lambda x, h, w: F.interpolate(x, scale_factor=13 / h, mode="bicubic", align_corners=True),
    "area": lambda x, h, w: F.interpolate(x[0], scale_factor=13 / w, mode="area"),
    "affine_grid": lambda x, h, w: [F.affine_grid(x[:, :2, 0, :3], x.shape, one) for one in (False, True)],
    "unfold": lambda x, h, w: (x.unfold(-1, w // 2, 1), x.repeat(1, 1, 2, 1).unfold(2, h, h)),
    "attention": lambda x, h, w: F.scaled_dot_product_attention(x, x, x, scale=w**-0.5),
    "pad": lambda x, h, w: F.pad(x, (0, 1), value=w),
    "take_along_dim": lambda x, h, w: x.take_along_dim(x[:1].argsort(2), 2),
    "listed-index": lambda x, h, w: x[..., [0, w - 1]],
    "triangles": lambda x, h, w: (torch.tril_indices(h, w), torch.triu_indices(h, w, 1)),
    "one_hot": lambda x, h, w: (F.one_hot(x.argmax(-1), w), F.one_hot(x.argmax(-1))),
}


@pytest.mark.parametrize("name", swept_except(FROM_SIZES, ["avg-overhang", "bilinear"]))
def test_arguments_computed_from_sizes(name):
    function = FROM_SIZES[name]
    assert_matches(lambda x: function(x, *x.shape[2:]), *images((6, 8), (9, 5), (12, 17)), dynamic=[(2, 3)])


def test_tensors_made_from_a_size():
    def make(x):
        n = x.shape[0]
        return (
            *(torch.linspace(-1, n, n), torch.logspace(0, 1, n), torch.fft.fftfreq(n), torch.fft.rfftfreq(n, 0.1)),
            *(torch.hann_window(n), torch.hamming_window(n, False, 0.5, 0.4), torch.blackman_window(n)),
            *(torch.bartlett_window(n, periodic=False), torch.as_tensor([n, 2]), x.new_tensor([[n], [2]])),
            torch.tensor([x[:1], x.sum() + 1]),
        )

    assert_matches(make, *((torch.zeros(n),) for n in (6, 9, 2, 1)), dynamic=[(0,)])


def test_a_scale_factor_read_from_a_tensor():
    def resize(x, factor):
        return [F.interpolate(x, None, one, "bilinear", recompute_scale_factor=True) for one in (factor, factor.item())]

    trials = [(torch.randn(1, 2, *size), torch.tensor(factor)) for size, factor in (((6, 8), 1.7), ((10, 5), 0.7))]
    assert_matches(resize, *trials, dynamic=[(2, 3), ()])


@pytest.mark.filterwarnings("ignore:The length of signal is shorter", "ignore:A window was not provided")
@pytest.mark.parametrize(
    "options",
    [
        {"window": torch.hann_window(8)},
        pytest.param({"center": False, "normalized": True}, marks=sweep),
        pytest.param({"win_length": 6, "window": torch.hamming_window(6)}, marks=sweep),
    ],
)
def test_istft_to_the_length_of_another_input(options):
    def restore(level, phase, like):
        return torch.istft(torch.polar(level, phase), 8, 2, length=like.shape[0], **options)

    # The signal is cut short, reaches into the last frame, and is padded.
    sizes = [(7, 9), (5, 11), (1, 3)] + [(4, 30)] * ("win_length" not in options)
    trials = [(torch.rand(2, 5, n), torch.randn(2, 5, n), torch.zeros(length)) for n, length in sizes]
    assert_matches(restore, *trials, dynamic=[(2,), (2,), (0,)])


def bounded(*bounds):
    return [(torch.randn(rows, 4), torch.tensor(pair)) for rows, pair in bounds]


def test_bounds_read_from_a_tensor():
    def read(x, n):
        return (
            *(x[: n[0]], x[n[1:] :, [0, 2]], x.narrow(0, n[1], n[0]), x.topk(n[0], 0), x.split(n.tolist())),
            *(torch.arange(n[0]), torch.arange(0, 9, n[0] + 1), torch.zeros(n[0], n[1]), x.view(n.sum(), 4)),
        )

    assert_matches(read, *bounded((5, (3, 2)), (4, (1, 3)), (3, (0, 3))), dynamic=[(0,), ()])


@pytest.mark.filterwarnings("error::tracemark.TracemarkWarning")
def test_equal_parts_of_a_length_that_depends_on_the_data():
    trials = [(torch.arange(8.0) - hidden,) for hidden in (2, 0, 1, 5, 6, 7)]
    assert_matches(lambda x: x[x > 0].tensor_split(3), *trials)


def test_writes_between_bounds_read_from_a_tensor():
    def write(x, n):
        y = torch.zeros_like(x)
        y[n[1] : n[1] + n[0]] = x[: n[0]]
        y[0, : n[1]] += 1
        y[n[1] - 1, [0, 1]] = 3.0
        return y

    assert_matches(write, *bounded((5, (3, 2)), (4, (1, 3)), (3, (0, 3))), dynamic=[(0,), ()])
