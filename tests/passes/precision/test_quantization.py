import itertools
from functools import cache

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
from tracemark import ConversionError, Converter, ExecutionError
from tracemark.debugging import read_debug_infos
from tracemark.formats.asset.container import open_asset
from tracemark.formats.asset.index import SegmentKind
from tracemark.ir.constants import Stored
from tracemark.passes.precision.formats import QUANTIZATIONS, Rounding
from tracemark.passes.precision.quantizers import quantized
from tracemark.precision import Plan, Policy, Rule

# The most relative error, the most size beside fp32, and the kernel that an asset multiplies with.
EXPECTED = {
    "int8": (0.02, 0.3, "MatMulNBits"),
    "int4": (0.2, 0.18, "MatMulNBits"),
    "fp8": (0.06, 0.3, "MatMul"),
    "int8-dynamic": (0.03, 0.3, "MatMulIntegerToFloat"),
    "int8-dynamic-tensor": (0.04, 0.3, "MatMulIntegerToFloat"),
    "int8-static": (0.05, 0.3, "MatMulIntegerToFloat"),
    "fp8-static": (0.08, 0.3, "MatMul"),
}


def kinds(path):
    return [op.kind for op in read_debug_infos(path)[0].operations]


@cache
def vision():
    torch.manual_seed(0)
    layers = nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1, groups=2)
    module = nn.Sequential(*layers).eval().requires_grad_(False)
    return module, export(module, (torch.randn(2, 8, 9, 9),), [(0,)])


@pytest.mark.parametrize("name", EXPECTED)
def test_each_form_is_small_tied_traced_and_as_simulated(name, tmp_path):
    (most_error, most_size, kernel), module = EXPECTED[name], language()[0]
    # Without the rule, the table would be too sensitive for int4.
    rules = [Rule(name, kind="gather")] if name == "int4" else []
    program = at(Policy(name, rules, samples=[tokens(3, 40)] if "static" in name else ()))
    standard, tuned, asset = tmp_path / "m.onnx", tmp_path / "tuned.onnx", tmp_path / "m.tmk"
    program.save_onnx(standard)
    program.save_onnx(tuned, target="onnxruntime")
    program.save_asset(asset)
    onnx.checker.check_model(standard, full_check=True)
    assert_fully_traced(standard)
    assert {node.domain for node in onnx.load(standard).graph.node} == {""}
    assert kernel in kinds(asset)
    wide = sum(parameter.nbytes for parameter in module.parameters())
    assert max(weight_bytes(standard), weight_bytes(tuned)) < most_size * wide
    for inputs in (tokens(3, 13), tokens(1, 1)):
        expected = simulated(program, *inputs)
        assert 1e-3 < relative_error(expected, module(*inputs)) < most_error
        for got in (on_runtime(standard, *inputs), on_runtime(asset, *inputs), on_reference(standard, *inputs)):
            assert relative_error(got, expected) < 0.015


@pytest.mark.parametrize("name", ["int8", "fp8", "int8-static", "fp8-static", "int4", "int8-dynamic"])
def test_convolutions_are_quantised_after_their_batch_norm_is_folded(name, tmp_path):
    (module, exported), x = vision(), torch.randn(3, 8, 9, 9)
    policy = Policy("fp32", [Rule(name, kind="conv")], samples=[(torch.randn(16, 8, 9, 9),)])
    at(policy, exported).save_onnx(tmp_path / "m.onnx")
    at(policy, exported).save_asset(tmp_path / "m.tmk")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert set(precisions(tmp_path / "m.onnx", "Conv").values()) == {
        "int8" if name in ("int4", "int8-dynamic") else name
    }
    assert weight_bytes(tmp_path / "m.onnx") < 0.3 * sum(one.nbytes for one in module.parameters())
    for path in ("m.onnx", "m.tmk"):
        assert 1e-3 < relative_error(on_runtime(tmp_path / path, x), module(x)) < 0.07


@pytest.mark.parametrize("name", ["int8-dynamic", "int8-dynamic-tensor", "int8-static", "int8"])
def test_the_largest_codes_do_not_saturate(name, tmp_path):
    layer, x = nn.Linear(256, 32, bias=False).requires_grad_(False), torch.ones(5, 256)
    layer.weight.fill_(1)
    at(Policy(name, samples=[(x,)]), export(layer, (x,))).save_asset(tmp_path / "m.tmk")
    torch.testing.assert_close(on_runtime(tmp_path / "m.tmk", x), layer(x), rtol=1e-3, atol=0)


