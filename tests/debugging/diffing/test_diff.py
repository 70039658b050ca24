import json
import math

import numpy as np
import onnx
import pytest
import torch

from tests.helpers.sources import LAYERED, convert_net, convert_source, line_of
from tracemark import ArtifactError, Converter
from tracemark.debugging import diff, strip
from tracemark.partitioning import ByCut

BRANCHING = LAYERED.replace("b = x.cos()", "b = torch.cond(x.sum() > 0, lambda v: v.exp(), lambda v: v.tanh(), (x,))")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    program = convert_source(folder, LAYERED)[1]
    program.save_asset(folder / "m.tmk")
    program.save_onnx(folder / "m.onnx")
    return folder / "m.tmk"


def saved(folder, text, **names):
    convert_source(folder, text, **names)[1].save_asset(folder / "m.tmk")
    return folder / "m.tmk"


def edited(base, tmp_path, old, new):
    """What changes when `old` is replaced. As after any edit, only the new source is at hand."""
    assert old in LAYERED
    return diff(base, saved(tmp_path, LAYERED.replace(old, new)), source_roots=[tmp_path])


def summary(difference):
    return [(str(one), (site := one.new or one.old) and site.source_location.line) for one in difference.changes]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import torch\n", "import torch\n\n# Everything moves down.\n"),
        ("a = x.sin()\n        b = x.cos()", "b = x.cos()\n        a = x.sin()"),
        ("y = self.fc(x).relu()", "projected = self.fc(x)\n        y = projected.relu()"),
        ("x = self.layers(x)", "unused = x.sin() / x.cos()\n        x = self.layers(x)"),
        ("self.head", "self.classifier"),
        ("b = x.cos()", "b = (lambda moved: moved.cos())(x)"),
    ],
    ids=["moved", "reordered", "reformatted", "renumbered", "module renamed", "moved to a helper"],
)
def test_what_leaves_the_computation_alone_is_no_difference(base, tmp_path, old, new):
    difference = edited(base, tmp_path, old, new)
    assert (summary(difference), difference.differs) == ([], False)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("x = self.layers(x)", "x = self.layers(x.abs())", "+ Abs: float32[batch, 4]"),
        ("b = x.cos()", "b = x", "- Cos: float32[batch, 4]"),
        ("b = x.cos()", "b = x.floor()", "~ Cos -> Floor"),
        ("softmax(1)", "softmax(0)", "~ Softmax: axis 1 -> 0"),
        ("b = x.cos()", "b = a.cos()", "~ Cos: operand 0: Sub at net.py:12:16 -> Sin at net.py:23:13"),
    ],
)
def test_one_edit_is_one_change_at_its_line(base, tmp_path, old, new, expected):
    assert summary(edited(base, tmp_path, old, new)) == [(expected, line_of(LAYERED, old))]


def test_swapped_operands_are_a_change(base, tmp_path):
    (change,) = edited(base, tmp_path, "a / b", "b / a").changes
    assert change.details[0] == "operand 0: Sin at net.py:23:13 -> Cos at net.py:24:13"


def test_an_op_among_its_likes_is_found_at_its_own_line(tmp_path):
    def chain(*operands):
        return LAYERED.replace("b = x.cos()", "b = x.cos()" + "".join(f"\n        a = a + {one}" for one in operands))

    difference = diff(saved(tmp_path / "a", chain("b", "x", "x")), saved(tmp_path / "b", chain("b", "b", "x", "x")))
    assert summary(difference) == [("+ Add: float32[batch, 4]", line_of(LAYERED, "x.cos()") + 2)]


def test_a_change_in_every_layer_is_said_once(base, tmp_path):
    assert str(edited(base, tmp_path, "y * 0.5", "y * 0.25")).splitlines()[3:] == [
        "entry point main",
        "  layers.{0-2}",
        "    net.py:12  return x - y * 0.25",
        "      ~ Mul: operand 1: 0.5 -> 0.25",
        "",
        "3 ops changed",
    ]


