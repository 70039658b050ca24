"""State that an export would freeze is carried or refused, and what only looks like state converts."""

import copy
import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import tracemark
from tests.helpers.parity import assert_program_matches
from tracemark import ConversionError, Converter
from tracemark.runtime import Model


def net(forward, **members):
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, member in copy.deepcopy(members).items():
        setattr(module, name, member)
    return module.eval()


def counter(self, x):
    self.steps += 1
    return x * self.steps


def late_counter(self, x):
    self.steps += 1
    return x * 2 if self.steps > 1000 else x + 1


def flag(self, x):
    self.flag = not self.flag
    return x * 2 if self.flag else x + 1


def first_call(self, x):
    scale, self.flag = 2 if self.flag else 3, True
    return x * scale


def history(self, x):
    self.seen.append(x)
    return torch.stack(self.seen).sum(0)


def long_history(self, x):
    self.seen.append(1)
    return x * (len(self.seen) > 50)


def running_total(self, x):
    self.total = self.total + x
    return self.total * 2


def first_input(self, x):
    self.last = x if self.last is None else self.last
    return x - self.last


def delay(self, x):
    self.oldest, self.older, self.last = self.older, self.last, x
    return x + 1 if self.oldest is None else self.oldest + 1


def in_dict(self, x):
    self.table["n"] += 1
    return x * self.table["n"]


def in_object(self, x):
    self.settings.scale *= 0.5
    return x * self.settings.scale


def in_array(self, x):
    self.array[0] += 1
    return x * float(self.array[0])


def new_buffer(self, x):
    self.register_buffer("made", getattr(self, "made", 0) + x)
    return self.made * 2


def assigned_data(self, x):
    self.kept.data = self.kept + x
    return self.kept * 2


def other_dtype(self, x):
    self.whole = self.whole + x
    return self.whole * 2


def other_shape(self, x):
    self.kept = self.kept.sum() + x.sum()
    return self.kept * 2


def first_size(self, x):
    self.steps = self.steps or x.shape[0]
    return x / self.steps


def new_parameter(self, x):
    self.weight = nn.Parameter(self.weight * 2)
    return x.sum() * self.weight


MEMBERS = {
    "steps": 0,
    "flag": False,
    "seen": [],
    "total": torch.zeros(3),
    "last": None,
    "older": None,
    "oldest": None,
    "table": {"n": 0},
    "settings": SimpleNamespace(scale=1.0),
    "array": np.zeros(2),
}


def with_members(forward):
    module = net(forward, **MEMBERS)
    module.register_buffer("kept", torch.zeros(3))
    module.register_buffer("spare", torch.ones(3))
    module.register_buffer("whole", torch.zeros(3, dtype=torch.int64))
    module.weight = nn.Parameter(torch.ones(3))
    return module


def attributes(module):
    return repr({name: value for name, value in vars(module).items() if "hook" not in name})


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(
    ("forward", "name"),
    [
        *[(counter, "steps"), (late_counter, "steps"), (flag, "flag"), (first_call, "flag"), (history, "seen")],
        *[(long_history, "seen"), (running_total, "total"), (first_input, "last"), (delay, "last")],
        *[(in_dict, "table['n']"), (in_object, "settings.scale"), (in_array, "array"), (new_buffer, "made")],
        *[(assigned_data, "kept.data"), (other_dtype, "whole"), (other_shape, "kept")],
        (new_parameter, "weight"),
    ],
)
def test_state_that_would_freeze_is_refused_with_its_attribute_and_line(forward, name):
    module = with_members(forward)
    before = attributes(module)
    with pytest.raises(ConversionError) as caught:
        tracemark.export(module, (torch.ones(3),))
    lines, first = inspect.getsourcelines(forward)
    assert repr(name) in str(caught.value)
    assert f"test_frozen_state.py:{first + 1}\n    {lines[1].strip()}" in str(caught.value)
    assert attributes(module) == before


@pytest.mark.filterwarnings("ignore:While compiling")
def test_the_attribute_at_fault_is_told_from_harmless_ones_even_in_a_strict_export():
    def forward(self, x):
        self.steps += 1
        return self.inner(x)

    for strict in (False, True):
        with pytest.raises(ConversionError, match=r"'inner\.flag'"):
            tracemark.export(net(forward, steps=0, inner=net(flag, flag=False)), (torch.ones(3),), strict=strict)


def growing_table(self, x):
    if self.last is None or self.last.shape[0] < x.shape[0]:
        self.last = torch.arange(x.shape[0]).cos()
    return x * self.last[: x.shape[0]]


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_a_size_that_the_first_call_leaves_behind_is_state_unless_it_is_only_a_cache():
    example = {"args": (torch.ones(3),), "dynamic_shapes": ({0: torch.export.Dim.DYNAMIC},)}
    with pytest.raises(ConversionError, match="'steps'"):
        tracemark.export(with_members(first_size), **example)
    assert_program_matches(
        Converter().add_pytorch_module(with_members(growing_table), **example).convert(),
        with_members(growing_table),
        [(torch.rand(size),) for size in (2, 9, 1)],
    )