@pytest.mark.parametrize("floats", [torch.float32, torch.bfloat16])
def test_codes_that_meet_integers_are_as_large_as_no_sum_of_two_products_saturates(floats):
    weight = torch.randn(500, 65)
    weight[0], weight[1, 4] = 1, 50

    def codes(weight, rounding=Rounding.NEAREST):
        return quantized(Stored(weight), QUANTIZATIONS["int8-dynamic"], None, floats, None, rounding)[0].tensor().int()

    found = codes(weight)
    assert 255 * found[:, :64].unflatten(1, (-1, 2)).sum(2).abs().max() < 2**15
    assert found[1, 4] > 120 and found.abs().amax(1).float().mean() > 90
    assert codes(weight, Rounding.CLIPPED).max() == codes(weight[..., None]).max() == 64


def test_a_plan_from_before_the_full_range_keeps_its_codes(tmp_path):
    layer, x = nn.Linear(64, 32).requires_grad_(False), torch.randn(3, 64)
    exported, path = export(layer, (x,)), tmp_path / "plan.json"
    at("int8-dynamic", exported).precision_plan.save(path)
    peaks = []
    for text in (path.read_text(), path.read_text().replace(', "rounding": "nearest"', "")):
        path.write_text(text)
        at(Plan.load(path), exported).save_onnx(tmp_path / "m.onnx")
        weights = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "m.onnx").graph.initializer)
        peaks += [int(one.max()) for one in weights if one.size == 64 * 32]
    assert peaks[0] > peaks[1] == 64


def test_by_row_one_input_does_not_change_anothers_result(tmp_path):
    layer, x = nn.Linear(64, 32).requires_grad_(False), torch.randn(3, 64)
    at("int8-dynamic", export(layer, (x,), [(0,)])).save_asset(tmp_path / "m.tmk")
    together = on_runtime(tmp_path / "m.tmk", x * torch.tensor([[1], [1000], [0]]))
    assert torch.equal(together[:1], on_runtime(tmp_path / "m.tmk", x[:1]))
    assert torch.equal(together[2], layer.bias)


def test_samples_move_an_outlier_channel_into_the_weights():
    layer = nn.Linear(64, 32).requires_grad_(False)
    layer.weight[:, 0] /= 100
    first, second = torch.randn(2, 50, 64) * torch.tensor([100.0] + [1.0] * 63)
    blind, informed = (at(Policy("int8-dynamic", samples=one), export(layer, (first,))) for one in ([], [(first,)]))
    assert relative_error(simulated(informed, second), layer(second)) < 0.2 * relative_error(
        simulated(blind, second), layer(second)
    )


@pytest.mark.parametrize(("name", "block"), [("int8", 32), ("int4", 16), ("int4", 64)])
def test_blocks_and_16_bit_floats_combine(name, block, tmp_path):
    rules = [Rule(name, kind="linear"), Rule(name, kind="gather")]
    program, inputs = at(Policy("fp16", rules, block_size=block)), tokens(2, 7)
    program.save_onnx(tmp_path / "m.onnx")
    program.save_asset(tmp_path / "m.tmk")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    nodes = [node for node in onnx.load(tmp_path / "m.onnx").graph.node if node.op_type == "DequantizeLinear"]
    assert {one.i for node in nodes for one in node.attribute if one.name == "block_size"} == {block}
    for path in ("m.onnx", "m.tmk"):
        assert relative_error(on_runtime(tmp_path / path, *inputs), simulated(program, *inputs)) < 0.015


def test_a_weight_on_the_right_of_a_product_and_rows_that_fit_no_block(tmp_path):
    class Products(nn.Module):
        def __init__(self):
            super().__init__()
            self.plain, self.odd = nn.Parameter(torch.randn(64, 50)), nn.Linear(50, 40)

        def forward(self, x):
            return self.odd(x @ self.plain)

    module, x = Products().requires_grad_(False), torch.randn(2, 3, 64)
    program = at("int4", export(module, (x,)))
    program.save_asset(tmp_path / "m.tmk")
    assert "its rows of 50 do not divide into blocks of 32 (odd)" in str(program.precision_plan)
    assert kinds(tmp_path / "m.tmk").count("MatMulNBits") == 1
    assert relative_error(on_runtime(tmp_path / "m.tmk", x), module(x)) < 0.12


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_a_bfloat16_model_reaches_the_kernels_that_read_codes(name, tmp_path):
    module = nn.Sequential(nn.Embedding(96, 64), nn.Linear(64, 64), nn.Linear(64, 96)).bfloat16().requires_grad_(False)
    module[2].weight = module[0].weight
    program = at(name, export(module, tokens(2, 8)[:1], [(0, 1)]))
    program.save_asset(path := tmp_path / "m.tmk")
    assert (kinds(path).count("MatMulNBits"), kinds(path).count("DequantizeLinear")) == (2, 0)
    for ids, _ in (tokens(3, 13), tokens(1, 1)):
        assert relative_error(on_runtime(path, ids), simulated(program, ids)) < 0.015