def test_shapes_and_dtypes(base, tmp_path):
    assert [text for text, _ in summary(edited(base, tmp_path / "wide", "600", "700"))] == [
        "~ output output: float32[batch, 600] -> float32[batch, 700]",
        "~ Gemm: float32[batch, 600] -> float32[batch, 700]",
        "~ Softmax: float32[batch, 600] -> float32[batch, 700]",
        "~ weight head.weight: float32[600, 4] -> float32[700, 4]",
    ]
    assert "~ Softmax: float32 -> float64" in str(edited(base, tmp_path / "double", ".softmax", ".double().softmax"))


def test_a_new_name_in_the_interface_changes_no_op(base, tmp_path):
    changes = diff(base, saved(tmp_path, LAYERED, input_names=["features"])).changes
    assert [(one.action, one.name) for one in changes] == [("removed", "input x"), ("added", "input features")]


def test_inside_control_flow(tmp_path):
    before = saved(tmp_path / "a", BRANCHING)
    changed = saved(tmp_path / "b", BRANCHING.replace("v.tanh()", "v.tanh().neg()"))
    swapped = saved(tmp_path / "c", BRANCHING.replace("exp(), lambda v: v.tanh()", "tanh(), lambda v: v.exp()"))
    assert [str(one) for one in diff(before, changed).changes] == ["+ Neg: float32[batch, 4]"]
    assert [one.name for one in diff(before, swapped).changes] == ["If"]


def test_weights_compare_by_content(base, tmp_path, monkeypatch):
    monkeypatch.setattr("tracemark.debugging.diffing.graphs._CHUNK", 1000)
    module = convert_source(tmp_path, LAYERED)[0]
    norm = module.head.weight.norm().item()
    module.head.weight[599, 3] += 0.4
    module.head.weight[0, 0] -= 0.3
    module.layers[1].fc.weight[0, 0] = math.nan
    convert_net(module).save_asset(tmp_path / "m.tmk")
    small, large = diff(base, tmp_path / "m.tmk").changes
    assert (small.name, small.new.module_path, small.drift.not_finite) == ("layers.1.fc.weight", "layers.1.fc", 1)
    assert (large.name, large.drift.values, large.drift.changed) == ("head.weight", 2400, 2)
    assert (large.drift.largest, large.drift.relative) == pytest.approx((0.4, 0.5 / norm), rel=1e-5)
    assert not diff(tmp_path / "m.tmk", tmp_path / "m.tmk").differs


def test_a_weight_stored_the_other_way_round(base, tmp_path):
    module = convert_source(tmp_path, LAYERED)[0]
    module.layers[2].fc.weight.copy_(module.layers[2].fc.weight.T.clone())
    convert_net(module).save_asset(tmp_path / "m.tmk")
    assert summary(diff(base, tmp_path / "m.tmk")) == [("~ weight layers.2.fc.weight: the same values, transposed", 11)]


def test_a_weight_that_another_tool_edited(base, tmp_path):
    model = onnx.load(base.with_name("m.onnx"))
    (weight,) = (one for one in model.graph.initializer if one.name == "head.weight")
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight).astype(np.float16), weight.name))
    onnx.save(model, tmp_path / "m.onnx")
    (change,) = diff(base.with_name("m.onnx"), tmp_path / "m.onnx").changes
    assert (change.details[0].count("float16"), 0 < change.drift.relative < 1e-3) == (1, True)


class Counter(torch.nn.Module):
    def __init__(self, start):
        super().__init__()
        self.register_buffer("total", torch.full((2,), start))

    def forward(self, x):
        return self.total.add_(x) * 2, x.sin()


