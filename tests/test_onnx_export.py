"""`tracemark.onnx.export` takes what `torch.onnx.export` takes, and its files can stand in for that exporter's."""

import inspect
import io
import subprocess
import sys
import warnings

import onnx
import pytest
import torch
from torch import nn
from torch.onnx import OperatorExportTypes, TrainingMode

import tracemark
from tests.helpers.parity import Function, arrays, assert_fully_traced, assert_same, onnx_session, run_onnx
from tests.helpers.torch_versions import needs_torchscript
from tracemark import ConversionError, TracemarkWarning, UsageError
from tracemark.onnx import export

pytestmark = pytest.mark.filterwarnings("error::tracemark.TracemarkWarning", "ignore:the converted model does not take")
X, Y = torch.randn(2, 3), torch.randn(2, 3)


class Scale(nn.Module):
    def forward(self, x, factor=None, shift=None, mask=None):
        y = x * (2 if factor is None else factor) + (0 if shift is None else shift)
        return (y if mask is None else y * mask), {"total": y.sum(1)}


class Flagged(nn.Module):
    def forward(self, x, negate=True, mask=None):
        return (-x if negate else x) * mask


class Nested(nn.Module):
    def forward(self, parts):
        first, second = parts.values() if isinstance(parts, dict) else parts
        return first - second


def interface(model):
    def shapes(values):
        return [(one.name, [d.dim_param or d.dim_value for d in one.type.tensor_type.shape.dim]) for one in values]

    return shapes(model.graph.input), shapes(model.graph.output)


def test_it_takes_every_argument_of_the_peer():
    ours, peers = (inspect.signature(one).parameters.values() for one in (export, torch.onnx.export))
    assert [(one.name, one.kind) for one in ours] == [(one.name, one.kind) for one in peers]


def test_it_is_imported_on_first_use(monkeypatch):
    monkeypatch.delattr(tracemark, "onnx")
    assert tracemark.onnx.export is export
    script = "import sys, tracemark; assert not {'torch', 'tracemark.onnx'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


BATCH = {0: "batch-size"}
AS_THE_PEER = {
    "axes": (Scale, X, {"input_names": ["in"], "dynamic_axes": {"in": BATCH, "a": BATCH, "b": BATCH}}),
    "trailing dict": (Scale, (X, {"shift": Y}), {"input_names": ["in", "more"]}),
    "keywords out of order": (Scale, (X,), {"kwargs": {"mask": Y, "shift": -X}, "input_names": ["p", "q", "r"]}),
    "numbers": (Scale, (X, 3, Y), {"input_names": ["p", "q", "r"]}),
    "floats": (Scale, (X, 0.5, Y), {"input_names": ["p", "q", "r"]}),
    "default": (Flagged, (X, {"mask": Y}), {"input_names": ["p", "q", "r"]}),
    "dict argument": (Nested, ({"a": X, "b": Y}, {}), {"input_names": ["p", "q"]}),
    "list argument": (Nested, ([X, Y],), {"input_names": ["p", "q"]}),
    "written input": (lambda: nn.ReLU(inplace=True), X.abs(), {"input_names": ["p"]}),
}


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("case", AS_THE_PEER)
def test_the_file_stands_in_for_the_peers(case, dynamo, tmp_path):
    make, args, options = AS_THE_PEER[case]
    options = {"output_names": ["a", "b"] if make is Scale else ["a"], "dynamo": dynamo, **options}
    export(make().eval(), args, tmp_path / "ours.onnx", **options)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(make().eval(), args, tmp_path / "peer.onnx", **options)
    assert interface(onnx.load(tmp_path / "ours.onnx")) == interface(onnx.load(tmp_path / "peer.onnx"))
    ours, peer = onnx_session(tmp_path / "ours.onnx"), onnx_session(tmp_path / "peer.onnx")
    dtypes = {"tensor(float)": torch.float32, "tensor(double)": torch.float64, "tensor(int64)": torch.int64}
    shapes = [([size if isinstance(size, int) else 5 for size in one.shape], one.type) for one in peer.get_inputs()]
    inputs = arrays([(9 * torch.rand(shape)).to(dtypes[kind]) for shape, kind in shapes])
    assert_same(run_onnx(ours, inputs), run_onnx(peer, inputs))


