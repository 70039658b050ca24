import numpy as np
import onnxruntime as ort
import pytest
import torch

from tests.helpers.parity import arrays, assert_matches, convert, op_kinds, run_onnx

REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


@pytest.mark.parametrize("accumulate", [False, True])
def test_index_put_on_any_axes(accumulate):
    def put(x, i, j, values):
        subscripts = [([i], values[:, None, None]), ([None, i, j], values), ([i, None, j], values[:, None])]
        subscripts += [([None, None, j], values), ([i[:, None], j], x[0, 0])]
        return [torch.ops.aten.index_put(x, indices, source, accumulate) for indices, source in subscripts]

    cases = [([0, -1, 1], [3, 0, -2]), ([-2], [1]), ([], []), *[([1, -3, 1, 1], [2, -2, 2, 0])] * accumulate]
    trials = [
        (torch.randn(4, 4, 4), torch.tensor(i).long(), torch.tensor(j).long(), torch.randn(len(i))) for i, j in cases
    ]
    assert_matches(put, *trials, dynamic=[(), (0,), (0,), (0,)])


def test_repeated_indices_lose_nothing_on_several_threads(tmp_path):
    def tally(grid, rows, columns, votes):
        return grid.index_put((rows, columns), votes, accumulate=True), grid.index_add(
            0, rows, votes[:, None].expand(-1, 2)
        )

    count = 200_000
    inputs = (torch.zeros(2, 2), torch.randint(2, (count,)), torch.randint(2, (count,)), torch.ones(count))
    convert(tally, inputs).save_onnx(tmp_path / "model.onnx")
    options = ort.SessionOptions()
    options.intra_op_num_threads = 4
    session = ort.InferenceSession(tmp_path / "model.onnx", options, providers=["CPUExecutionProvider"])
    np.testing.assert_array_equal(run_onnx(session, arrays(inputs)), arrays(tally(*inputs)))


def test_assigning_one_value_through_a_mask_needs_no_search():
    def assign(x, row):
        x = x.clone()
        x[x > 1] = torch.inf
        x[x[..., 0] < 0] = row
        x[:, x[0, :, 1] > 0] = row[None, None]
        return x, x.index_put((x < 0,), row[0], accumulate=True)

    program = assert_matches(assign, *[(torch.randn(n, 4, 3), torch.randn(3)) for n in (3, 1, 6)], dynamic=[(0,), ()])
    assert "nonzero" not in op_kinds(program)


def test_assigning_rows_through_a_mask():
    def assign(x, keep, rows):
        y = x.clone()
        y[keep] = rows
        y[keep] *= 2
        y[keep, 1] = rows[:, 0]
        return y, x.masked_scatter(keep[:, None], rows)

    masks = [torch.tensor(one).bool() for one in ([1, 0, 1, 1], [0, 0], [1], [0, 1, 0])]
    trials = [(torch.randn(len(keep), 3), keep, torch.randn(int(keep.sum()), 3)) for keep in masks]
    assert_matches(assign, *trials, dynamic=[(0,)] * 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.int8])
def test_every_reduction_with_and_without_self(dtype):
    def reduce(x, index, source):
        modes = [(one, own) for one in REDUCTIONS for own in (True, False)]
        return [
            *(x.scatter_reduce(1, index[None], source, one, include_self=own) for one, own in modes),
            *(x.index_reduce(1, index, source, one, include_self=own) for one, own in modes[2:]),
        ]

    def numbers(*shape):
        return torch.randint(-4, 5, shape).to(dtype)

    indices = [torch.tensor(one).long() for one in ([3, 0, 3, 3, 1], [2], [])]
    assert_matches(reduce, *[(numbers(2, 4), one, numbers(2, len(one))) for one in indices], dynamic=[(), (0,), (1,)])


def test_reductions_spread_nan_in_any_order():
    def reduce(x, index, source):
        return [
            x.scatter_reduce(0, index, source, one, include_self=own) for one in REDUCTIONS for own in (True, False)
        ]

    nan, inf = torch.nan, torch.inf
    x, source = torch.tensor([0, 0, nan, inf, nan, 1]), torch.tensor([nan, 1, 1, nan, 2, 3, -inf, -inf])
    assert_matches(reduce, (x, torch.tensor([0, 0, 1, 1, 2, 3, 5, 5]), source))


def test_bools_accumulate_logically():
    def reduce(x, index, source):
        reduced = [x.scatter_reduce(0, index, source, one) for one in ("sum", "prod", "amax", "amin")]
        return *reduced, x.index_put((index,), source, accumulate=True), x.index_put((x,), source[0], accumulate=True)

    assert_matches(
        reduce, (torch.tensor([0, 1, 1, 0]).bool(), torch.tensor([0, 0, 1, 2]), torch.tensor([1, 1, 0, 1]).bool())
    )


def test_writes_along_one_axis():
    def write(x, index, source):
        return (
            *(x.index_copy(1, index, source), x.index_add(-1, index, source, alpha=-2), x.index_fill(1, index, -0.5)),
            *(x.index_fill(0, index[0] * 0, source[0, 0]), x.put(index, source[0], accumulate=True)),
            *(x.scatter(1, index[None], 7), x.scatter_add(1, index[None], source)),
        )

    trials = [(torch.randn(2, n), torch.randperm(n)[:k], torch.randn(2, k)) for n, k in ((7, 3), (4, 1), (9, 9))]
    assert_matches(write, *trials, dynamic=[(1,), (0,), (1,)])


def test_scatters_into_views():
    def write(x):
        return (
            *(
                x.slice_scatter(-x[:, 1::2], 1, 1, None, 2),
                x.slice_scatter(x[:1], 0, -1),
                x.select_scatter(x[:, 0], 1, -1),
            ),
            *(x.diagonal_scatter(-x.diagonal(1), 1), x.as_strided_scatter(x[:2, :2] * 2, (2, 2), (1, 3), 1)),
        )

    assert_matches(write, *[(torch.randn(shape),) for shape in ((4, 7), (5, 9), (3, 6))], dynamic=[(0, 1)])


@pytest.mark.parametrize("wrap", [False, True])
def test_fill_diagonal(wrap):
    tensors = tuple(torch.randn(shape) for shape in ((7, 3), (3, 7), (4, 3), (8, 3), (3, 3, 3)))
    assert_matches(lambda *xs: [x.clone().fill_diagonal_(9, wrap) for x in xs], tensors)


def test_a_value_whose_size_depends_on_the_data_broadcasts():
    def model(x):
        y = x.clone()
        y[torch.tensor([1])] = x[x > 0][:1]
        return y

    assert_matches(model, (torch.rand(3, 4) + 1,))