def bookkeeping(self, x):
    self.steps += 1
    self.seen.append(x.shape)
    self.table["n"] += 1
    self.last = x * 2
    self.total = self.total + x.detach()
    return self.last + 1


def lazy_table(self, x):
    if self.last is None:
        self.last = torch.arange(3.0).cos()
    return x * self.last


def scaled_once(self, x):
    if not self.flag:
        with torch.no_grad():
            self.weight.div_(4)
        self.flag = True
    return x * self.weight


def assigned_buffer(self, x):
    self.steps += 1
    self.kept = self.kept + x
    return self.kept * 2


def previous_input(self, x):
    previous, self.kept = self.kept, x * 1
    return previous


def swapped_buffers(self, x):
    self.kept, self.spare = self.spare, self.kept.add_(x)
    return self.kept - 2 * self.spare


def written_attribute(self, x):
    return self.total.add_(x) * 2


def written_data(self, x):
    self.kept.data.add_(x)
    return self.kept * 2


def inside(forward):
    return net(lambda self, x: self.inner(x) + 1, inner=with_members(forward))


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize("build", [with_members, inside])
@pytest.mark.parametrize(
    "forward",
    [
        bookkeeping,
        lazy_table,
        scaled_once,
        assigned_buffer,
        previous_input,
        swapped_buffers,
        written_attribute,
        written_data,
    ],
)
def test_other_changes_convert_and_match_over_several_calls(forward, build, tmp_path):
    module = build(forward)
    before = list(map(attributes, module.modules()))
    program = Converter().add_pytorch_module(module, (torch.ones(3),)).convert()
    program.save_asset(tmp_path / "m.tmk")
    assert list(map(attributes, module.modules())) == before
    calls = [torch.rand(3) for _ in range(3)]
    with torch.no_grad():
        wanted = [module(x).clone() for x in calls]
    # The module has moved on, and the program has not.
    program.save_asset(tmp_path / "m.tmk")
    model = Model.open(tmp_path / "m.tmk")
    for x, want in zip(calls, wanted, strict=True):
        torch.testing.assert_close(torch.from_numpy(model.run(x)["output"]), want)


def test_an_rwkv_that_rescales_itself_keeps_its_weights_as_weights(tmp_path):
    config = transformers.RwkvConfig(vocab_size=32, hidden_size=8, num_hidden_layers=3, rescale_every=1)
    rwkv = transformers.RwkvModel(config).eval()
    for weight in rwkv.parameters():
        weight.data.normal_(0, 0.5)
    module = net(lambda self, ids: self.rwkv(ids, use_cache=False).last_hidden_state, rwkv=rwkv)
    Converter().add_pytorch_module(module, (torch.tensor([[1, 2, 3]]),)).convert().save_asset(tmp_path / "m.tmk")
    model = Model.open(tmp_path / "m.tmk")
    assert model.state == {} and not module.rwkv.layers_are_rescaled
    for ids in torch.randint(32, (2, 1, 3)):
        torch.testing.assert_close(torch.from_numpy(model.run(ids)["output"]), module(ids), atol=1e-4, rtol=1e-4)


def after_a_loop(forward):
    def outer(self, x):
        while x.max() > 1:
            x = x / 2
        return self.inner(x)

    return net(outer, inner=with_members(forward))


def lazy_settings(self, x):
    if self.last is None or not self.flag:
        self.last, self.flag = SimpleNamespace(scales=[torch.tensor(8.0).log2().item(), x.ndim]), True
    self.steps += 1
    return x * sum(self.last.scales)


def lazy_pair(self, x):
    if self.last is None or not self.flag:
        self.last, self.flag = x * 1, True
    return x + self.last


def lazy_counter(self, x):
    self.last = (self.last or 0) + 1
    return x * (self.last > 1000)


def lazy_size(self, x):
    self.last = self.last if self.last is not None else [x.shape[0]]
    return x * self.last[0]


def test_settings_that_are_filled_on_first_use_convert_beside_a_loop_on_data():
    program = Converter().add_pytorch_module(after_a_loop(lazy_settings), torch.ones(3)).convert()
    assert_program_matches(program, after_a_loop(lazy_settings), [(torch.rand(3) * scale,) for scale in (1, 9)])


@pytest.mark.parametrize("forward", [lazy_pair, lazy_counter, lazy_size, first_call, counter])
def test_state_beside_a_loop_on_data_is_refused_with_its_line(forward):
    with pytest.raises(
        ConversionError, match=r"(?s)the attribute 'inner\.(\w+)'.*test_frozen_state.py:\d+\n.*self\.\1"
    ):
        tracemark.export(after_a_loop(forward), torch.ones(3), dynamic_shapes={0: "n"})
