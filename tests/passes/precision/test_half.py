import onnx
import pytest
import torch
from torch import nn

from tests.helpers.parity import assert_fully_traced, export, op_kinds
from tests.helpers.precision import (
    at,
    language,
    on_reference,
    on_runtime,
    precisions,
    relative_error,
    simulated,
    tokens,
    weight_bytes,
)
from tracemark import ConversionError, Converter, TracemarkWarning
from tracemark.debugging import read_debug_infos
from tracemark.precision import Policy, Rule
from tracemark.runtime import Model

MOST_ERROR = {"fp16": 2e-3, "bf16": 2e-2}
ONNX_TYPES = {"fp16": onnx.TensorProto.FLOAT16, "bf16": onnx.TensorProto.BFLOAT16}


class Around(nn.Module):
    """A function between two layers, which would pull it into 16 bits to spare casts."""

    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(40, 40), nn.Linear(40, 40), function

    def forward(self, x):
        return self.second(self.function(self.first(x)))


def true_target(precision):
    """A target that computes in the precision. Only TensorRT's has bfloat16 kernels."""
    return "tensorrt" if precision == "bf16" else "standard"


def notes(program, kind):
    return [dict(op.notes) for op in program._module.walk() if op.kind == kind]


@pytest.mark.parametrize("name", MOST_ERROR)
def test_a_model_with_traps_stays_right_in_true_16_bits(name, tmp_path):
    module, program, path = language()[0], at(name), tmp_path / "m.onnx"
    program.save_onnx(path, target=true_target(name))
    at(None).save_onnx(tmp_path / "wide.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert_fully_traced(path)
    assert weight_bytes(path) < 0.52 * weight_bytes(tmp_path / "wide.onnx")
    graph = onnx.load(path).graph
    assert graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    types = {one.name: one.type.tensor_type.elem_type for one in graph.value_info}
    assert types[[node for node in graph.node if node.op_type == "MatMul"][-1].output[0]] == ONNX_TYPES[name]
    for inputs in (tokens(3, 11), tokens(1, 1)):
        assert 0 < relative_error(simulated(program, *inputs), module(*inputs)) < MOST_ERROR[name]
        assert 0 < relative_error(on_reference(path, *inputs), module(*inputs)) < MOST_ERROR[name]


@pytest.mark.parametrize("name", MOST_ERROR)
@pytest.mark.parametrize("file", ["m.tmk", "m.onnx"])
def test_an_artifact_runs_on_a_cpu_and_says_that_it_computes_wider(name, file, tmp_path):
    (at(name).save_asset if file == "m.tmk" else at(name).save_onnx)(tmp_path / file)
    with pytest.warns(TracemarkWarning, match=f"has {name} ops, which are computed in fp32"):
        Model.open(tmp_path / file)
    inputs = tokens(3, 5)
    assert relative_error(on_runtime(tmp_path / file, *inputs), language()[0](*inputs)) < MOST_ERROR[name]


@pytest.mark.parametrize("precision", [None, "fp16", "int4"])
def test_every_record_has_a_precision_and_a_reason(precision, tmp_path):
    at(precision).save_onnx(tmp_path / "m.onnx")
    for op in read_debug_infos(tmp_path / "m.onnx")[0].operations:
        assert op.metadata("precision") and op.metadata("precision_reason"), op
        assert len(op.origins) < 12, op


@pytest.mark.parametrize(
    ("function", "kind", "reason"),
    [
        (lambda x: x.float() * 3, "mul", "casts to float32"),
        (lambda x: x.softmax(-1), "softmax", "sums exponentials"),
        (lambda x: x.cumsum(-1), "cumsum", "accumulates"),
        (lambda x: (x.abs() + 1e-12) * 3, "add", "1e-12 would vanish"),
        (lambda x: (x.masked_fill(x > 0, -1e9) * 3).sigmoid(), "mul", "1e+09"),
        (lambda x: (x * 1000).sin(), "mul", "feeds the sin"),
        (lambda x: x + (torch.arange(x.shape[0])[:, None] * 0.37).tanh(), "mul", "position arithmetic"),
        (lambda x: x.mul(0.1).erfinv(), "mul", ""),
    ],
)
def test_what_is_unsafe_stays_in_fp32_with_its_reason(function, kind, reason):
    module = Around(function).requires_grad_(False)
    program = at("fp16", export(module, (torch.randn(3, 40),), [(0,)]))
    assert [one["precision"] for one in notes(program, "linear")] == ["fp16", "fp16"]
    assert notes(program, kind)[-1]["precision"] == "fp32"
    assert reason in notes(program, kind)[-1]["precision_reason"]
    assert simulated(program, torch.randn(5, 40)).isfinite().all()


def test_a_cast_back_and_a_move_to_a_device_ask_for_nothing():
    module = Around(lambda x: x.float().mul(2).type_as(x).relu().to(x.device).abs())
    program = at("fp16", export(module, (torch.randn(3, 40),)))
    assert ["casts to float32" in notes(program, kind)[0]["precision_reason"] for kind in ("mul", "abs")] == [
        True,
        False,
    ]


def test_a_product_of_cast_operands_and_a_region_without_autocast_stay_wide():
    def function(x):
        with torch.autocast("cpu", enabled=False):
            y = x @ x.T
        return y.float() @ x.float()

    program = at("fp16", export(Around(function), (torch.randn(3, 40),)))
    assert [one["precision"] for one in notes(program, "matmul")] == ["fp32", "fp32"]


def test_casts_are_only_at_the_ends_of_a_narrow_run():
    module = Around(lambda x: (x.relu() + x).reshape(3, 2, 20).transpose(1, 2).reshape(3, 40) * 2)
    assert op_kinds(at("fp16", export(module, (torch.randn(3, 40),)))).count("cast") == 2


def test_samples_show_an_overflow_that_the_graph_cannot():
    module, x = Around(lambda x: (x * 1e3 * 1e3).relu() / 1e4).requires_grad_(False), torch.randn(3, 40)
    exported = export(module, (x,))
    assert not simulated(at("fp16", exported), x).isfinite().all()
    assert relative_error(simulated(at(Policy("fp16", samples=[(x,)]), exported), x), module(x)) < 2e-3


def test_a_weight_beyond_the_range_keeps_its_layer_wide():
    module = Around(torch.tanh).requires_grad_(False)
    module.first.weight[0, 0] = 1e5
    assert [one["precision"] for one in notes(at("fp16", export(module, (torch.ones(3, 40),))), "linear")] == [
        "fp32",
        "fp16",
    ]


def test_forcing_a_norm_overflows_in_simulation_but_not_on_a_cpu(tmp_path):
    program, inputs = at(Policy("fp16", [Rule("fp16", module="*norm", force=True)])), tokens(2, 6)
    program.save_onnx(tmp_path / "m.onnx")
    want = language()[0](*inputs)
    assert relative_error(simulated(program, *inputs), want) > 0.5
    assert relative_error(on_reference(tmp_path / "m.onnx", *inputs), want) > 0.5


def test_inputs_outputs_and_states_are_converted_when_asked(tmp_path):
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(40, 40)
            self.register_buffer("total", torch.ones(40))

        def forward(self, x, unused):
            return self.total.add_(self.layer(x)[0]) * 2, x

    module, x = Running().requires_grad_(False), torch.randn(2, 40)
    program = at(Policy("fp16", convert_io=True), export(module, (x, x + 1)))
    assert "cast" not in op_kinds(program)
    program.save_asset(tmp_path / "m.tmk")
    with pytest.warns(TracemarkWarning):
        model = Model.open(tmp_path / "m.tmk")
    assert {spec.dtype for spec in (*model.inputs, *model.outputs)} == {"float16"}
    for _ in range(2):
        assert relative_error(torch.tensor(model.run(x.half(), x.half())["output_0"]), module(x, x)[0]) < 2e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("precision", [None, "fp32", "fp16", "bf16", "int8"])
def test_a_16_bit_model_converts_as_it_is_or_to_another_precision(dtype, precision, tmp_path):
    module, x = (
        Around(lambda x: x.float().softmax(-1).to(x.dtype)).to(dtype).requires_grad_(False),
        torch.randn(3, 40).to(dtype),
    )
    program = at(precision, export(module, (x,)))
    own = "fp16" if dtype == torch.float16 else "bf16"
    program.save_onnx(tmp_path / "m.onnx", target=true_target(precision or own))
    program.save_asset(tmp_path / "m.tmk")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    layers = precisions(tmp_path / "m.onnx", "MatMul" if precision == "int8" else "Gemm")
    assert layers == dict.fromkeys(["first", "second"], precision or own)
    assert simulated(program, x).dtype == dtype
    assert relative_error(on_runtime(tmp_path / "m.tmk", x), module(x)) < 2e-2


def test_the_bodies_of_branches_take_the_precision(tmp_path):
    class Branching(Around):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: self.first(x), lambda x: self.second(x).relu(), (x,))

    module = Branching(None).requires_grad_(False)
    program = at("fp16", export(module, (torch.ones(3, 40),)))
    program.save_onnx(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert [one["precision"] for one in notes(program, "linear")] == ["fp16", "fp16"]
    for x in (torch.rand(3, 40), -torch.rand(3, 40)):
        assert relative_error(on_runtime(tmp_path / "m.onnx", x), module(x)) < 2e-3


@pytest.mark.parametrize(("name", "opset"), [("bf16", 21), ("int4", 20), ("fp8", 18)])
def test_an_opset_that_cannot_honour_a_precision_refuses_it_by_name(name, opset, tmp_path):
    with pytest.raises(ConversionError, match=f"{name} cannot be honoured at opset {opset}"):
        at(name).save_onnx(tmp_path / "m.onnx", target=true_target(name), opset=opset)


def test_nothing_to_narrow_is_said_and_float64_is_refused():
    with pytest.warns(TracemarkWarning, match="no op takes fp16"):
        Converter().add_pytorch_module(nn.ReLU(), (torch.ones(2),)).convert(precision="fp16")
    with pytest.raises(ConversionError, match="not applied to a model in fp64"):
        at("fp16", export(nn.Linear(4, 4).double(), (torch.ones(2, 4).double(),)))
