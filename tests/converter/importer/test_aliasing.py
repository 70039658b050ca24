"""In-place writes and views. Each case also runs from a saved program and from a functional one."""

import io

import pytest
import torch
import torch.nn.functional as F

import tracemark
from tests.helpers.parity import assert_matches, assert_program_matches, export


def write_through_a_slice(x):
    y = x.clone()
    y[:, 1:3] *= 2
    y[-1] = 7
    y[:, ::2] += 1
    y[:, 3] = x[:, 0]
    return y


def earlier_views_see_a_later_write(x):
    y = x + 1
    turned, row, flat = y.T, y[0], y.view(-1)
    before = turned * 1
    y.mul_(3)
    return before, turned, row, flat


def sibling_views_see_each_other(x):
    y = x.clone()
    left, right = y.chunk(2, dim=1)
    whole = y.unsqueeze(0).transpose(1, 2)
    left.add_(right)
    whole[0, 3].neg_()
    return left, right, whole, y


def reshape_aliases_only_when_it_can(x):
    y = x.clone()
    same, copied = y.reshape(-1), y[:, :3].T.reshape(-1)
    same.add_(1)
    copied.add_(10)
    return y, same, copied


def conversions_alias_only_when_they_change_nothing(x):
    y = x.clone()
    y.to(torch.float32).contiguous().detach().add_(1)
    y.to(torch.float64).add_(10)
    y.to(torch.float32, copy=True).add_(100)
    y.clone().add_(1000)
    (y * 1).add_(10000)
    return y


def a_write_keeps_the_dtype(x):
    half, whole = x.half(), (x * 9).int()
    half += x
    whole[0] = x[0] * 3
    whole.masked_fill_(x > 1, 2.9)
    return half.float().round(decimals=1) * 0 + whole, whole


def out_arguments_are_written(x):
    y = torch.zeros_like(x)
    torch.mul(x[0], 2, out=y[0])
    return y


def the_input_itself_is_written(x):
    corner = x[:, :2]
    corner += 5
    return x.sum(-1)


def a_write_inside_no_grad_shows_outside(x):
    y = x.clone()
    view = y[:, 1]
    with torch.enable_grad(), torch.no_grad():
        doubled = y.relu_() * 2
    return view, doubled


CASES = [
    write_through_a_slice,
    earlier_views_see_a_later_write,
    sibling_views_see_each_other,
    reshape_aliases_only_when_it_can,
    conversions_alias_only_when_they_change_nothing,
    a_write_keeps_the_dtype,
    out_arguments_are_written,
    the_input_itself_is_written,
    a_write_inside_no_grad_shows_outside,
]


@pytest.mark.parametrize("route", ["direct", "saved", "functional"])
@pytest.mark.parametrize("case", CASES)
def test_writes_match_eager(case, route):
    trials = [(torch.randn(n, 4),) for n in (3, 2, 5)]
    program = export(case, trials[0], [(0,)])
    if route == "saved":
        torch.export.save(program, saved := io.BytesIO())
        program = torch.export.load(io.BytesIO(saved.getvalue()))
    program = program.run_decompositions() if route == "functional" else program
    assert_program_matches(tracemark.Converter().add_exported_program(program).convert(), case, trials)


def test_inactive_dropout_is_its_input():
    def model(x):
        y = x + 1
        F.dropout(y, 0.5, training=False).mul_(2)
        return y

    trial = (torch.randn(3),)
    assert_program_matches(tracemark.Converter().add_exported_program(export(model, trial)).convert(), model, [trial])


def test_an_empty_out_argument_grows_to_a_dynamic_size():
    def model(x):
        joined, shifted = torch.empty(0), x.new_empty(0)
        torch.cat([x, x], out=joined)
        torch.add(x, 1, out=shifted)
        return joined.sum(), joined, shifted

    assert_matches(model, *[(torch.randn(n),) for n in (4, 1)], dynamic=[(0,)])


@pytest.mark.filterwarnings("ignore::tracemark.TracemarkWarning")
def test_clones_of_one_tensor_are_updated_separately():
    def model(x, start):
        mean, variance = start.clone(), start.clone()
        return F.batch_norm(x, mean, variance, training=True), mean, variance

    assert_matches(model, (torch.randn(5, 3), torch.rand(3)))
