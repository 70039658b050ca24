import pytest
import torch
import torch.nn.functional as F

from tests.helpers.parity import assert_matches, op_kinds


def test_index_tensors_adjacent_and_apart():
    def pick(x, i, j):
        return x[i], x[:, i, j], x[i, :, j], x[i[:, None], j], x[..., j.int()], x.index_select(1, i.abs()), x.take(i)

    sizes = [(3, 4), (2, 1), (5, 0)]
    trials = [(torch.randn(n, 3, 4), torch.randint(-1, 2, (k,)), torch.randint(-3, 3, (k,))) for n, k in sizes]
    assert_matches(pick, *trials, dynamic=[(0,)] * 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_masks_that_keep_some_none_or_all(dtype):
    def select(x, scores):
        keep = scores > 0.5
        return (
            *(x[keep] + x[keep], x[keep[:, 0]], x[:, keep[0]], x[keep, -1], x.masked_select(keep[..., None])),
            *(keep.nonzero(), *torch.where(keep), x.argwhere(), keep[0, 0].nonzero()),
            torch.nonzero_static(keep, size=5, fill_value=-7),
        )

    scores = [torch.rand(4, 3), torch.zeros(2, 3), torch.ones(1, 3), torch.rand(5, 3)]
    assert_matches(select, *[((torch.randn(len(one), 3, 2) * 2).to(dtype), one) for one in scores], dynamic=[(0,)] * 2)


def test_nan_counts_as_nonzero():
    assert_matches(torch.nonzero, (torch.tensor([0.0, torch.nan, -0.0, 1e-45, -torch.inf, 0.5]),))


def test_take_along_dim_broadcasts():
    def pick(x, i):
        return x.take_along_dim(i[:1], 1), x[:1].take_along_dim(i, -1), x.take_along_dim(i)

    assert_matches(pick, (torch.randn(3, 4), torch.randint(4, (3, 2))))


def test_gather_with_a_smaller_index():
    def pick(x, i):
        return x.gather(1, i), x.gather(-1, i[:1])

    trials = [(torch.randn(n, 4), torch.randint(4, (n, k))) for n, k in ((3, 2), (1, 1), (2, 6), (2, 0))]
    assert_matches(pick, *trials, dynamic=[(0,), (0, 1)])


def test_repeat_interleave():
    def stretch(x, counts):
        return (
            *(x.repeat_interleave(counts, 1), x.repeat_interleave(counts[:1], 0), x.repeat_interleave(counts[0])),
            *(x.repeat_interleave(2, -1), x.repeat_interleave(x.shape[1]), torch.repeat_interleave(counts.int())),
        )

    counts = [[2, 1, 3], [0, 4, 0, 1, 0], [0, 0], [3]]
    assert_matches(stretch, *[(torch.randn(2, len(one)), torch.tensor(one)) for one in counts], dynamic=[(1,), (0,)])


def test_one_hot():
    trials = [(torch.tensor(labels),) for labels in ([0, 3, 1], [4], [0, 0])]
    assert_matches(lambda labels: F.one_hot(labels, 5), *trials, dynamic=[(0,)])


def test_embedding_bags_may_be_empty_or_all_padding():
    def bags(table, ids, offsets, weights):
        closed = torch.cat([offsets, offsets.new_full((1,), ids.shape[0])])
        return (
            *(F.embedding_bag(ids, table, offsets, mode=mode, padding_idx=-3) for mode in ("sum", "mean", "max")),
            F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights),
            F.embedding_bag(ids, table, closed, include_last_offset=True),
        )

    cases = [([1, 2, 2, 4, 0, 1], [0, 1, 3, 3]), ([3], [0]), ([0, 4, 2], [0, 0, 3])]
    trials = [(-torch.rand(5, 3), torch.tensor(ids), torch.tensor(at), torch.randn(len(ids))) for ids, at in cases]
    assert_matches(bags, *trials, dynamic=[(), (0,), (0,), (0,)])


def test_the_maximum_of_a_bag_keeps_only_a_leading_nan():
    table, ids = torch.tensor([[torch.nan, 1], [2, torch.nan]]), torch.tensor([[0, 1], [1, 0]])
    assert_matches(lambda table, ids: F.embedding_bag(ids, table, mode="max"), (table, ids))


def test_max_norm_rescales_the_table_in_place():
    def look_up(table, ids):
        return F.embedding(ids, table, max_norm=1.5), F.embedding_bag(ids, table, max_norm=1.0, norm_type=1.0)

    assert_matches(look_up, (torch.randn(6, 3), torch.tensor([[1, 4], [4, 0]])))


def test_one_mask_is_searched_once():
    program = assert_matches(lambda x, keep: x[keep] * (x + 1)[keep], (torch.randn(4), torch.rand(4) > 0.5))
    assert op_kinds(program).count("nonzero") == 1
