import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import tracemark
from tests.helpers.parity import onnx_session
from tracemark import Converter, InputError, TracemarkWarning, UsageError
from tracemark.backends.tensorrt.profiles import resolve_sizes
from tracemark.debugging import compare
from tracemark.precision import Policy
from tracemark.runtime import Model

BATCH, PAST, NEW = Dim("batch"), Dim("past", max=6), Dim("new")


class Log(nn.Module):
    def forward(self, past, x, hidden):
        log = torch.cat([past, x], 1)
        return log, log.sum(1) + hidden, hidden + x.sum(1)


class Clear(nn.Module):
    def forward(self, x):
        return x[:, :0], x.sum(1)


class Length(nn.Module):
    def forward(self, past):
        return torch.ones_like(past).sum(1)


def exported():
    args = torch.ones(2, 3), torch.ones(2, 4), torch.ones(2)
    return tracemark.export(Log(), args, dynamic_shapes=({0: BATCH, 1: PAST}, {0: BATCH, 1: NEW}, {0: BATCH}))


def logging(pairs=None):
    return Converter().add_exported_program(exported(), state_pairs=pairs or {"past": "output_0", "hidden": "output_2"})


@pytest.fixture(scope="module")
def asset(tmp_path_factory):
    x, path = (torch.ones(2, 4),), tmp_path_factory.mktemp("pairs") / "m.tmk"
    converter = logging()
    for name, module, pairs in (
        ("clear", Clear(), {"past": "output_0", "hidden": "output_1"}),
        ("length", Length(), {"past": None}),
    ):
        shapes = ({0: BATCH, 1: NEW},)
        converter.add_pytorch_module(module, x, dynamic_shapes=shapes, entrypoint_name=name, state_pairs=pairs)
    converter.convert().save_asset(path)
    return path


def test_a_state_starts_empty_takes_the_batch_and_grows(asset):
    model = Model.open(asset)
    assert [one.name for one in (*model.inputs, *model.outputs)] == ["x", "output_1"]
    assert model.run([[1], [2], [3]])["output_1"].tolist() == [1, 2, 3]
    assert model.run([[1, 1], [0, 0], [0, 0]])["output_1"].tolist() == [4, 4, 6]
    assert model.state["past"].tolist() == [[1, 1, 1], [2, 0, 0], [3, 0, 0]]
    assert model.new_session().run([[7]])["output_1"].tolist() == [7]
    model.reset()
    assert model.run([[5]])["output_1"].tolist() == [5]


def test_entry_points_may_only_read_or_only_write(asset):
    model = Model.open(asset)
    model.run([[1, 2]])
    assert model["length"].run()["output"].tolist() == [2]
    assert model["clear"].run([[4, 4], [1, 1]]) == {}
    assert model.run([[1], [1]])["output_1"].tolist() == [9, 3]


def test_a_call_that_does_not_fit_the_state_is_refused_and_loses_nothing(asset):
    model = Model.open(asset)
    model.run([[1] * 7])
    with pytest.raises(InputError, match=r"state 'past' has size 1 on axis 0, but 2 \(batch\) is expected"):
        model.run([[1], [2]])
    with pytest.raises(InputError, match="state 'past' has size 7 on axis 1, but the model was exported for past"):
        model.run([[1]])
    assert model.state["past"].shape == (1, 7)


def test_onnx_keeps_the_pairs_in_place_and_a_bundle_keeps_the_state(tmp_path):
    program = logging().convert()
    program.save_onnx(tmp_path / "m.onnx")
    assert [one.name for one in onnx_session(tmp_path / "m.onnx").get_inputs()] == ["past", "x", "hidden"]
    outputs = Model.open(tmp_path / "m.onnx").run([[1]], [[2]], np.zeros(1, np.float32))
    assert {name: one.tolist() for name, one in outputs.items()} == {"output_0": [[1, 2]], "output_1": [3]}
    program.save_bundle(tmp_path / "bundle")
    model = Model.open(tmp_path / "bundle")
    assert [model.run([[2]])["output_1"].item() for _ in range(2)] == [2, 6]


def test_the_debugger_and_calibration_start_from_an_empty_state(asset):
    x = np.ones((3, 2), np.float32)
    assert not compare(exported(), asset, (x,)).diverged
    with pytest.warns(TracemarkWarning, match="no op takes fp16"):
        logging().convert(precision=Policy("fp16", samples=[(x,), (x,), (x[:1],)]))


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ({"passed": "output_0"}, "'passed', which is no input; the inputs are past, x, hidden"),
        ({"past": "log"}, "'log', which is no output; 'main' returns output_0, output_1, output_2"),
        ({"past": "output_0", "x": "output_0"}, "already updates something"),
        ({"past": "output_1"}, r"cannot be float32\[batch, past\] and float32\[batch\]"),
        (["past"], "takes a mapping"),
    ],
)
def test_bad_pairs_are_refused(pairs, message):
    with pytest.raises(UsageError, match=message):
        logging(pairs).convert()


def test_an_input_is_never_a_state_by_accident():
    converter = logging().add_pytorch_module(Length(), (torch.ones(2, 2),), entrypoint_name="length")
    with pytest.raises(UsageError, match="'past' of 'length' has the name of a state"):
        converter.convert()


def test_a_guessed_engine_profile_lets_the_cache_start_empty():
    with pytest.warns(TracemarkWarning, match="guessed"):
        spans = resolve_sizes(logging().convert()._module.entry_points["main"].signature(), {}, guess=True)
    assert (spans["past"][0], spans["new"][0]) == (0, 1)
