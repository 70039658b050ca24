"""A `while` on the data, and a `for` over a dynamic length, stay loops in the graph."""

import itertools

import pytest
import torch

import tracemark
from tests.helpers.parity import Function, assert_matches, convert, export, op_kinds
from tracemark import ConversionError, ExecutionError, TracemarkWarning
from tracemark.runtime import Model

pytestmark = pytest.mark.filterwarnings("error::tracemark.TracemarkWarning")

generator = torch.Generator().manual_seed(0)
ROWS = [(scale * (torch.rand(n, 3, generator=generator) + 0.1),) for n, scale in ((4, 1), (7, 30), (1, 0.01), (2, 5))]


def counted(x):
    steps, scale = 0, 1.0
    while x.max() > 1:
        x, scale = x / 2, scale * 0.5
        steps += 1
    return x, steps, torch.tensor(scale)


def with_exits(x):
    while True:
        x = x * 3
        if x.min() > 20:
            return -x
        if x.max() > 100:
            break
    return x


def only_returns(x):
    while True:
        x = x * 3
        if x.min() > 20:
            return x


def growing(x):
    tokens = x[:, :1]
    while tokens.sum() < 20 and tokens.shape[1] < 9:
        tokens = torch.cat([tokens, tokens[:, -1:] * 2], 1)
    return tokens


def until_converged(x):
    guess = x
    for _ in range(200):
        better = (guess + x / guess) / 2
        if (better - guess).abs().max() < 1e-3:
            break
        guess = better
    return guess


def endless(x):
    for step in itertools.count(1):
        x = x * 2 + step
        if x.min() > 50:
            return x, step


def collected(x):
    state, states, doubles = None, [], [x[0]]
    for row in x:
        state = row if state is None else state * 0.5 + row
        states.append(state)
        doubles += [row, state]
    return torch.stack(states, 1), torch.cat(doubles), states[-1], len(doubles)


def written(x):
    out = torch.zeros_like(x)
    for index in reversed(range(len(x))):
        out[index] = x[index] + out[(index + 1) % x.shape[0]]
    return out


def summed(x):
    total = 0
    for index, (a, b) in enumerate(zip(x, x.flip(0).unbind(0), strict=False)):
        if a.sum() > b.sum():
            total = total + a * index
        else:
            total = total - b
    return total


def comprehension(x):
    return torch.stack([x[: end + 1].sum(0) for end in range(x.size(0))]) + sum(row.max() for row in x)


def nested(x):
    total = x.new_zeros(())
    for i in range(x.shape[0]):
        for j in range(i, x.shape[0], 2):
            total = total + x[i] @ x[j]
    return total


def over_data(x):
    total = torch.zeros(3)
    for index in (x[:, 0] > 0.5).nonzero()[:, 0].tolist():
        total += x[index]
    return total


def in_chunks(x):
    for row in x:
        assert row.min() > 0
    return torch.cat([chunk.softmax(0) for chunk in x.split(3)])


def appended_until_done(x):
    steps, seen = 0, []
    while ((x > 0.0005) & (steps < 6)).any():
        x, steps = x / 3, steps + 1
        seen.append(x.sum(0))
    return torch.stack(seen)


def from_a_snapshot(x):
    column = x[:, 0].clone()
    values, lowest = column.tolist(), float("inf")
    column.zero_()
    for value in values:
        if value < lowest:
            lowest = value
    return x * lowest


def attending_to_a_cache(x):
    query = keys = values = x[None, None]
    while keys.sum() < 40 and keys.shape[2] < 9:
        keep = torch.ones(1, keys.shape[2], dtype=torch.bool)
        query = torch.nn.functional.scaled_dot_product_attention(query[:, :, -1:], keys, values, keep)
        keys, values = torch.cat([keys, query * 2], 2), torch.cat([values, query], 2)
    return values


def first_hit(x):
    for row in x:
        if row.max() > 4:
            return row
    return x.mean(0)


