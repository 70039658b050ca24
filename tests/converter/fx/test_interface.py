from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import tracemark
from tests.helpers.parity import Function, assert_matches, assert_program_matches, export
from tracemark import ConversionError, Converter, UsageError
from tracemark.runtime import Model

Pair = namedtuple("Pair", ["low", "high"])


@dataclass
class Boxes:
    corners: torch.Tensor
    scores: torch.Tensor


torch.export.register_dataclass(Boxes, serialized_type_name="tests.Boxes")


def load(converter, folder):
    converter.convert().save_asset(folder / "m.tmk")
    return Model.open(folder / "m.tmk")


def names(specs):
    return [spec.name for spec in specs]


def test_names_come_from_arguments_and_keys(tmp_path):
    class Nested(nn.Module):
        def forward(self, Boxes_in, table, unused, nothing, count, *, scale):
            total = Boxes_in.corners + table["range"].low + table["list"][0] * scale
            return {"boxes": Boxes(total, Boxes_in.scores), "scale": count, "none": None, "more": [total, 2.5]}

    one = [torch.rand(2) for _ in range(7)]
    args = (Boxes(*one[:2]), {"range": Pair(*one[2:4]), "list": [one[4]]}, one[5], None, 3)
    model = load(Converter().add_pytorch_module(Nested(), args, {"scale": one[6]}), tmp_path)
    assert names(model.inputs) == [
        *("Boxes_in_corners", "Boxes_in_scores", "table_range_low", "table_range_high", "table_list_0"),
        *("unused", "scale"),
    ]
    outputs = model.run(*one)
    assert list(outputs) == names(model.outputs) == ["boxes_corners", "boxes_scores", "scale_1", "more_0", "more_1"]
    np.testing.assert_allclose(outputs["more_0"], one[0] + one[2] + one[4] * one[6], rtol=1e-6)
    assert (outputs["scale_1"].dtype, outputs["scale_1"], outputs["more_1"]) == (np.int64, 3, np.float32(2.5))