def test_a_rule_for_one_reader_of_a_tied_weight_keeps_the_tie(tmp_path):
    program = at(Policy("int4", [Rule("int8", module="embedding")]))
    program.save_asset(tmp_path / "m.tmk")
    assert precisions(tmp_path / "m.tmk", "MatMulNBits") == {"query": "int4", "up": "int4", "down": "int4", "": "int8"}
    assert "it shares embedding.weight with" in str(program.precision_plan)


def test_entry_points_share_their_codes(tmp_path):
    converter = (
        Converter()
        .add_exported_program(language()[1], entrypoint_name="one")
        .add_exported_program(language()[1], entrypoint_name="two")
    )
    converter.convert(precision="int8").save_asset(tmp_path / "two.tmk")
    at("int8").save_asset(tmp_path / "one.tmk")
    stored = [
        sum(one.length for one in open_asset(tmp_path / name).index.segments if one.kind == SegmentKind.WEIGHT)
        for name in ("one.tmk", "two.tmk")
    ]
    assert stored[0] == stored[1]


def test_static_forms_need_samples_and_finite_weights(tmp_path):
    with pytest.raises(ConversionError, match=r"int8-static takes .* no samples were given.*--inputs.*--sample-text"):
        at("int8-static")
    layer = nn.Linear(64, 32).requires_grad_(False)
    layer.weight[0, 0] = torch.inf
    with pytest.raises(ConversionError, match="weight holds an infinity"):
        at("int8", export(layer, (torch.ones(2, 64),))).save_asset(tmp_path / "m.tmk")


@pytest.mark.parametrize("name", ["int8-static", "fp8-static"])
def test_the_runtimes_optimiser_keeps_what_lies_between_quantised_layers(name, tmp_path):
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c, self.d = (nn.Conv2d(16, 16, 3, padding=1) for _ in range(4))
            self.e, self.f, self.g = nn.Linear(256, 64), nn.Linear(64, 64), nn.Linear(32, 40)

        def forward(self, x):
            x = self.b(nn.functional.max_pool2d(nn.functional.relu6(self.a(x) * 9), 2))
            x = self.d(self.c(x.transpose(2, 3)).clamp(-0.5, 0.5)) + x
            x = self.f(self.e(x.flatten(1)).relu())
            return self.g(x.reshape(-1, 32, 2).transpose(1, 2))

    module, x = Stack().requires_grad_(False), torch.randn(6, 16, 8, 8)
    program = at(Policy(name, samples=[(x,)]), export(module, (x,), [(0,)]))
    program.save_onnx(tmp_path / "m.onnx")
    program.save_asset(tmp_path / "m.tmk")
    for path in ("m.onnx", "m.tmk"):
        assert relative_error(on_runtime(tmp_path / path, x[:3]), module(x[:3])) < 0.08


@pytest.mark.parametrize("precision", ["int8", "int4", "fp8", "int8-dynamic", "int8-dynamic-tensor"])
def test_a_row_that_is_not_finite_stays_so(precision, tmp_path):
    x = torch.randn(4, 64)
    program = at(Policy(precision, samples=[(x,)]), export(nn.Linear(64, 32), (x,)))
    program.save_asset(tmp_path / "m.tmk")
    program.save_onnx(tmp_path / "m.onnx")
    for bad in (torch.nan, torch.inf):
        x[1, 5] = bad
        for result in (on_runtime(tmp_path / "m.tmk", x), on_runtime(tmp_path / "m.onnx", x), simulated(program, x)):
            assert not result[1].isfinite().any()
            assert result[2:].isfinite().all() or precision == "int8-dynamic-tensor"


@pytest.mark.parametrize(
    ("precision", "layers"),
    [
        ("int8-static", nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3))),
        ("int8-static", nn.Linear(32, 64)),
        ("fp8-static", nn.Linear(32, 64)),
    ],
)
def test_static_layers_refuse_what_is_not_finite_with_one_check(precision, layers, tmp_path):
    x = torch.randn(2, 16, 6, 32)
    program = at(Policy(precision, samples=[(x,)]), export(layers, (x,)))
    assert op_kinds(program).count("require") == 1
    program.save_asset(tmp_path / "m.tmk")
    program.save_onnx(tmp_path / "m.onnx")
    for name, bad in itertools.product(("m.tmk", "m.onnx"), (torch.nan, -torch.inf)):
        x[1, 2, 3, 4] = bad
        with pytest.raises(ExecutionError, match="quantised layer was given a NaN or an infinity"):
            on_runtime(tmp_path / name, x)