def test_a_classic_script(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.Dropout().eval(), nn.Upsample(scale_factor=2))
    axes = {0: "batch", 2: "height"}
    result = export(
        model,
        torch.randn(1, 3, 8, 8),
        str(tmp_path / "m.onnx"),
        export_params=True,
        opset_version=17,
        do_constant_folding=True,
        input_names=["input", "learned_0"],
        output_names=["output"],
        dynamic_axes={"input": axes, "output": axes},
        dynamo=False,
    )
    assert result.check_result.passed
    assert [one.training for one in model.modules()] == [True, True, True, False, True]
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    saved = onnx.load(tmp_path / "m.onnx")
    assert saved.opset_import[0].version == 17
    assert interface(saved) == ([("input", ["batch", 3, "height", 8])], [("output", ["batch", 64, "height", 12])])
    x = torch.randn(3, 3, 5, 8)
    assert_same(run_onnx(onnx_session(tmp_path / "m.onnx"), [x.numpy()]), arrays(model.eval()(x)))


def test_the_result_saves_and_runs(tmp_path):
    model, x = nn.Linear(64, 64).eval(), torch.randn(5, 64)
    result = export(model, (x[:1],), dynamic_shapes={"input": {0: "n"}}, verify=True, optimize=True)
    result.optimize()
    assert result.check_result is None
    result.save(tmp_path / "m.onnx", external_data=True)
    assert (tmp_path / "m.onnx.data").stat().st_size >= model.weight.nbytes
    assert interface(result.model_proto) == ([("input", ["n", 64])], [("output", ["n", 64])])
    torch.testing.assert_close(result(x), (model(x),))


def test_calling_takes_the_arguments_of_the_module():
    result = export(Scale().eval(), (X, 3), kwargs={"mask": Y, "shift": -X})
    torch.testing.assert_close(result(Y, 3, mask=X, shift=-Y)[0], Scale()(Y, 3, -Y, X)[0])


