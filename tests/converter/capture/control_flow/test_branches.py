"""An `if`, a conditional expression or an `assert` on the data stays in the graph."""

import contextlib
import warnings
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import distributions, nn

import tracemark
from tests.helpers.parity import Function, assert_matches, convert, export, op_kinds
from tracemark import ConversionError, ExecutionError, TracemarkWarning
from tracemark.runtime import Model

pytestmark = pytest.mark.filterwarnings("error::tracemark.TracemarkWarning")

SIGNS = [(torch.tensor(one),) for one in ([1.0, 2.0, 0.5], [-1.0, -2.0], [9.0, -1.0, 4.0, 3.0], [-7.0], [0.25])]


def loaded(program, folder):
    program.save_asset(folder / "m.tmk")
    return Model.open(folder / "m.tmk", threads=1)


def chain(x):
    if x.sum() > 10:
        y = x * 2
    elif x.sum() > 0 and not x.min() < 0.3:
        y = x + 1
    elif x.max() < -5 or x.numel() > 50:
        y = x.abs()
    else:
        y = -x
    return y


def early_returns(x):
    for scale in (2, 3):
        x = x * scale
        with torch.no_grad():
            if x.max() > 8:
                if x.min() < 0:
                    return x, scale
                break
        if x.sum() < 0:
            continue
        x = x + 1
    else:
        x = x - 100
    return x / 2, 0


def in_place(x):
    out, stats = torch.zeros_like(x), {"scale": x.new_ones(()), "seen": [x]}
    view = out[:1]
    if (x > 0).any():
        out[x > 0] = 5
        stats["scale"] = x.max()
        stats["seen"][0] = x + 1
    return out * stats["scale"] + stats["seen"][0], view


def other_shapes(x):
    kept = x[x > 0]
    if len(kept) == 0:
        kept = x.new_zeros(1)
    best = kept.max() if kept.numel() > 0 else x.new_zeros(())
    return kept, best


def python_values(x):
    count, scale, is_odd = 1, 0.5, False
    if x.sum() > 1:
        count, scale, is_odd = 3, 2.0, True
    y = x.repeat(count) * scale
    return y + 1 if is_odd is True else y


def read_numbers(x):
    top = float(x.max())
    if int(x.sum()) > 2 or bool((x == 0.25).all()):
        x = x / top
    return x * 2 if torch.equal(x, x.abs()) else x


def nested_function(x):
    total = x.sum()

    def add(y):
        nonlocal total
        if y.mean() > 0:
            total = total + y.max()

    add(x), add(x - 1)
    return total


@dataclass(slots=True)
class Settings:
    gain: int = 1


def slotted_object(x):
    settings = Settings()
    if x.sum() > 0:
        settings.gain = 5
    return x * settings.gain if isinstance(settings.gain, int) else x


def attributes_elsewhere(x):
    y, table = x * 1, {"gain": 1.0}
    y.gain, store = 1.0, partial(table.__setitem__, "gain")
    if x.sum() > 0:
        y.gain = 5.0
        store(3.0)
    return y * y.gain + table["gain"]


def with_nan(x):
    number = x.log().sum().item()
    if number != number:
        return x * max(0.0, number) + max(x.sum(), x.log().sum())
    return x * min(number, 1.0) if 0 < number < 5 else x


def chosen_by_index(x):
    index = (x.sum() > 0).long() + (x.max() > 5).long()
    return (torch.sin, torch.cos, torch.tanh)[index](x) * [2.0, 3.0, 4.0][int(index)]


@pytest.mark.parametrize(
    "function",
    [
        *(chain, early_returns, in_place, other_shapes, python_values, read_numbers, nested_function, chosen_by_index),
        *(slotted_object, attributes_elsewhere, with_nan),
        lambda x: x.sin() if x.sum() > 0 else x.cos(),
    ],
)
def test_both_sides_are_kept(function):
    assert_matches(function, *SIGNS, dynamic=[(0,)])


