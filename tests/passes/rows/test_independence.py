import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracemark
from tests.helpers.parity import arrays, assert_same, convert, export
from tests.helpers.precision import at
from tracemark.debugging import inspect
from tracemark.ir import interpreter
from tracemark.partitioning import ByCut
from tracemark.precision import Policy
from tracemark.runtime import Model

WEIGHT, TABLE = torch.randn(4, 4), torch.randn(50, 4)


def numbers(x):
    return torch.arange(x.shape[0])


def checked(condition):
    def function(x):
        torch._assert_async(condition(x))
        return x * 2

    return function


def written(x):
    y = x.clone()
    y[numbers(x), x[:, :, 0].argmax(1)] = 0.0
    return y


def repeated(x):
    for _ in range(x.shape[1]):
        x = x.tanh() + x.mean(1, keepdim=True)
    return x


class Recurrent(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.layer = nn.LSTM(4, 3, batch_first=batch_first, bidirectional=True)

    def forward(self, x):
        return self.layer(x)[0]


INDEPENDENT = {
    "layers": lambda x: F.layer_norm(F.gelu(x @ WEIGHT), (4,)).softmax(1),
    "rows joined with positions": lambda x: (x.flatten(0, 1) @ WEIGHT).view(x.shape).sum(1),
    "rows inside a joined axis": lambda x: x.transpose(0, 1).reshape(-1, 4).relu().view(x.shape[1], -1, 4),
    "rows joined with heads": lambda x: torch.bmm(h := x.mT.reshape(-1, 2, x.shape[1]), h.mT).view(-1, 8),
    "convolution": lambda x: F.max_pool1d(F.conv1d(x.mT, WEIGHT[..., None], padding=1), 2),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True),
    "a token for each row": lambda x: torch.cat([TABLE[None, :1].expand(x.shape[0], -1, -1), x], 1),
    "a position of each row": lambda x: x[numbers(x), x[:, :, 0].argmax(1)],
    "a write to each row": written,
    "sorting in a row": lambda x: x.sort(1).values.cumsum(1).flip(1),
    "a loop over positions": repeated,
    "a branch on a size": lambda x: torch.cond(x.shape[1] > 4, torch.sin, torch.cos, (x,)),
    "a recurrent layer": Recurrent(batch_first=True),
    "a check of all": checked(lambda x: (x < 100).all()),
    "a check of none": checked(lambda x: ~x.isnan().any()),
    "a check of the largest": checked(lambda x: x.abs().max() < 100),
}

DEPENDENT = {
    "a mean over rows": lambda x: x - x.mean(0),
    "a mean over everything": lambda x: x / x.std(),
    "a softmax over rows": lambda x: x.softmax(0),
    "batch statistics": lambda x: F.batch_norm(x.mT, None, None, training=True),
    "the number of rows": lambda x: x / x.shape[0],
    "the number of a row": lambda x: x + numbers(x)[:, None, None],
    "a table by the number of a row": lambda x: x + TABLE[numbers(x)][:, None],
    "a table cut to the rows": lambda x: x + TABLE[: x.shape[0], None],
    "the rows reversed": lambda x: x.flip(0),
    "the rows rolled": lambda x: x.roll(1, 0),
    "the rows in another order": lambda x: x[x.shape[0] - 1 - numbers(x)],
    "the first row": lambda x: x + x[0],
    "a reshape that is no transpose": lambda x: x.reshape(x.shape[1], x.shape[0], 4).transpose(0, 1),
    "rows joined in two orders": lambda x: (x.flatten(0, 1) + x.transpose(0, 1).flatten(0, 1)).view(x.shape),
    "similarities": lambda x: (y := x.sum(1)) @ y.T,
    "the diagonal by the number of a row": lambda x: F.pad(x, (0, 0, 0, 50))[numbers(x), numbers(x)],
    "noise": lambda x: x + torch.rand(4),
    "a branch on all rows": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "a check of any": checked(lambda x: (x < 100).any()),
    "a check of the sum": checked(lambda x: x.sum() < 1000),
    "a check that the largest is large": checked(lambda x: x.max() > -100),
}


