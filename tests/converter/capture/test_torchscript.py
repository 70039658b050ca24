"""Scripted, traced and loaded TorchScript converts with its dynamic sizes, its control flow and its lines."""

import inspect
import io
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional

import tracemark
from tests.helpers.parity import assert_matches, convert, export, op_kinds
from tests.helpers.torch_versions import needs_torchscript
from tracemark import ConversionError, ExecutionError
from tracemark.converter.capture.call_stacks import STACK_KEY
from tracemark.runtime import Model

pytestmark = [
    needs_torchscript,
    pytest.mark.filterwarnings("error::tracemark.TracemarkWarning", "ignore:.*torch.jit:DeprecationWarning"),
]

ROWS = [(torch.linspace(*ends, 4 * count).reshape(count, 4),) for *ends, count in ((0, 2, 3), (-3, 1, 5), (1, 9, 1))]


def reloaded(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


MAKERS = {
    "scripted": lambda module, example: torch.jit.script(module),
    "traced": lambda module, example: torch.jit.trace(module, example, check_trace=False),
    "scripted and loaded": lambda module, example: reloaded(torch.jit.script(module)),
    "traced and loaded": lambda module, example: reloaded(torch.jit.trace(module, example, check_trace=False)),
}


class Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x + 1)


def line_of(code, text):
    lines, first = inspect.getsourcelines(code)
    return first + next(at for at, line in enumerate(lines) if text in line)