def test_entry_points_states_and_outputs(tmp_path):
    x = (torch.ones(2),)
    Converter().add_pytorch_module(Counter(0.0), x, output_names=["p", "q"]).convert().save_asset(tmp_path / "a")
    converter = Converter().add_pytorch_module(Counter(1.0), x, output_names=["q", "p"])
    converter.add_pytorch_module(torch.nn.ReLU(), x, entrypoint_name="other").convert().save_asset(tmp_path / "b")
    changes = diff(tmp_path / "a", tmp_path / "b").changes
    names = ["entry point other", "total", "order of outputs", "source of output p", "source of output q"]
    assert [one.name for one in changes] == names
    assert str(changes[1]) == "~ weight total: 2 of 2 values changed, by up to 1"


def test_ops_pair_across_the_parts_of_an_entry_point(base, tmp_path):
    convert_source(tmp_path, LAYERED)[1].partition(ByCut("layers.1")).save_asset(tmp_path / "cut")
    assert [(one.action, one.name) for one in diff(base, tmp_path / "cut").changes] == [("added", "parts")]


def test_engines_compare_by_their_records_and_their_plans(tmp_path):
    pytest.importorskip("tensorrt_rtx", reason="building an engine needs TensorRT")
    for name, layers in (("a", [torch.nn.ReLU()]), ("b", [torch.nn.ReLU(), torch.nn.Softmax(1)])):
        converter = Converter().add_pytorch_module(torch.nn.Sequential(*layers), (torch.ones(2, 3),))
        converter.convert().save_tensorrt(tmp_path / name)
    difference = diff(tmp_path / "a", tmp_path / "b")
    assert [(one.action, one.name) for one in difference.changes] == [("changed", "plan of main"), ("added", "Softmax")]
    assert "an engine keeps no graph" in difference.notes[0]
    assert not diff(tmp_path / "a", tmp_path / "a" / "main.engine").differs


def test_stripped_artifacts_take_their_symbols_in_any_order(base, tmp_path):
    other = saved(tmp_path, LAYERED.replace("600", "700"))
    old, new = strip(base, tmp_path / "old"), strip(other, tmp_path / "new")
    assert diff(old.path, new.path, symbols=[new.symbols, old.symbols]).changes == diff(base, other).changes
    assert not diff(base, old.path, symbols=old.symbols).differs
    with pytest.raises(ArtifactError, match="new is stripped"):
        diff(old.path, new.path, symbols=[old.symbols])
    with pytest.raises(ArtifactError, match="from another build"):
        diff(base, old.path, symbols=[old.symbols, new.symbols])


def test_the_command_exits_with_1_on_a_difference(base, tmp_path, tracemark):
    other = saved(tmp_path / "new", LAYERED.replace("x.cos()", "x.tan()  # \x1b[2J"))
    assert tracemark("diff", base, base) == (0, f"{base} and {base} have the same interface, ops and weights\n")
    code, printed = tracemark("diff", base, other, "--source-root", "new")
    assert (code, "net.py:24  b = x.tan()  # \\x1b[2J" in printed) == (1, True)
    code, printed = tracemark("diff", other, base, "--source-root", "new", "--json")
    (change,) = (found := json.loads(printed))["changes"]
    site = change["new"]
    assert (code, change["name"], site["source_location"]["line"], site["text"]) == (1, "Tan -> Cos", 24, "")
    assert found["notes"] == ["net.py (new): the file has changed since the conversion, so it is not shown"]


def test_quantised_layers_are_shown_once_and_not_measured_against_their_floats(tmp_path):
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(3)))
    converter = Converter().add_pytorch_module(layers, (torch.ones(2, 64),))
    converter.convert().save_asset(tmp_path / "plain.tmk")
    converter.convert(precision="int8-dynamic").save_asset(tmp_path / "int8.tmk")
    text = str(diff(tmp_path / "plain.tmk", tmp_path / "int8.tmk", symbols=None))
    assert "~ weight {0-2}.weight: float32[64, 64] -> int8[64, 64]\n" in text
    assert "(old)" not in text