def entry_of(model, dynamic=(0, 1)):
    return convert(model, (torch.randn(3, 5, 4),), [dynamic])._module.entry_points["main"]


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_proved_and_give_the_same_alone(name):
    entry = entry_of(INDEPENDENT[name])
    signature, x = entry.signature(), torch.randn(6, 7, 4)
    if signature.rows.axis(signature.inputs[0]) != 0:
        x = x.transpose(0, 1)
    given, axis = signature.rows.axis(signature.inputs[0]), signature.rows.axis(signature.outputs[0])
    apart = [interpreter.run(entry.graph, [one])[0] for one in x.split([1, 3, 2], given)]
    assert_same(arrays(torch.cat(apart, axis)), arrays(interpreter.run(entry.graph, [x])))


@pytest.mark.filterwarnings("ignore:the converted model does not take every size")
@pytest.mark.parametrize("name", DEPENDENT)
def test_dependent_rows_are_not_proved(name):
    assert entry_of(DEPENDENT[name], dynamic=(0,)).rows is None


def test_the_steps_of_a_recurrence_are_not_taken_for_rows():
    signature = entry_of(Recurrent(batch_first=False)).signature()
    assert signature.rows.axis(signature.inputs[0]) == 1


def test_inspect_names_the_expression_that_mixes_rows(tmp_path):
    convert(lambda x: (x.relu() - x.amax(0)).tanh(), (torch.randn(3, 4),), [(0,)]).save_asset(tmp_path / "m.tmk")
    assert re.search(r"rows +may be mixed at \S*test_independence.py:\S+ \(aten.amax", str(inspect(tmp_path / "m.tmk")))


def test_inspect_names_an_output_without_an_axis_of_rows(tmp_path):
    convert(lambda x: x.relu().flatten(), (torch.randn(3, 4),), [(0,)]).save_asset(tmp_path / "m.tmk")
    assert re.search(r"rows +may be mixed at \S*test_independence.py", str(inspect(tmp_path / "m.tmk")))


def test_an_input_without_the_rows_is_shared():
    program = convert(lambda x, table: x @ table.T, (torch.randn(3, 4), torch.randn(5, 4)), [(0,), (0,)])
    signature = program._module.entry_points["main"].signature()
    assert [signature.rows.axis(one) for one in signature.inputs] == [0, None]


def test_inputs_whose_rows_have_different_names_count_together():
    program = convert(lambda x, y: x + y[numbers(x)], (torch.randn(3, 4), torch.randn(3, 4)), [(0,), (0,)])
    assert len(program._module.entry_points["main"].rows.sizes) == 2


def test_a_static_precisions_check_for_nan_keeps_the_rows_apart():
    x = torch.randn(3, 64)
    program = at(Policy("int8-static", samples=[(x,)]), export(nn.Linear(64, 64), (x,), [(0,)]))
    assert program._module.entry_points["main"].rows.isolated and "nan_marks" in str(program)


def test_a_write_to_an_input_rules_out_the_proof():
    assert entry_of(lambda x: x.add_(1) * 2).rows is None


@pytest.mark.parametrize(("precision", "isolated"), [("int8-dynamic", True), ("int8-dynamic-tensor", False)])
def test_rows_that_share_a_scale_are_not_isolated(precision, isolated):
    program = at(precision, export(nn.Linear(64, 64), (torch.randn(3, 64),), [(0,)]))
    assert program._module.entry_points["main"].rows.isolated is isolated


@pytest.mark.parametrize("debug", ["locations", "none"])
def test_every_kind_of_artifact_keeps_the_proof(tmp_path, debug):
    whole = convert(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), (torch.randn(3, 4),), [(0,)])
    parts, rows = whole.partition(ByCut("0")), whole._module.entry_points["main"].rows
    whole.save_onnx(tmp_path / "whole.onnx", debug=debug)
    for name, program in ("whole", whole), ("parts", parts):
        program.save_asset(tmp_path / f"{name}.tmk", debug=debug)
        program.save_bundle(tmp_path / name, debug=debug)
    assert rows is not None
    for name in ("whole.onnx", "whole.tmk", "parts.tmk", "whole", "parts"):
        assert Model.open(tmp_path / name)["main"].rows == rows


def test_a_proof_that_does_not_fit_its_signature_is_damage(tmp_path):
    convert(nn.Linear(4, 2), (torch.randn(3, 4),), [(0,)]).save_onnx(path := tmp_path / "m.onnx")
    path.write_bytes(path.read_bytes().replace(b'"sizes":["input_dim0"]', b'"sizes":["input_dim9"]'))
    with pytest.raises(tracemark.ArtifactError, match="what it says about the rows"):
        Model.open(path)