def test_outputs_may_be_inputs_weights_or_repeats():
    class Aliases(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("anchors", torch.randn(3))

        def forward(self, x, ignored):
            shifted = x + self.anchors
            return x, shifted, shifted, self.anchors, x * 1, x.shape[0]

    assert_matches(Aliases(), *[(torch.randn(n, 3), torch.randn(1)) for n in (2, 1)], dynamic=[(0,), ()])


def test_names_can_be_chosen(tmp_path):
    converter = Converter().add_exported_program(
        export(torch.add, (torch.ones(2), torch.ones(2))), input_names=["add_0", "b c"], output_names=["constant_0"]
    )
    assert load(converter, tmp_path).run([1, 2], **{"b c": [3, 4]})["constant_0"].tolist() == [4, 6]


@pytest.mark.parametrize("saved", [False, True])
def test_axes_take_the_names_of_their_dims(tmp_path, saved):
    class Join(nn.Module):
        def forward(self, x, y):
            return torch.cat([x, y], 1)

    batch, half = Dim("batch"), Dim("half", max=50)
    shapes = {"x": {0: batch, 1: 2 * half}, "y": {0: batch, 1: Dim.DYNAMIC}}
    program = tracemark.export(Join(), (torch.ones(2, 4), torch.ones(2, 3)), dynamic_shapes=shapes)
    if saved:
        torch.export.save(program, tmp_path / "m.pt2")
        program = torch.export.load(tmp_path / "m.pt2")
    model = load(Converter().add_exported_program(program), tmp_path)
    assert [spec.shape[0] for spec in (*model.inputs, *model.outputs)] == ["batch"] * 3
    assert model.inputs[1].shape[1] == "y_dim1"
    assert model.run(torch.ones(1, 6), torch.ones(1, 1))["output"].shape == (1, 7)


def test_a_size_known_only_through_a_derived_axis():
    class Halves(nn.Module):
        def forward(self, x):
            return x[1:].reshape(-1, 2).sum(1) * torch.arange(x.shape[0] // 2)

    program = tracemark.export(Halves(), (torch.ones(7),), dynamic_shapes=({0: 2 * Dim("n") + 1},))
    trials = [(torch.randn(n),) for n in (5, 11)]
    assert_program_matches(Converter().add_exported_program(program).convert(), Halves(), trials)


def test_an_int_input_can_be_symbolic(tmp_path):
    class Repeat(nn.Module):
        def forward(self, x, times):
            return x.expand(times, -1) * times

    converter = Converter().add_pytorch_module(Repeat(), (torch.ones(2), 3), dynamic_shapes=(None, Dim.DYNAMIC))
    model = load(converter, tmp_path)
    assert model.run([1, 2], times=4)["output"].tolist() == [[4, 8]] * 4
    with pytest.raises(tracemark.InputError, match="'times' has the value -1"):
        model.run([1, 2], -1)


def test_the_callers_program_and_weights_are_untouched(tmp_path):
    module = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Flatten(), nn.ReLU(inplace=True)).eval()
    program = export(module, (torch.randn(2, 2, 3, 3),), [(0,)])
    shape_env = program.graph.output_node().args[0][0].meta["val"].fake_mode.shape_env

    def snapshot():
        weights = {name: tensor.tolist() for name, tensor in program.state_dict.items()}
        return str(program), [sorted(node.meta) for node in program.graph.nodes], weights, len(shape_env.guards)

    before, converted = snapshot(), Converter().add_exported_program(program).convert()
    text = str(converted)
    converted.save_onnx(tmp_path / "m.onnx")
    converted.save_asset(tmp_path / "m.tmk")
    assert (snapshot(), str(converted)) == (before, text)


def test_passes_are_timed_and_dumped(tmp_path):
    program = Converter().add_pytorch_module(nn.GELU(), (torch.ones(2),)).convert(dump_ir=tmp_path / "ir")
    program.save_onnx(tmp_path / "m.onnx", opset=18)
    dumps = sorted((tmp_path / "ir").iterdir())
    assert [path.stem[3:] for path in dumps] == [name for name, _ in program.pass_timings]
    assert "gelu(" in dumps[0].read_text()
    assert "erf(" in dumps[-1].read_text()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda ep: Converter().convert(), "nothing to convert"),
        (lambda ep: Converter().add_exported_program(nn.ReLU()), "use add_pytorch_module"),
        (lambda ep: Converter().add_pytorch_module(nn.ReLU(), {"input": torch.ones(2)}), "must be a tuple"),
        (lambda ep: Converter().add_exported_program(ep).add_exported_program(ep), "already an entry point"),
        (lambda ep: Converter().add_exported_program(ep, entrypoint_name="../up"), "made of letters"),
        (lambda ep: Converter().add_exported_program(ep, input_names="x"), "list of names"),
        (lambda ep: Converter().add_exported_program(ep, input_names=5), "list of names"),
        (lambda ep: Converter().add_exported_program(ep).convert().save_onnx(None), "expected a path"),
        (lambda ep: Model.open(None), "expected a path"),
        (lambda ep: Converter().add_exported_program(ep, input_names=["a", "b"]).convert(), "has 2 names"),
        (lambda ep: Converter().add_exported_program(ep, input_names=["a"], output_names=["a"]).convert(), "twice"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(UsageError, match=message):
        misuse(export(torch.relu, (torch.ones(2),)))


def test_a_module_that_cannot_be_exported_is_an_error_of_ours():
    with pytest.raises(ConversionError, match=r"(?s)Function cannot be traced.*test_interface\.py:\d+"):
        Converter().add_pytorch_module(Function(lambda x: x + x.data_ptr()), (torch.ones(2),))


def test_weights_without_data_are_refused():
    with pytest.raises(ConversionError, match="'weight' holds no dense data"):
        Converter().add_pytorch_module(nn.Linear(2, 2, device="meta"), (torch.ones(2, device="meta"),)).convert()


class Difference(nn.Module):
    def forward(self, a, b):
        return a - b


def test_one_example_may_serve_two_inputs_given_by_keyword_in_any_order(tmp_path):
    x = torch.ones(1)
    assert (
        load(Converter().add_pytorch_module(Difference(), (), {"b": x, "a": x}), tmp_path).run([5], [1])["output"] == 4
    )


def test_a_plain_export_that_merged_its_inputs_is_refused():
    x = torch.ones(1)
    with pytest.raises(tracemark.ConversionError, match="one tensor was the example for several inputs"):
        Converter().add_exported_program(torch.export.export(Difference(), (x, x))).convert()
