import pytest
import torch
import torch.nn.functional as F

from tests.helpers.parity import assert_matches, op_kinds

DTYPES = [torch.float32, torch.float64, torch.int64]


def numbers(*shape, dtype=torch.float32):
    return (torch.randn(shape) * 3).to(dtype)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", DTYPES)
def test_padding_groups_and_transposition(dtype):
    def convolve(x, weight, bias):
        return (
            F.conv2d(x, weight, bias, padding="same", groups=2),
            F.conv2d(x, weight, None, (2, 1), (2, 3), groups=2),
            F.conv_transpose2d(x, weight, bias, (2, 3), (0, 1), (1, 2), groups=2),
            F.conv_transpose2d(x, weight, None, 2),
        )

    parameters = numbers(4, 2, 2, 3, dtype=dtype), numbers(4, dtype=dtype)
    trials = [(numbers(n, 4, h, w, dtype=dtype), *parameters) for n, h, w in ((2, 5, 6), (1, 1, 1), (0, 3, 4))]
    program = assert_matches(convolve, *trials, dynamic=[(0, 2, 3), (), ()], atol=1e-4)
    assert ("conv_transpose" in op_kinds(program)) == (dtype == torch.float32)


def test_unbatched_dilated_and_volumetric():
    def convolve(line, taps, volume, cube):
        return (
            F.conv1d(line, taps, padding="valid", dilation=2),
            F.conv_transpose1d(line, taps, stride=1, output_padding=2, dilation=3),
            F.conv_transpose1d(line, taps, stride=3, padding=4, output_padding=2, dilation=2),
            F.conv_transpose3d(volume, cube, stride=(1, 2, 3), padding=(0, 1, 1)),
            torch.conv_tbc(line.T[:, None], taps.permute(2, 1, 0), taps[:, 0, 0], 1),
        )

    given = numbers(2, 9), numbers(2, 2, 3), numbers(2, 3, 4, 2), numbers(2, 3, 2, 3, 2)
    assert_matches(convolve, given, atol=1e-4)


def test_a_kernel_of_dynamic_length():
    def correlate(x, taps):
        return F.conv1d(x, taps, padding=taps.shape[2] - 1)

    trials = [(numbers(1, 2, n), numbers(3, 2, k)) for n, k in ((9, 3), (4, 6), (5, 1))]
    assert_matches(correlate, *trials, dynamic=[(2,), (2,)], atol=1e-4)


def test_unfold_and_fold():
    def round_trip(x):
        geometry = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 2), "stride": (1, 2)}
        columns = F.unfold(x, **geometry)
        return columns, F.fold(columns, x.shape[2:], **geometry), F.unfold(x[0], 2)

    trials = [(numbers(n, 2, h, w),) for n, h, w in ((2, 5, 6), (1, 7, 3))]
    trials[1][0][0, 0, 0, 0] = torch.inf
    assert_matches(round_trip, *trials, dynamic=[(0, 2, 3)])
