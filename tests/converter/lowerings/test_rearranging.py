import pytest
import torch
import torch.nn.functional as F

from tests.helpers.parity import assert_matches


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16, torch.bool])
def test_flips_rolls_repeats_and_triangles(dtype):
    def move(x):
        return (
            *(x.flip(0, -1), x.rot90(), x.rot90(2), x.roll(5), x.roll((-1, 7), (0, 1)), x.roll(x.shape[0], 1)),
            *(x.repeat(2, 1, 3), x.tile(2), x.repeat(1, x.shape[0]), x.repeat(0, 2)),
            *(x.tril(), x.triu(1), x.tril(-2), x.triu(x.shape[1] - x.shape[0]), torch.block_diag(x, x[:1])),
        )

    trials = [(torch.randint(-1, 3, shape).to(dtype),) for shape in ((3, 5), (4, 2), (1, 1), (2, 0))]
    assert_matches(move, *trials, dynamic=[(0, 1)])


def test_a_triangle_blanks_nan_and_infinity():
    assert_matches(lambda x: (x.tril(), x.triu(1)), (torch.tensor([[1, torch.nan], [-torch.inf, torch.inf]]),))


def test_shuffles():
    def shuffle(x):
        return F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[0], 2), F.channel_shuffle(x, 4)

    assert_matches(shuffle, *[(torch.randn(n, 8, 4, 6),) for n in (2, 1, 3)], dynamic=[(0,)])


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_uneven_and_negative_padding(mode):
    def pad(x):
        amounts = [(3, 0, 1, 2), (2, -1, 0, 1), (-1, 2, 1, -2), (-1, -1, 0, 0), (0, 0, 0, 0), (1, 2, 0, 1, 1, 0)]
        return (
            *(F.pad(x, one, mode) for one in amounts),
            F.pad(x[:, 0], (2, 3), mode),
            F.pad(x.long(), amounts[0], mode),
        )

    trials = [(torch.randn(n, 2, h, w) * 9,) for n, h, w in ((2, 6, 7), (1, 4, 4), (3, 5, 9))]
    assert_matches(pad, *trials, dynamic=[(0, 2, 3)])


def test_one_side_mirrors_what_the_other_crops():
    assert_matches(lambda x: (F.pad(x, (3, -2), "reflect"), F.pad(x, (-3, 2), "replicate")), (torch.randn(2, 4),))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
def test_padding_by_a_dynamic_amount(mode):
    def pad(x):
        length = x.shape[-1]
        return F.pad(x, (0, -(-length // 4) * 4 - length), mode), F.pad(x, (-length % 4, 0), mode)

    assert_matches(pad, *[(torch.randn(1, 2, n),) for n in (10, 7, 13, 12)], dynamic=[(2,)])


def test_padding_or_cropping_to_a_length_from_the_data():
    def fit(x):
        kept = x[x > 0]
        return F.pad(kept, (0, 3 - kept.shape[0]), value=-torch.inf)

    assert_matches(fit, *[(torch.arange(6.0) - shift,) for shift in (3, 0, 9)])


def test_zero_padding_stays_zero_before_pooling():
    def pool(x):
        peaks = F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3), F.max_pool2d(F.pad(x, (1, 0, 0, 1)), 3, 1, padding=1)
        return *peaks, F.avg_pool2d(F.pad(x, (0, 1, 0, 1)), 2, padding=1, count_include_pad=False)

    assert_matches(pool, (-1 - torch.rand(1, 2, 4, 4),))