class Base(nn.Module):
    def forward(self, x):
        return x + 1


class Derived(Base):
    def __init__(self):
        super().__init__()
        self.__gain = 3
        self.register_buffer("calls", torch.zeros(()))

    @torch.no_grad()
    def forward(self, x: torch.Tensor, shift: float = 0.5):
        y: torch.Tensor = x
        if x.sum() > 0:
            self.calls += 1
            y = super().forward(x) * self.__gain
        self.last = y
        return y + shift + self.calls


def test_a_method_keeps_its_defaults_its_base_class_and_its_state(tmp_path):
    module, code = Derived(), Derived.forward.__wrapped__.__code__
    model = loaded(convert(module, SIGNS[0], [(0,)]), tmp_path)
    assert Derived.forward.__wrapped__.__code__ is code
    for (x,) in SIGNS:
        torch.testing.assert_close(torch.from_numpy(model.run(x.numpy())["output"]), module(x))


def test_an_attribute_that_a_later_call_reads_is_refused_beside_a_branch():
    class Counting(nn.Module):
        steps = 0

        def forward(self, x):
            self.steps += 1
            return x * self.steps if x.sum() > 0 else x

    with pytest.raises(ConversionError, match=r"(?s)'steps'.*self\.steps \+= 1"):
        export(Counting(), SIGNS[0])


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.gate, self.experts = nn.Linear(4, count), nn.ModuleList(nn.Linear(4, 4) for _ in range(count))

    def forward(self, x):
        weight, choice = self.gate(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(choice == number)
            if rows.numel() == 0:
                continue
            out.index_add_(0, rows, expert(x[rows]) * weight[rows, None])
        return x + out


def test_idle_experts_cost_one_branch_each():
    model = nn.Sequential(Experts(3), Experts(3))
    program = assert_matches(model, *[(torch.randn(n, 4),) for n in (3, 1, 20)], dynamic=[(0,)])
    assert op_kinds(program).count("cond") == 6


def test_the_program_runs_saves_and_decomposes_in_torch(tmp_path):
    program = export(in_place, SIGNS[0], [(0,)])
    torch.export.save(program, tmp_path / "m.pt2")
    for one in (program, tracemark.load(tmp_path / "m.pt2"), program.run_decompositions()):
        for inputs in SIGNS[:3]:
            torch.testing.assert_close(one.module()(*inputs), in_place(*inputs))


def test_ops_inside_a_branch_have_their_exact_ranges():
    program = convert(chain, SIGNS[0])
    ops = [op for op in program._module.walk() if op.kind in ("mul", "abs")]
    line = chain.__code__.co_firstlineno
    stacks = [[(one.line - line, one.column, one.function) for one in op.origins[0].call_stack[:-1]] for op in ops]
    assert stacks == [[(2, 13, "chain")], [(6, 13, "chain")]]


def validated(x):
    assert x.isfinite().all() and x.min() > -100, f"bad input {x}"
    if (x > 50).any() or not x.sum() < 70:
        raise ValueError("too large")
    if x.max() > 20:
        torch._assert(x.min() > 0, "mixed signs")
    # Any use of torch.compile turns the default off for the whole process.
    return distributions.Normal(x, (x + 20).abs(), validate_args=True).log_prob(x + 1)


def test_validation_becomes_checks_with_their_lines(tmp_path):
    model = loaded(assert_matches(validated, *SIGNS, dynamic=[(0,)]), tmp_path)
    first = validated.__code__.co_firstlineno
    for values, line, message in (
        ([-200.0], 1, "bad input"),
        ([51.0], 2, "too large"),
        ([40.0, 40.0], 2, "too large"),
        ([30.0, -1.0], 5, "mixed signs"),
        ([-20.0], 7, "Expected parameter"),
    ):
        with pytest.raises(ExecutionError, match=rf"test_branches.py:{first + line}:.*{message}"):
            model.run(values)


def other_dtype(x):
    y = x.long() if x.sum() > 0 else x
    return y * 2


def other_length(x):
    parts = [x]
    if x.sum() > 0:
        parts.append(x)
    return torch.stack(parts)


def maybe_the_same_tensor(x):
    kept = x.clone()
    y = kept if x.sum() > 0 else x * 2
    y += 1
    return kept


def differentiated(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        penalty = x.square().sum() if x.sum() > 0 else x.new_zeros(())
        return torch.autograd.grad(x.sum() + penalty, x)[0]


def compared_by_identity(x):
    y = x if x.sum() > 0 else x * 2
    return y + 100 if y is x else y


def written_finally(x):
    y = x.clone()
    try:
        if x.sum() > 0:
            return y
        y = y * 2
    finally:
        y += 1
    return y


def in_a_generator(x):
    def parts():
        yield x * 2 if x.sum() > 0 else x

    return next(parts())


def caught_assertion(x):
    try:
        assert x.sum() > 0
    except (KeyError, AssertionError):
        return -x
    return x


def caught_by_a_caller(x):
    def validate():
        if not x.sum() > 0:
            raise KeyError("negative")

    with contextlib.suppress(LookupError):
        validate()
        return x
    return -x


def caught_from_a_side(x):
    def refuse():
        raise ValueError("negative")

    try:
        return x if x.sum() > 0 else refuse()
    except ValueError:
        return -x


def other_side_fails(x):
    return x * 2 if x.sum() > 0 else torch.tensor(float(x.data_ptr())).expand(3)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (other_dtype, "int64 tensor .* on one path and a float32"),
        (other_length, "length 2 on one path"),
        (maybe_the_same_tensor, "write in place"),
        (differentiated, "derivative"),
        (compared_by_identity, "very tensor"),
        (written_finally, "write in place"),
        (in_a_generator, "needs the value"),
        (caught_assertion, "the model catches"),
        (caught_by_a_caller, "the model catches"),
        (caught_from_a_side, "the model catches"),
        (other_side_fails, "other side cannot be traced"),
    ],
)
def test_a_side_that_cannot_be_kept_is_reported_and_refused(function, reason, tmp_path):
    with pytest.warns(TracemarkWarning, match=rf"(?s)test_branches.py:\d+ .*{reason}.*x.sum\(\) > 0"):
        model = loaded(assert_matches(function, SIGNS[0], SIGNS[2], dynamic=[(0,)]), tmp_path)
    with pytest.raises(ExecutionError, match=r"test_branches.py:\d+"):
        model.run(SIGNS[1][0].numpy())


