import inspect

import numpy as np
import onnx
import pytest
import torch

from examples import custom_op
from tests.support.parity import assert_fully_traced, assert_program_matches, export, op_kinds
from tracemark import ConversionError, Converter, UsageError
from tracemark.debugging import read_debug_infos
from tracemark.runtime import Model

TRIALS = [(torch.randn(n, 4),) for n in (1, 3)]


@torch.library.custom_op("tests::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x


@pytest.mark.parametrize(("function", "builder"), [(custom_op.with_torch, False), (custom_op.with_the_builder, True)])
def test_a_registered_lowering_matches_eager_and_is_located(function, builder, tmp_path):
    program = custom_op.converter().register_lowering(custom_op.quick_gelu, function, builder=builder).convert()
    assert_program_matches(program, custom_op.Model(), TRIALS)
    program.save_onnx(tmp_path / "m.onnx")
    sigmoid = next(op for op in read_debug_infos(tmp_path / "m.onnx")[0].operations if op.kind == "Sigmoid")
    (location,) = sigmoid.source_locations
    line = inspect.getsource(custom_op).splitlines()[location.line - 1]
    assert line[location.column - 1 : location.end_column - 1] == "quick_gelu(x + 1, 1.702)"
    assert sigmoid.origins[0].torch_op == "example.quick_gelu.default"


def test_a_lowering_can_emit_a_node_of_a_custom_domain(tmp_path):
    converter = custom_op.converter()
    program = converter.register_lowering(
        torch.ops.example.quick_gelu, custom_op.as_one_onnx_node, builder=True
    ).convert()
    program.save_onnx(tmp_path / "m.onnx")
    program.save_asset(tmp_path / "m.tmk")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert_fully_traced(tmp_path / "m.onnx")
    node = onnx.load(tmp_path / "m.onnx").graph.node[-1]
    assert (node.domain, node.op_type, node.attribute[0].name) == ("com.microsoft", "QuickGelu", "alpha")
    (x,) = TRIALS[1]
    np.testing.assert_allclose(Model.open(tmp_path / "m.tmk").run(x)["output"], custom_op.Model()(x), atol=1e-6)


def test_a_built_in_lowering_is_replaced_for_one_converter_only():
    program = export(torch.tanh, TRIALS[1])
    custom = Converter().register_lowering(torch.ops.aten.tanh, lambda x: 2 * torch.sigmoid(2 * x) - 1)
    assert "sigmoid" in op_kinds(custom.add_exported_program(program).convert())
    assert op_kinds(Converter().add_exported_program(program).convert()) == ["tanh"]


def test_a_custom_op_may_write_to_its_argument():
    def model(x):
        total = torch.ones_like(x)
        accumulate(total[:, :2], x[:, 2:])
        return total

    def lowering(total, x):
        total += x

    converter = Converter().add_exported_program(export(model, TRIALS[1], [(0,)]))
    assert_program_matches(converter.register_lowering(accumulate, lowering).convert(), model, TRIALS)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, slope: x.sum(), r"gives float32\[\(\)\] where the export has"),
        (lambda x, slope: torch.stack([row * slope for row in x]), "fix a dynamic size|expected"),
        (lambda x, slope: x.nonsense(), "AttributeError"),
        (lambda x, slope: custom_op.quick_gelu(x, slope), "leads back to itself"),
    ],
)
def test_a_faulty_lowering_is_refused_at_the_call(function, message):
    with pytest.raises(ConversionError, match=rf"(?s)({message}).*custom_op\.py:\d+:16"):
        custom_op.converter().register_lowering(custom_op.quick_gelu, function).convert()


def test_only_operators_can_be_registered():
    with pytest.raises(UsageError, match="expected an operator"):
        Converter().register_lowering(torch.tanh, torch.sigmoid)
