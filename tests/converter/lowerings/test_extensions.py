import inspect

import numpy as np
import onnx
import pytest
import torch

from examples import custom_op
from tests.helpers.parity import assert_fully_traced, assert_program_matches, export, op_kinds
from tracemark import ConversionError, Converter, InputError, UsageError
from tracemark.debugging import read_debug_infos
from tracemark.runtime import Model

TRIALS = [(torch.randn(n, 4),) for n in (1, 3)]
UNARY = ("neg", "abs", "exp", "log", "sqrt", "sin", "cos", "tanh", "erf", "sigmoid", "relu")
MATRIX = torch.arange(8.0).reshape(2, 4)


@torch.library.custom_op("tests::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x


@pytest.mark.parametrize(("function", "builder"), [(custom_op.with_torch, False), (custom_op.with_the_builder, True)])
def test_a_registered_lowering_matches_eager_and_is_located(function, builder, tmp_path):
    program = custom_op.converter().register_lowering(custom_op.quick_gelu, function, builder=builder).convert()
    assert_program_matches(program, custom_op.Model(), TRIALS)
    program.save_onnx(tmp_path / "m.onnx")
    product = next(op for op in read_debug_infos(tmp_path / "m.onnx")[0].operations if op.kind == "Mul")
    (location,) = product.source_locations
    line = inspect.getsource(custom_op).splitlines()[location.line - 1]
    assert line[location.column - 1 : location.end_column - 1] == "quick_gelu(x + 1, 1.702)"
    assert product.origins[0].torch_op == "example.quick_gelu.default"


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


def with_every_method(b, x):
    positive = b.add(b.abs(x), 1)
    parts = [getattr(b, name)(positive) for name in UNARY]
    parts += [getattr(b, name)(x, positive) for name in ("add", "sub", "mul", "div", "minimum", "maximum")]
    parts += [b.where(getattr(b, name)(x, 0), x, 2) for name in ("less", "less_equal", "equal")]
    parts += [getattr(b, f"reduce_{name}")(x, axes=[1]) for name in ("sum", "mean", "max", "min")]
    parts += [b.pow(positive, 2), b.softmax(x, axis=x.rank - 1), b.call(torch.cumsum, x, dim=1)]
    parts += [b.matmul(x, b.transpose(b.constant(MATRIX), (1, 0))), b.cast(b.less(x, 0), x.dtype)]
    parts += [b.reshape(b.expand(b.reshape(x, (x.shape[0], 1, 4)), (x.shape[0], 2, 4)), (x.shape[0], 8))]
    return b.mul(b.reduce_sum(b.concat(parts, axis=1), axes=[1]), b.add(b.mul(x, 0), x.shape[0] * 2))


def the_same_with_torch(x):
    positive = x.abs() + 1
    parts = [getattr(torch, name)(positive) for name in UNARY]
    parts += [getattr(torch, name)(x, positive) for name in ("add", "sub", "mul", "div", "minimum", "maximum")]
    parts += [torch.where(condition, x, 2) for condition in (x < 0, x <= 0, x == 0)]
    parts += [getattr(x, name)(1, keepdim=True) for name in ("sum", "mean", "amax", "amin")]
    parts += [positive**2, x.softmax(1), x.cumsum(1), x @ MATRIX.T, (x < 0).float(), x, x]
    return (torch.cat(parts, 1).sum(1, keepdim=True) * len(x) * 2).expand_as(x)


def test_every_method_of_the_builder():
    converter = Converter().add_exported_program(export(torch.sinh, TRIALS[1], [(0,)]))
    program = converter.register_lowering(torch.ops.aten.sinh, with_every_method, builder=True).convert()
    assert_program_matches(program, the_same_with_torch, TRIALS)


@pytest.mark.parametrize("function", [lambda b, x, slope: b.build("neg", x), lambda b, x, slope: x.op])
def test_the_ir_is_out_of_a_lowerings_reach(function):
    with pytest.raises(ConversionError, match="has no attribute"):
        custom_op.converter().register_lowering(custom_op.quick_gelu, function, builder=True).convert()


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


def lowered(function, model=torch.sinh, example=TRIALS[1], **options):
    converter = Converter().add_exported_program(export(model, example, [(0,)]))
    return converter.register_lowering(torch.ops.aten.sinh, function, **options)


def test_a_lowerings_other_writes_stay_its_own():
    def model(x):
        y = x + 1
        return y.sinh() + y

    program = lowered(lambda x: (x.exp() - x.neg_().exp_()) / 2, model).convert()
    assert_program_matches(program, model, TRIALS)


@pytest.mark.parametrize(
    ("function", "refused"),
    [
        (lambda x: x.sinh() if len(x.shape) > 2 else (x.exp() - (-x).exp()) / 2, []),
        (lambda x: x if x.numel() == 0 else (x.exp() - (-x).exp()) / 2, [0]),
        (lambda x: (x.exp() - (-x).exp()) / 2 if x.shape[0] > 1 else x, [0, 1]),
    ],
)
def test_a_size_at_which_a_lowering_would_branch_otherwise_is_refused(tmp_path, function, refused):
    lowered(function).convert().save_asset(tmp_path / "m.tmk")
    model = Model.open(tmp_path / "m.tmk")
    for x in (torch.randn(rows, 4) for rows in (0, 1, 2, 9)):
        if len(x) in refused:
            with pytest.raises(InputError, match="relies on it"):
                model.run(x)
        else:
            np.testing.assert_allclose(model.run(x)["output"], x.sinh(), atol=1e-5)


def test_each_conversion_traces_a_lowering_anew():
    factor = 1
    converter = lowered(lambda x: x * factor, torch.sinh)
    first, factor = converter.convert(check=False), 5
    assert_program_matches(first, lambda x: x * 1, TRIALS)
    assert_program_matches(converter.convert(check=False), lambda x: x * 5, TRIALS)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b, x: b.mul(b.cast(x, torch.int32), 2.5), "puts 2.5 beside a tensor of int32"),
        (lambda b, x: b.minimum(300, b.cast(x, torch.uint8)), "puts 300 beside a tensor of uint8"),
        (lambda b, x: b.call(torch.ops.aten.add_.Tensor, x, x), "cannot be written to"),
        (lambda b, x: x if x.shape[0] == 1 else b.neg(x), "asks whether .* is 1, which is known only at run time"),
        (lambda b, x: x if x.shape[0] % 2 else b.neg(x), "known only at run time"),
    ],
)
def test_the_builder_refuses_what_it_would_get_wrong(function, message):
    with pytest.raises(ConversionError, match=message):
        lowered(function, builder=True).convert()


