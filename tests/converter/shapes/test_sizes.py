"""Dynamic sizes: nothing is baked in, and what the export assumed is checked."""

import math
from operator import truth  # Forces a test of sizes, which a plain `if` would keep both sides of.

import pytest
import torch

from tests.helpers.parity import DYNAMIC, arrays, assert_fully_traced, assert_matches, convert, onnx_session, run_onnx
from tracemark import Converter, ExecutionError, InputError
from tracemark.runtime import Model


def load(function, example, folder, dynamic):
    convert(function, example, dynamic).save_asset(folder / "m.tmk")
    return Model.open(folder / "m.tmk")


def test_python_arithmetic_on_sizes():
    def model(x):
        n = x.shape[0]
        whole = [-(-n // 4), (3 - n) // 2, (3 - n) % 4, n**2, torch.sym_max(n, 6), math.ceil(n / 3), round(n / 2)]
        return [x * one for one in (*whole, n**-0.5, 1 / n, torch.sym_int(n * 1.7))], n, n > 5

    assert_matches(model, *[(torch.randn(n),) for n in (9, 1, 2, 5, 16)], dynamic=[(0,)])


def test_reshapes_of_empty_and_single_batches():
    def model(x):
        batch, length, _ = x.shape
        return x.reshape(batch, length, 2, 3).transpose(0, 1).reshape(length, batch * 6), x.flatten(0, 1)

    assert_matches(model, *[(torch.randn(b, n, 6),) for b, n in ((2, 3), (1, 1), (0, 3), (2, 0))], dynamic=[(0, 1)])


def test_a_size_read_from_data():
    def model(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= x.shape[0])
        return x[:n] * n, torch.ones(n, 2)

    assert_matches(model, *[(torch.randn(5), torch.tensor(n)) for n in (3, 0, 1, 5)])


def test_the_exports_assertions_are_checked_and_located(tmp_path):
    def model(x, count):
        torch._check(count.item() >= 2)
        torch._assert_async((x >= 0).sum() == 3, "x must not be negative")
        return x * count.item()

    loaded = load(model, (torch.ones(3), torch.tensor(2)), tmp_path, None)
    assert loaded.run([1, 1, 1], 4)["output"].tolist() == [4, 4, 4]
    with pytest.raises(InputError, match=r"'args_1' has the value 1.*at least 2"):
        loaded.run([1, 1, 1], 1)
    with pytest.raises(ExecutionError, match=r"test_sizes\.py:\d+:\d+.*x must not be negative"):
        loaded.run([1, -1, 1], 2)


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (lambda x: x + 1 if truth(x.shape[0] > 4) else x, 5, 4, "at least 5"),
        (lambda x: x + 1 if truth(x.shape[0] % 2 == 0) else x, 2, 5, "% 2 == 0"),
        (lambda x: x + 1 if truth(x.shape[0] % 2 == 1) else x, 2, 5, "% 2 != 1"),
        (lambda x: x + 1 if truth(x.shape[0] * 0.3 < 2.5) else x, 8, 9, "2.5"),
        (lambda x: x + 1 if truth(x.shape[0] // 2 == 1) else x, 4, 3, "// 2 != 1"),
        (lambda x: x + 1 if truth(x.shape[0] & 1) else x, 4, 3, "& 1|% 2"),
        (lambda x: x + 1 if truth(x.shape[0] ** 0.5 > 2) else x, 5, 4, "0.5|sqrt"),
        (lambda x: x[:2].sum() / x[:2].shape[0], 2, 1, r"2 <= .*test_sizes\.py"),
        (lambda x: x[:, None].squeeze(), 2, 1, r"!= 1 .*test_sizes\.py"),
    ],
)
def test_sizes_that_would_differ_from_eager_are_refused(tmp_path, function, good, bad, message):
    model = load(function, (torch.ones(6),), tmp_path, [(0,)])
    assert model.run(torch.ones(good))["output"].tolist() == function(torch.ones(good)).tolist()
    with pytest.raises(InputError, match=f"'args_0' has size {bad} on axis 0.*({message})"):
        model.run(torch.ones(bad))

    convert(function, (torch.ones(6),), [(0,)]).save_onnx(tmp_path / "m.onnx")
    assert_fully_traced(tmp_path / "m.onnx")
    session = onnx_session(tmp_path / "m.onnx")
    assert run_onnx(session, arrays(torch.ones(good)))[0].tolist() == function(torch.ones(good)).tolist()
    with pytest.raises(Exception, match="Reshape node"):
        run_onnx(session, arrays(torch.ones(bad)))


def test_a_length_tied_to_a_sum_may_be_as_short_as_the_sum(tmp_path):
    def model(old, new, mask):
        return torch.cat([old, new]) * mask

    loaded = load(model, (torch.ones(3), torch.ones(2), torch.ones(5)), tmp_path, [(0,)] * 3)
    assert loaded.run([], [2], [3])["output"].tolist() == [6]
    with pytest.raises(InputError, match="'args_2' has size 1"):
        loaded.run([1], [2], [3])


def last_of_each_row(x, marks):
    chosen = x[marks]
    torch._check(chosen.shape[0] // x.shape[0] >= 1)
    return chosen.view(x.shape[0], -1)[:, -1]


def one_for_each_row(x, marks):
    return x[marks].view(x.shape[0])


def counted(x, marks):
    count, again = marks.sum().item(), (marks & (x > 0)).sum().item()
    torch._check(count >= x.shape[0])
    torch._check(again >= count)
    return torch.ones(count), torch.ones(again)


def marked(rows):
    return torch.rand(rows, 3) + 1, torch.tensor([[False, True, False]]).repeat(rows, 1)


@pytest.mark.parametrize("model", [last_of_each_row, one_for_each_row, counted])
def test_a_size_from_data_that_is_bounded_by_the_batch_may_be_1(model, tmp_path):
    assert_matches(model, marked(2), marked(1), marked(5), dynamic=[(0,), (0,)]).save_asset(tmp_path / "m.tmk")
    with pytest.raises(ExecutionError):
        Model.open(tmp_path / "m.tmk").run(torch.ones(1, 3), torch.zeros(1, 3, dtype=torch.bool))


def test_a_higher_bound_of_the_models_own_stays(tmp_path):
    def model(x, marks):
        count = x[marks].shape[0]
        torch._check(count >= x.shape[0])
        torch._check(count >= 3)
        return x * count

    with pytest.raises(ExecutionError, match=">= 3"):
        load(model, marked(4), tmp_path, [(0,), (0,)]).run(*marked(2))


def test_the_end_of_a_longer_axis_may_be_all_of_it():
    def model(ids, mask):
        return mask.cumsum(1)[:, -ids.shape[1] :, None].double() * ids[..., None]

    trials = [(torch.randn(2, new), torch.ones(2, total)) for new, total in ((3, 8), (4, 4), (1, 1), (1, 5))]
    assert_matches(model, *trials, dynamic=[(1,), (1,)])


@pytest.mark.parametrize(
    "is_whole", [lambda end, mask: end.shape[1] == mask.shape[1], lambda end, mask: end.is_contiguous()]
)
def test_a_branch_on_whether_it_is_all_of_it_is_still_checked(is_whole, tmp_path):
    def model(ids, mask):
        end = mask[:, -ids.shape[1] :]
        return end.double() * (2 if truth(is_whole(end, mask)) else 3)

    loaded = load(model, (torch.ones(2, 3), torch.ones(2, 8)), tmp_path, [(1,), (1,)])
    assert loaded.run(torch.ones(2, 2), torch.ones(2, 4))["output"].tolist() == [[3, 3]] * 2
    with pytest.raises(InputError, match="!="):
        loaded.run(torch.ones(2, 4), torch.ones(2, 4))


def test_an_integer_power_of_a_size_is_exact():
    assert_matches(lambda x: x * (3 ** x.shape[0] % 7), (torch.ones(4),), (torch.ones(36),), dynamic=[(0,)])


def test_guards_reach_the_right_input_whatever_it_is_called(tmp_path):
    class Branching(torch.nn.Module):
        def forward(self, a_b, a, max, length):
            return (a_b.sum() + a["b"].sum()) * (2 if truth(a_b.shape[0] % 2 == 0) and truth(max > 4) else 3) * length

    example = torch.ones(4), {"b": torch.ones(6)}, 6, torch.tensor(2.0)
    shapes = {0: DYNAMIC}, {"b": {0: torch.export.Dim("length")}}, DYNAMIC, None
    Converter().add_pytorch_module(Branching(), example, dynamic_shapes=shapes).convert().save_asset(tmp_path / "m.tmk")
    model = Model.open(tmp_path / "m.tmk")
    assert model.run([1, 1], [1, 1, 1], 5, 0.5)["output"] == 5
    with pytest.raises(InputError, match="'a_b' has size 3"):
        model.run([1, 1, 1], [1, 1], 5, 0.5)
    with pytest.raises(InputError, match="'max' has the value 4"):
        model.run([1, 1], [1, 1], 4, 0.5)


@pytest.mark.parametrize("other", [lambda x: x[:2, 0], lambda x: x[:, 0]])
def test_a_computed_size_of_1_is_broadcast(other):
    assert_matches(lambda x: x.diagonal(1)[2:] + other(x), (torch.randn(5, 4),), (torch.randn(8, 4),), dynamic=[(0,)])


@pytest.mark.parametrize(("sign", "limit", "is_bound"), [(-1, 0, False), (1, 20, True)])
def test_only_a_condition_that_bounds_an_axis_is_reported(sign, limit, is_bound, recwarn):
    def model(x, y):
        torch._check(x.shape[0] + sign * y.shape[0] <= limit)
        return x.sum() + y.sum()

    convert(model, (torch.ones(3), torch.ones(5)), [(0,), (0,)])
    assert any("does not take every size" in str(one.message) for one in recwarn) == is_bound
