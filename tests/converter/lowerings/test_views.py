import pytest
import torch

import tracemark
from tests.helpers.parity import Function, assert_matches, assert_program_matches, convert


def matrices(*shapes):
    return [(torch.randn(shape),) for shape in shapes]


def test_slices_past_the_ends():
    def cut(x):
        return x[:, -100:], x[:, 1:100:3], x[:, 50:], x.flip(1)[:, ::2], x[:, 5:2], x[:, :-100]

    assert_matches(cut, *matrices((2, 9), (2, 6), (2, 14)), dynamic=[(1,)])


def test_diagonals_of_any_matrix():
    def diagonals(x):
        return (
            x.diagonal(),
            x.diagonal(0, -1, 0),
            torch.diagonal_copy(x, 0, 1, 2),
            x.diag_embed(-1, 2, 0),
            x[0, :, 0].diag(2),
        )

    assert_matches(diagonals, *matrices((3, 5, 2), (4, 2, 2), (1, 1, 2)), dynamic=[(0, 1)])
    assert_matches(lambda x: [x.diagonal(offset) for offset in (-9, -3, -1, 2, 5, 9)], *matrices((3, 5)))


def test_windows_follow_the_length():
    def windows(x):
        return x.unfold(1, 5, 3), x.unfold(1, 2, 2), x.unfold(-2, 1, 4), x.unfold(0, 0, 1), x[0, 0, 0].unfold(0, 1, 1)

    assert_matches(windows, *matrices((2, 17, 2), (2, 12, 2), (2, 22, 2)), dynamic=[(1,)])


def test_uneven_splits():
    def split(x):
        return *x.tensor_split(3), *x.tensor_split([1, 4, 2], -1), *x.hsplit([2]), x.movedim(0, 1), x.mT

    assert_matches(split, *matrices((8, 7), (11, 6), (14, 8)), dynamic=[(0, 1)])


def test_writes_through_views_reach_the_base():
    def write(x):
        y = x.clone()
        row = y[1]
        y.diagonal(1).mul_(2)
        y[:, 1::2] += 1
        y[:, -1] = 5
        y.unfold(1, 2, 3).neg_()
        y.as_strided((2, 2), (1, 3), 2).add_(10)
        y.movedim(0, 1).tensor_split(2)[1].sub_(3)
        torch.diagonal_copy(y).zero_()
        y.repeat(1, 1).zero_()
        y.tile(1).zero_()
        y.repeat_interleave(1, 0).zero_()
        torch.nn.functional.pad(y, (0, -1)).zero_()
        return y, row

    assert_matches(write, *matrices((4, 9), (5, 15)), dynamic=[(0, 1)])


def test_a_write_to_part_of_an_overlapping_view():
    def write(x):
        y = x.clone()
        y.unfold(0, 3, 1)[1].add_(1)
        y.expand(3, -1)[0, :2].zero_()
        return y

    assert_matches(write, *matrices((6,)))


def test_views_changed_in_place():
    def change(x):
        y = x.clone()
        view = y[:]
        view.t_().unsqueeze_(0).transpose_(0, 2).squeeze_(2)[0].add_(1)
        return y, view, x.clone().resize_(2, 2), x.T.clone().resize_(5), x.clone().as_strided_((2,), (5,))

    assert_matches(change, *matrices((3, 4)))


def test_as_strided_follows_the_layout_in_memory():
    def frames(x):
        y = (x * 2).T
        return (
            y.as_strided((3,), (2,)),
            y.as_strided(y.shape, y.stride()),
            x.as_strided((x.shape[0], 2), (x.stride(0), 1)),
        )

    assert_matches(frames, *matrices((3, 4), (5, 3)), dynamic=[(0, 1)])
    assert_matches(lambda x: (x[1:].as_strided((2,), (3,)), x[1:].as_strided((2,), (3,), 5)), *matrices((3, 4)))


@pytest.mark.parametrize("source", [torch.uint8, torch.int16, torch.int64])
def test_the_bits_of_integers_as_other_dtypes(source):
    def read(x):
        dtypes = (torch.uint8, torch.int8, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64)
        return *(x.view(dtype) for dtype in dtypes), x.view(torch.bfloat16).float(), (x == 0).view(torch.int8)

    extremes = torch.tensor([[0.0, -0.0, torch.inf, -torch.inf, torch.nan, 5e-324, -1.7e308, 1.0]], dtype=torch.float64)
    words = torch.cat([extremes.view(torch.int64), torch.randint(-(2**63), 2**63 - 1, (20, 8))])
    assert_matches(read, (words.view(source),), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "word"),
    [
        (torch.float16, torch.int16),
        (torch.bfloat16, torch.int16),
        (torch.float32, torch.int32),
        (torch.float64, torch.int64),
    ],
)
def test_the_bits_of_floats_are_exact(dtype, word):
    def read(x):
        return x.to(dtype).view(word), x.to(dtype).view(torch.uint8)

    limits = torch.finfo(dtype)
    powers = 2 ** torch.arange(-1074, 1025, dtype=torch.float64)
    edges = torch.cat([powers, powers * (1 - limits.eps / 2), powers * (1 + limits.eps), torch.tensor([0.0])])
    anything = torch.randint(256, (40_000,), dtype=torch.uint8).view(dtype).nan_to_num()
    numbers = torch.cat([edges.to(dtype), -edges.to(dtype), anything])
    # NumPy has no bfloat16, so that is given as float32.
    numbers = numbers.float() if dtype == torch.bfloat16 else numbers
    assert_matches(read, (numbers,), (numbers[:1],), (numbers[:0],), dynamic=[(0,)])


def test_the_bits_of_a_computed_zero_and_of_nan():
    x = torch.tensor([-0.0, 0.0, torch.nan, -1.0, 3.0])
    assert_matches(lambda x: (x.view(torch.int32), torch.where(x < 1, x * 0, 2.0).view(torch.int32)), (x,))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[:, ::2].as_strided((2,), (1,)), "gaps or overlaps"),
        (lambda x: x[0].as_strided((6,), (1,)), "outside its operand"),
        (lambda x: x.clone().resize_(20), "grows the tensor"),
        (lambda x: x.view(torch.bool), "cannot be read as bool"),
    ],
)
def test_what_depends_on_unseen_memory_is_refused(function, reason):
    with pytest.raises(tracemark.ConversionError, match=reason):
        convert(function, (torch.randn(3, 4),))


def test_slices_at_positions_from_the_data():
    def cut(x, edges):
        start, stop = edges[0].item(), edges[1].item()
        return x[start:stop], x[:, start:], x[:stop:2], *x.tensor_split(edges)

    trials = [(torch.randn(5, 3), torch.tensor(edges)) for edges in ([1, 3], [0, 9], [4, 2], [-2, -1], [-9, 0])]
    assert_matches(cut, *trials)


def test_dynamic_sizes_viewed_as_fixed_ones():
    def regroup(x, y):
        return x.view(25, 5), y.view(5, 5, 5)

    inputs = (torch.randn(5, 5, 5), torch.randn(25, 5))
    shapes = tuple(dict.fromkeys(range(one.ndim), torch.export.Dim.AUTO) for one in inputs)
    exported = tracemark.export(Function(regroup), inputs, dynamic_shapes=(shapes,))
    assert_program_matches(tracemark.Converter().add_exported_program(exported).convert(), regroup, [inputs])