class Sized(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 1, 1))

    def forward(self, x):
        y = self.layers(x) * 0.5
        n, c, h, w = y.shape
        y = functional.interpolate(y.view(n * 2, c // 2, h, w), size=[h * 2, w + 1]).reshape(x.size(0), -1)
        return y[:, : h + 1].softmax(-1) + torch.arange(n, dtype=x.dtype).unsqueeze(1) / w


@pytest.mark.parametrize("kind", MAKERS)
def test_sizes_stay_dynamic(kind):
    trials = [(torch.randn(shape),) for shape in ((3, 2, 8, 6), (1, 2, 5, 10))]
    assert_matches(Holder(MAKERS[kind](Sized().eval(), trials[0])), *trials, dynamic=[(0, 2, 3)])


def branches(x):
    if x.sum() > 30 or x.max() > 8:
        return x * 2
    if not x.min() < 0:
        x = x + x.size(0) ** 0.5
    return torch.sub(-x, 3, alpha=2)


def halving(x):
    steps = 0
    while x.abs().max() > 1:
        x = x / 2
        steps += 1
    return x + steps


def recurrence(x):
    state, rows = torch.zeros(4), x.unbind(0)
    outputs: list[Tensor] = []
    for step in range(len(rows)):
        state = torch.tanh(state + rows[step])
        outputs += [state]
    return torch.stack(outputs)


def early_exit(x):
    total = torch.zeros(4)
    for row in x:
        total = total + row
        if total.sum() > 4:
            break
    return total


class Pair(NamedTuple):
    values: Tensor
    count: int


def containers(x):
    with torch.no_grad():
        parts = {"first": x[:, :2], "second": x[:, 2:]}
    pair = Pair(torch.cat([parts[key] for key in parts.keys()][::-1], 1), max(x.shape[0], 4))  # noqa: SIM118
    kept = pair.values[pair.values > 0].to(torch.float64)
    return kept * pair.count, torch.tensor([x.size(0), 2])


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("function", [branches, halving, recurrence, early_exit, containers])
def test_control_flow_is_kept(function, is_loaded):
    scripted = torch.jit.script(function)
    assert_matches(Holder(reloaded(scripted) if is_loaded else scripted), *ROWS, dynamic=[(0,)])


def test_a_function_that_is_scripted_only_for_tracing():
    function = torch.jit.script_if_tracing(branches)
    traced = torch.jit.trace(Holder(function), ROWS[0], check_trace=False)
    for inner in (function, traced):
        assert_matches(Holder(inner), *ROWS, dynamic=[(0,)])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


@pytest.mark.parametrize("kind", ["scripted", "traced and loaded"])
def test_torchscript_as_the_root(kind):
    trials = [(torch.randn(2, 5, 4),), (torch.randn(1, 3, 4),)]
    module = MAKERS[kind](Recurrent().eval(), trials[0])
    assert_matches(module, *trials, dynamic=[(0, 1)])
    assert list(export(module, trials[0]).state_dict) == list(module.state_dict())


class Packed(Recurrent):
    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0]


def test_packed_sequences():
    trials = [(torch.randn(2, 5, 4), torch.tensor([2, 5])), (torch.randn(3, 4, 4), torch.tensor([3, 1, 2]))]
    assert_matches(torch.jit.script(Packed().eval()), *trials, dynamic=[(0, 1), (0,)])
    with pytest.raises(ConversionError, match=rf"(?s)Call the Python module.*:{line_of(Packed, 'pad_packed')}\n"):
        export(torch.jit.trace(Packed().eval(), trials[0], check_trace=False), trials[0])


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_packed_weights():
    quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
    scripted = convert(Holder(torch.jit.script(quantized)), ROWS[0], [(0,)])
    assert op_kinds(scripted) == op_kinds(convert(Holder(quantized), ROWS[0], [(0,)]))


def test_a_scripted_module_without_forward_is_refused():
    with pytest.raises(tracemark.UsageError, match="LSTM has no `forward`"):
        tracemark.export(torch.jit.script(nn.LSTM(4, 3)), ROWS[0])


@pytest.mark.parametrize("kind", MAKERS)
def test_ops_have_their_lines_and_modules(kind):
    example = (torch.randn(2, 2, 4, 4),)
    nodes = export(Holder(MAKERS[kind](Sized().eval(), example)), example).graph.nodes
    convolution, softmax = (next(one for one in nodes if name in str(one.target)) for name in ("conv", "softmax"))
    lines = [frame[1] for frame in softmax.meta["custom"][STACK_KEY]]
    assert lines == [line_of(Sized, "softmax"), line_of(Holder, "self.inner(")]
    assert list(convolution.meta["nn_module_stack"].values())[-1] == ("inner.layers.0", "torch.nn.modules.conv.Conv2d")


def checked(x):
    assert x.min() > 0, "only positive values"
    return x.log()


def test_an_assertion_is_checked_at_run_time(tmp_path):
    convert(Holder(torch.jit.script(checked)), ROWS[0]).save_asset(tmp_path / "m.tmk")
    model = Model.open(tmp_path / "m.tmk", threads=1)
    with pytest.raises(ExecutionError, match=rf":{line_of(checked, 'assert')}.*only positive values"):
        model.run((ROWS[0][0] - 5).numpy())


class Remembers(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.seen = how, [0]
        self.register_buffer("last", torch.zeros(3, 4))

    def forward(self, x):
        y = x + self.last
        if self.how == "assign":
            self.last = x * 2
        elif self.how == "append":
            self.seen.append(1)
        else:
            self.last.copy_(x)
        return y


@pytest.mark.parametrize(("how", "text"), [("assign", "self.last = x"), ("append", "self.seen.append")])
def test_a_changed_attribute_is_refused_with_its_line(how, text):
    with pytest.raises(ConversionError, match=rf"(?s)changes the attribute.*copy_.*:{line_of(Remembers, text)}\n"):
        tracemark.export(Holder(torch.jit.script(Remembers(how))), ROWS[0])


def test_a_written_buffer_is_state(tmp_path):
    module = Holder(torch.jit.script(Remembers("write")))
    program = tracemark.Converter().add_pytorch_module(module, ROWS[0]).convert()
    program.save_asset(tmp_path / "m.tmk")
    assert list(program._module.states) == ["inner.last"]
    assert not module.inner.last.any()


def test_a_fork_outside_a_script_is_an_ordinary_call():
    def model(x):
        futures = [torch.jit.fork(torch.softmax, x, dim=axis) for axis in range(2)]
        return torch.jit.wait(futures[0]) + futures[1].wait() * x.shape[0]

    assert_matches(model, *ROWS, dynamic=[(0,)])