@torch.library.custom_op("tests::large_rows", mutates_args=())
def large_rows(x: torch.Tensor) -> torch.Tensor:
    return x[x[:, 0] > 0].clamp(max=1)


large_rows.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size(), x.shape[1]))


def test_a_lowering_can_emit_standard_nodes(tmp_path):
    def lowering(b, x):
        is_large = b.less(0, b.call(torch.select, x, 1, 0))
        rows = b.onnx_node("Compress", x, is_large, axis=0, results=[x.type.with_shape([b.new_size(), 4])])
        return b.onnx_node("Clip", rows, None, b.constant(torch.tensor(1.0)), results=[rows.type])

    def model(x):
        rows = large_rows(x)
        return rows.reshape(rows.shape[0], 2, 2) * rows.shape[0]

    converter = Converter().add_exported_program(export(model, TRIALS[1], [(0,)]))
    program = converter.register_lowering(large_rows, lowering, builder=True).convert()
    program.save_onnx(tmp_path / "m.onnx")
    program.save_asset(tmp_path / "m.tmk")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert_fully_traced(tmp_path / "m.onnx")
    for name in "m.onnx", "m.tmk":
        opened = Model.open(tmp_path / name)
        for x in (torch.randn(20, 4) * 2, -torch.ones(3, 4), torch.ones(1, 4), torch.ones(0, 4)):
            np.testing.assert_array_equal(opened.run(x)["output"], model(x), strict=True)


def test_a_standard_node_gets_the_opset_that_it_needs(tmp_path):
    program = lowered(lambda b, x: b.onnx_node("Swish", x, results=[x.type]), builder=True).convert(check=False)
    program.save_onnx(tmp_path / "m.onnx")
    assert [(one.domain, one.version) for one in onnx.load(tmp_path / "m.onnx").opset_import] == [("", 24)]
    with pytest.raises(ConversionError, match="Swish node needs opset 24 or later, not 20"):
        program.save_onnx(tmp_path / "m.onnx", opset=20)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b, x: b.onnx_node("Sinus", x, results=[x.type]), "Sinus, which ONNX does not have"),
        (lambda b, x: b.onnx_node("Sinh", x, x, results=[x.type]), "not valid at opset 20 .*input size 2"),
        (lambda b, x: b.onnx_node("Sinh", x, results=[x.type], beta=1), "not valid at opset 20 .*beta"),
        (lambda b, x: b.onnx_node("Elu", x, results=[x.type], alpha=1), "not valid at opset 20 .*alpha"),
        (lambda b, x: b.onnx_node("IsNaN", x, results=[x.type]), r"declares float32\[.*IsNaN gives BOOL"),
        (lambda b, x: b.onnx_node("Concat", x, x, axis=1, results=[x.type]), "Concat gives .*8"),
        (lambda b, x: b.expand(x, [b.new_size(), 4]), "calls new_size, but no result"),
    ],
)
def test_a_faulty_standard_node_is_refused_with_its_line(function, message, tmp_path):
    with pytest.raises(ConversionError, match=rf"(?s){message}.*\.py:\d+"):
        lowered(function, builder=True).convert(check=False).save_onnx(tmp_path / "m.onnx")


def test_only_operators_can_be_registered():
    with pytest.raises(UsageError, match="expected an operator"):
        Converter().register_lowering(torch.tanh, torch.sigmoid)
