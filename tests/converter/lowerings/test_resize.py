import pytest
import torch
import torch.nn.functional as F

from tests.helpers.parity import assert_matches, convert, op_kinds

IMAGE_AXES = [(0, 2, 3)]


def images(*sizes):
    return [(torch.randn(n, 2, *rest),) for n, *rest in sizes]


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_sizes_and_scale_factors(mode):
    def resize(x):
        by_factor = [F.interpolate(x, scale_factor=factor, mode=mode) for factor in (2, (1.7, 0.5), (1.05, 2.2))]
        return F.interpolate(x, (4, 9), mode=mode), F.interpolate(x, (1, 3), mode=mode), *by_factor

    assert_matches(resize, *images((2, 5, 7), (1, 1, 4), (1, 10, 70), (0, 4, 9)), dynamic=IMAGE_AXES, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_lines_volumes_and_aligned_corners(dtype):
    def resize(x):
        return (
            F.interpolate(x, (3, 1, 8), mode="trilinear", align_corners=True),
            F.interpolate(x, scale_factor=1.3, mode="trilinear"),
            F.interpolate(x[0], scale_factor=1.7, mode="bicubic", align_corners=True),
            F.interpolate(x[0, 0], 11, mode="linear"),
            F.interpolate(x[0, 0], scale_factor=2.1),
            F.interpolate(x, scale_factor=(1, 2, 3)),
            F.interpolate(x, (3, 2, 4), mode="area"),
        )

    assert_matches(resize, (torch.randn(1, 2, 4, 5, 6, dtype=dtype),))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing(mode):
    def resize(x):
        settings = [{"size": (4, 5)}, {"size": (4, 5), "align_corners": True}, {"scale_factor": (1.05, 0.4)}]
        return [F.interpolate(x, mode=mode, antialias=True, **one) for one in settings]

    assert_matches(resize, *images((2, 11, 13), (1, 1, 5), (1, 4, 40)), dynamic=IMAGE_AXES)


def test_usual_cases_are_single_ops():
    def resize(x):
        return F.interpolate(x, scale_factor=2.0), F.interpolate(x, scale_factor=2.0, mode="bilinear")

    assert op_kinds(convert(resize, *images((2, 5, 7)), IMAGE_AXES)) == ["repeat_pixels", "resize"]


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("nearest", {}),
        ("bilinear", {"antialias": True}),
        pytest.param("bilinear", {}, marks=pytest.mark.sweep),
        pytest.param("bicubic", {}, marks=pytest.mark.sweep),
        pytest.param("bicubic", {"align_corners": True}, marks=pytest.mark.sweep),
        pytest.param("bicubic", {"antialias": True}, marks=pytest.mark.sweep),
    ],
)
def test_bytes_are_resized_to_the_very_level(mode, options):
    def resize(x):
        return [F.interpolate(x, **size, mode=mode, **options) for size in ({"size": (7, 12)}, {"scale_factor": 1.1})]

    shapes = (2, 3, 9, 13), (1, 3, 2, 1), (1, 1, 7, 2), (1, 5, 61, 40)
    trials = [(torch.randint(256, shape, dtype=torch.uint8),) for shape in shapes]
    assert_matches(resize, *trials, dynamic=[(0, 1, 2, 3)])


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample_beyond_the_edges(mode):
    def sample(x, grid):
        paddings = ("zeros", "border", "reflection")
        return [F.grid_sample(x, grid, mode, padding, aligned) for padding in paddings for aligned in (False, True)]

    sizes = (2, 4, 5, 6), (1, 1, 3, 9)
    trials = [(torch.randn(n, 2, h, w), torch.randn(n, points, 7, 2) * 2) for n, h, w, points in sizes]
    trials[1][1][0, :3, 0, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert_matches(sample, *trials, dynamic=[(0, 2, 3), (0, 1)], atol=1e-4)


@pytest.mark.parametrize("opset", [17, 20])
def test_affine_warps(opset):
    def warp(volume, theta):
        image, flat = volume[:, :, 0], theta[:, :2, 1:]
        return (
            F.grid_sample(volume, F.affine_grid(theta, (2, 2, 1, 3, 4), False), align_corners=False),
            F.grid_sample(volume, F.affine_grid(theta, volume.shape, False), "nearest", "border", True),
            F.grid_sample(image, F.affine_grid(flat, image.shape, True), align_corners=True),
        )

    assert_matches(warp, (torch.randn(2, 2, 3, 4, 5), torch.randn(2, 3, 4)), opset=opset)


def test_the_border_extends_without_limit():
    grid = torch.tensor([[[[1e10, 0.3], [-0.2, -1e8], [torch.inf, -torch.inf]]]])
    assert_matches(lambda x, grid: F.grid_sample(x, grid, "bilinear", "border", False), (torch.randn(1, 2, 4, 5), grid))


@pytest.mark.parametrize(("mode", "size"), [("bilinear", (4, 9)), ("trilinear", (4, 9, 3))])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_nan_does_not_spread_along_an_axis_that_keeps_its_size(mode, size, is_dynamic):
    shapes = [(4, 5, 3), (5, 9, 2), (3, 5, 2), (4, 9, 3)] if is_dynamic else [(4, 5, 3)]
    trials = [(torch.randn(2, 2, *shape[: len(size)]),) for shape in shapes]
    for (x,) in trials:
        x[0, 1, 2, 3] = torch.nan
    dynamic = [range(2, 2 + len(size))] if is_dynamic else None
    assert_matches(lambda x: F.interpolate(x, size, mode=mode), *trials, dynamic=dynamic)