@pytest.mark.parametrize("function", [caught_assertion, caught_by_a_caller, caught_from_a_side])
def test_an_example_may_take_the_handler(function):
    with pytest.warns(TracemarkWarning, match="the model catches"):
        assert_matches(function, SIGNS[1], SIGNS[3], dynamic=[(0,)])


def test_a_check_stays_one_inside_a_try_that_would_not_catch_it(tmp_path):
    def model(x):
        try:
            assert x.sum() > 0, "negative"
        except KeyError:
            return -x
        except Exception as error:
            raise RuntimeError from error
        return x * 2

    with pytest.raises(ExecutionError, match="negative"):
        loaded(assert_matches(model, SIGNS[0], SIGNS[2], dynamic=[(0,)]), tmp_path).run([-1.0])


def test_a_test_of_weights_alone_is_settled_without_a_report():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("kind", torch.tensor(1))

        def forward(self, x):
            return getattr(x, ("sin", "cos")[self.kind])()

    with warnings.catch_warnings(action="error", category=TracemarkWarning):
        assert "cond" not in op_kinds(assert_matches(Model(), *SIGNS, dynamic=[(0,)]))


def test_a_strict_export_keeps_no_python_branch():
    with pytest.raises(Exception, match="ata-dependent"):
        tracemark.export(Function(chain), SIGNS[0], strict=True)