def test_weights_go_beside_a_path_and_into_a_file_object(tmp_path):
    model, x, file = nn.Linear(64, 64).eval(), torch.randn(1, 64), io.BytesIO()
    export(model, x, tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx.data").exists()
    export(model, x, file)
    assert len(file.getvalue()) > model.weight.nbytes
    assert interface(onnx.load_from_string(file.getvalue()))[0] == [("input", [1, 64])]


def test_a_program_cannot_gain_a_dynamic_axis():
    with pytest.warns(TracemarkWarning, match="axis 0 of 'x', but the export has fixed it at 2"):
        export(tracemark.export(Scale(), X), dynamic_axes={"x": BATCH})


def test_a_program_is_checked_and_named():
    program = torch.export.export(Scale(), (X,), dynamic_shapes=({0: torch.export.Dim("n")},))
    result = export(program, f=io.BytesIO(), output_names=["y"], dynamic_axes={"x": BATCH})
    assert result.check_result.passed
    assert interface(result.model_proto) == ([("x", ["batch-size", 3])], [("y", ["n", 3]), ("output_1_total", ["n"])])


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize("kind", ["traced", "scripted", "function"])
def test_torchscript(kind, tmp_path):
    model = nn.Sequential(nn.Linear(3, 2), nn.ReLU())
    makers = {
        "traced": lambda: torch.jit.trace(model, X),
        "scripted": lambda: torch.jit.script(model),
        "function": lambda: torch.jit.trace(lambda input: input[:, 1:].relu(), X),
    }
    scripted = makers[kind]()
    result = export(scripted, X, tmp_path / "m.onnx", dynamic_axes={"input": {0: "n"}}, dynamo=False)
    assert_fully_traced(tmp_path / "m.onnx")
    assert interface(result.model_proto) == ([("input", ["n", 3])], [("output", ["n", 2])])
    x = torch.randn(5, 3)
    torch.testing.assert_close(result(x), (scripted(x),))


def test_an_exportable_module_brings_its_example():
    class Exportable(torch.onnx.ExportableModule):
        def forward(self, x):
            return -x

        def example_arguments(self):
            return (X,), None

        def input_names(self):
            return ["given"]

    assert interface(export(Exportable().eval()).model_proto)[0] == [("given", [2, 3])]


def test_the_check_stays_on(tmp_path):
    model = Function(lambda x: x + 1 if torch.compiler.is_exporting() else x).eval()
    with pytest.raises(ConversionError, match="Nothing was written"):
        export(model, X, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_a_model_sees_that_it_is_exported():
    result = export(Function(lambda x: x + 1 if torch.onnx.is_in_onnx_export() else x).eval(), X)
    assert not torch.onnx.is_in_onnx_export()
    torch.testing.assert_close(result(X), (X + 1,))


def test_modes():
    model, x = nn.Dropout(), torch.ones(99)
    with pytest.warns(TracemarkWarning, match="converted in eval mode"):
        assert export(model, x)(x)[0].all()
    assert model.training
    with pytest.warns(TracemarkWarning, match="dropout is active"):
        assert not export(model, x, training=TrainingMode.PRESERVE)(x)[0].all()
        assert not export(model.eval(), x, training=TrainingMode.TRAINING)(x)[0].all()
    assert not model.training


def test_one_label_for_axes_that_differ():
    model = Function(lambda x, y: torch.cat([x, y])).eval()
    result = export(model, (X, Y[:1]), input_names=["x", "y"], dynamic_axes={"x": {0: "n"}, "y": {0: "n"}})
    assert interface(result.model_proto)[0] == [("x", ["n", 3]), ("y", ["n_1", 3])]


def test_the_older_conventions_let_the_model_fix_an_axis():
    with pytest.warns(TracemarkWarning, match="axis 1 of input is fixed at 3"):
        result = export(nn.Linear(3, 2), X[:1], dynamic_axes={"input": [0, 1]}, dynamo=False)
    assert interface(result.model_proto)[0] == [("input", ["input_dynamic_axes_1", 3])]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic_axes": {"typo": [0]}}, "names 'typo', but the inputs and outputs are args_0"),
        ({"output_names": ["a", "b"]}, "no outputs left for the names b"),
        ({"dynamo": False}, "does not read the data of args_1"),
    ],
)
def test_what_may_be_a_mistake_is_warned_of(options, message):
    with pytest.warns(TracemarkWarning, match=message):
        export(Function(lambda x, y: -x).eval(), (X, Y), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opset_version": 11}, "from 17 to 28"),
        ({"export_params": False}, "without its weights"),
        ({"keep_initializers_as_inputs": True}, "make it an argument of forward"),
        ({"custom_translation_table": {torch.ops.aten.relu.default: abs}}, "register_lowering"),
        ({"report": True}, "tracemark report"),
        ({"profile": True}, "--timings"),
        ({"dump_exported_program": True}, "torch.export.save"),
        ({"export_modules_as_functions": {nn.ReLU}}, "tracemark inspect"),
        ({"operator_export_type": OperatorExportTypes.ONNX_ATEN}, "standard ONNX"),
        ({"training": True}, "TrainingMode"),
        ({"input_names": "x"}, "list of names"),
        ({"dynamic_axes": {"input": "batch"}}, "has 'batch' for 'input'"),
        ({"dynamic_axes": {"input": [2]}}, r"whose shape is \(2, 3\)"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        tracemark.onnx.export(nn.ReLU().eval(), X, **options)