@pytest.mark.parametrize(
    "function",
    [
        *(counted, with_exits, only_returns, growing, endless, until_converged, collected, written),
        *(summed, comprehension, nested, over_data, first_hit, in_chunks, appended_until_done, from_a_snapshot),
        attending_to_a_cache,
    ],
)
def test_a_loop_is_kept(function):
    kinds = op_kinds(assert_matches(function, *ROWS, dynamic=[(0,)]))
    assert {"scan", "while_loop"} & set(kinds) and len(kinds) < 200


def test_a_loop_of_no_steps_gives_back_what_it_got():
    assert_matches(written, ROWS[0], (torch.zeros(0, 3),), dynamic=[(0,)])


def test_a_loop_whose_first_step_sets_it_up_refuses_to_take_none(tmp_path):
    convert(summed, ROWS[0], [(0,)]).save_asset(tmp_path / "m.tmk")
    with pytest.raises(tracemark.TracemarkError, match=r"test_loops.py:\d+"):
        Model.open(tmp_path / "m.tmk").run(torch.zeros(0, 3).numpy())


def test_such_a_loop_is_reported_if_an_ordinary_input_can_leave_it_no_step():
    def halved(x):
        total = 0
        while x.max() > 1:
            x, total = x / 2, total + x
        return x + total

    with pytest.warns(TracemarkWarning, match=r"(?s)test_loops.py:\d+ .*at least one step.*while x.max"):
        assert_matches(halved, ROWS[1], ROWS[3], dynamic=[(0,)])


@pytest.mark.parametrize("function", [counted, collected])
def test_the_program_runs_and_saves_in_torch(function, tmp_path):
    torch.export.save(export(function, ROWS[0], [(0,)]), tmp_path / "m.pt2")
    for inputs in ROWS[:2]:
        torch.testing.assert_close(tracemark.load(tmp_path / "m.pt2").module()(*inputs), function(*inputs))


def test_a_while_loop_that_cannot_be_kept_runs_as_often_as_the_example_did(tmp_path):
    def history(x):
        seen = {}
        while x.max() > 1:
            x = seen[len(seen)] = x / 4
        return sum(seen.values())

    with pytest.warns(TracemarkWarning, match=r"(?s)test_loops.py:\d+ .*while x.max\(\) > 1"):
        assert_matches(history, (torch.full((2,), 9.0),), (torch.full((2,), 15.0),)).save_asset(tmp_path / "m.tmk")
    for value in (3.0, 90.0):
        with pytest.raises(ExecutionError, match=r"test_loops.py:\d+"):
            Model.open(tmp_path / "m.tmk").run([value] * 2)


def test_a_write_to_a_tensor_that_is_also_in_a_list_is_not_lost():
    def running_sums(x):
        total, sums = torch.zeros(3), []
        for row in x:
            total = total + row
            sums.append(total)
        total.neg_()
        return torch.stack(sums)

    with pytest.raises(ConversionError, match=r"(?s)write in place.*for row in x"):
        export(running_sums, ROWS[0], [(0,)])


def test_a_batch_of_one_is_taken_where_a_test_of_it_only_skips_an_expand():
    def model(x):
        shift = torch.ones(1, 3)
        if shift.shape[0] != x.shape[0]:
            shift = shift.expand(x.shape[0], -1)
        return counted(x + shift)

    assert_matches(model, *ROWS, dynamic=[(0,)])


def test_a_for_loop_that_cannot_be_kept_names_its_line_and_the_reason():
    def by_name(x):
        named = {}
        for index in range(x.shape[0]):
            named[f"row{len(named)}"] = x[index]
        return named

    with pytest.raises(ConversionError, match=r"(?s)fixes it at 4, because .*dict.*Dim.AUTO.*for index in range"):
        export(by_name, ROWS[0], [(0,)])
    automatic = tracemark.export(Function(by_name), ROWS[0], dynamic_shapes=(({0: torch.export.Dim.AUTO},),))
    with pytest.warns(TracemarkWarning, match=r"axis 0 .* is fixed at 4, because .*test_loops.py:\d+"):
        tracemark.Converter().add_exported_program(automatic).convert()
