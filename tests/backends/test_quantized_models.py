"""What each target makes of the codes that a model brings along."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.engines import save
from tests.helpers.needs import swept_except
from tests.helpers.parity import assert_program_matches, convert, op_kinds
from tests.helpers.quantized import fused_kinds, saved, weight_dtypes, written_kinds
from tracemark import Converter

ROWS, COLUMNS = 32, 128


class Model(nn.Module):
    def __init__(self, function, **tensors):
        super().__init__()
        self.function = function
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        return self.function(self, x)


def rounded(x, scale=0.03, zero=0, low=-128, high=127):
    return torch.fake_quantize_per_tensor_affine(x, scale, zero, low, high)


def sequences():
    return [(torch.randn(batch, 3, COLUMNS),) for batch in (2, 1, 0, 5)]


def weight_only(function, low, high, groups, dtype=torch.int8, has_zeros=False):
    """A model whose `function` takes its input and a weight that it has dequantised by hand."""

    def forward(self, x):
        codes = self.codes.view(ROWS, groups, -1).float()
        return function(self, x, ((codes - self.zeros if has_zeros else codes) * self.scales).view(ROWS, COLUMNS))

    codes, zeros = (torch.randint(low, high + 1, shape, dtype=dtype) for shape in ((ROWS, COLUMNS), (ROWS, groups, 1)))
    scales = (torch.rand(ROWS, groups, 1) + 0.1) / (high - low) / 4
    return Model(forward, codes=codes, zeros=zeros, scales=scales, bias=torch.randn(ROWS))


def linear(self, x, weight):
    return F.linear(x, weight, self.bias)


def scaled_product(self, x):
    return (x @ self.codes.T.float()) * self.scales.flatten() + self.bias


WEIGHTS = {
    "int8": lambda: weight_only(linear, -128, 127, 1),
    "int8, scaled afterwards": lambda: Model(scaled_product, **dict(WEIGHTS["int8"]().named_buffers())),
    "uint8 by group": lambda: weight_only(linear, 0, 255, 4, torch.uint8, has_zeros=True),
    "int4": lambda: weight_only(lambda self, x, weight: x @ weight.T, -8, 7, 2),
    "int4 by row": lambda: weight_only(linear, -8, 7, 1, has_zeros=True),
    "int4, unsigned": lambda: weight_only(linear, 0, 15, 4, torch.uint8, has_zeros=True),
}


@pytest.mark.parametrize("name", swept_except(WEIGHTS, ["int8, scaled afterwards", "uint8 by group", "int4, unsigned"]))
def test_weights_stay_integers_and_activations_are_not_rounded(name, tmp_path):
    model, trials = WEIGHTS[name](), sequences()
    program = convert(model, trials[0], [(0,)])
    assert_program_matches(program, model, trials, opset=18)
    standard, own, engine = (
        saved(program, model, trials, tmp_path, one) for one in ("standard", "onnxruntime", "tensorrt")
    )
    assert written_kinds(standard)["DequantizeLinear"] == written_kinds(engine)["DequantizeLinear"] == 1
    assert weight_dtypes(standard, ROWS * COLUMNS) == {name.replace(",", "").split()[0]}
    for path in (own, engine):
        assert weight_dtypes(path, ROWS * COLUMNS // 2) in ({"int8"}, {"uint8"}, {"int4"})
    assert fused_kinds(own)["MatMulNBits"] == ("int4" in name)


@pytest.mark.parametrize(("low", "high", "has_zeros"), [(-128, 127, True), (-8, 7, False)])
def test_only_the_rows_that_are_looked_up_are_scaled(low, high, has_zeros, tmp_path):
    model = weight_only(lambda self, ids, table: F.embedding(ids, table), low, high, 4, has_zeros=has_zeros)
    trials = [(torch.randint(ROWS, (rows, 3)),) for rows in (2, 1, 0)]
    program = convert(model, trials[0], [(0,)])
    assert_program_matches(program, model, trials)
    for target in ("standard", "onnxruntime"):
        path = saved(program, model, trials, tmp_path, target)
        fused_kinds(path)
        assert weight_dtypes(path.with_suffix(".fused.onnx"), ROWS * COLUMNS // 2) in ({"int8"}, {"uint8"})


def static_layers(zero=0, low=-128, high=127, weight_zeros=0):
    def forward(self, x):
        def weight(floats):
            zeros = torch.arange(len(floats), dtype=torch.int32) * weight_zeros
            return torch.fake_quantize_per_channel_affine(
                floats, floats.flatten(1).abs().amax(1) / 127, zeros, 0, *ends
            )

        x = rounded(F.conv2d(rounded(x, 0.03, zero, low, high), weight(self.kernel)), 0.07, zero, low, high)
        return F.linear(x.flatten(2), weight(self.matrix), self.bias)

    ends = -128, 127
    tensors = {"kernel": torch.randn(16, 4, 3, 3) / 4, "matrix": torch.randn(ROWS, 16) / 4, "bias": torch.randn(ROWS)}
    return Model(forward, **tensors), [(torch.randn(batch, 4, 6, 6),) for batch in (2, 1, 3)]


@pytest.mark.parametrize("grid", [(0, -128, 127), (-9, -128, 127), (100, 0, 255)])
def test_onnx_runtime_multiplies_integers_without_saturating(grid, tmp_path):
    model, trials = static_layers(*grid)
    program = convert(model, trials[0], [(0,)])
    for target, opset in (("standard", None), ("standard", 18), ("onnxruntime", None)):
        path = saved(program, model, trials, tmp_path, target, opset)
        assert weight_dtypes(path, 500) == {"uint8"}
        kinds = fused_kinds(path)
        assert (kinds["QLinearConv"], kinds["QGemm"], kinds["DequantizeLinear"]) == (1, 1, 0)


def test_a_large_convolution_of_7_bit_activations_is_fused(tmp_path):
    def forward(self, x):
        return rounded(F.conv2d(rounded(x, 0.05, 60, 0, 127), rounded(self.kernel, 0.0021)), 0.03, 50, 0, 127)

    model, trials = Model(forward, kernel=torch.randn(16, 8, 3, 3) / 8), [(torch.randn(2, 8, 5, 5),)]
    assert fused_kinds(saved(convert(model, trials[0]), model, trials, tmp_path))["QLinearConv"] == 1


def test_the_scales_are_the_models_own(tmp_path):
    model, trials = static_layers()
    path = saved(convert(model, trials[0]), model, trials[:1], tmp_path)
    stored = [onnx.numpy_helper.to_array(one).tolist() for one in onnx.load(path).graph.initializer]
    for scales in (torch.tensor(0.03), torch.tensor(0.07), model.matrix.abs().amax(1) / 127):
        assert scales.tolist() in stored


@pytest.mark.parametrize(
    ("grid", "pairs"), [((0, -128, 127), 2), ((128, 0, 255), 2), ((60, 0, 127), 2), ((9, 0, 255), 0)]
)
def test_tensorrt_gets_the_pairs_that_int8_holds_around_zero(grid, pairs, tmp_path):
    model, trials = static_layers(*grid)
    path = saved(convert(model, trials[0], [(0,)]), model, trials, tmp_path, "tensorrt")
    assert written_kinds(path)["QuantizeLinear"] == pairs
    assert weight_dtypes(path, 500) == {"int8"}


def test_channels_with_different_zeros(tmp_path):
    model, trials = static_layers(weight_zeros=1)
    program = convert(model, trials[0], [(0,)])
    for target in ("standard", "tensorrt"):
        saved(program, model, trials, tmp_path, target)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: rounded(rounded(x, 0.03), 0.07, 5),
        lambda self, x: rounded(rounded(x, 0.03, -128).relu().transpose(1, 2), 0.007, -128),
        lambda self, x: rounded(F.conv1d(rounded(x), self.kernel), 0.07),
        lambda self, x: rounded(F.linear(rounded(x).flatten(0, 1), self.matrix), 0.4),
    ],
    ids=["two pairs", "two pairs apart", "a float convolution", "a float linear layer"],
)
def test_onnx_runtime_is_given_no_leave_to_round_anything_else(function, tmp_path):
    model = Model(function, kernel=torch.randn(4, 3, 2), matrix=torch.randn(8, COLUMNS))
    trials = sequences()[:2]
    saved(convert(model, trials[0], [(0,)]), model, trials, tmp_path)


def test_bytes_that_are_no_weight_are_left_as_they_are():
    model = Model(lambda self, x: (x.float() - 128) * 0.5 + self.mask.float() * -1e4, mask=torch.eye(40).byte())
    assert "dequantize" not in op_kinds(convert(model, (torch.ones(40, 40).byte(),)))


def test_the_check_allows_for_rounding_only_where_activations_are_rounded(tmp_path):
    tolerances = []
    for model, trials in ((WEIGHTS["int8"](), sequences()), static_layers()):
        program = Converter().add_pytorch_module(model, trials[0]).convert()
        program.save_onnx(tmp_path / "model.onnx")
        tolerances.append(program.check_result.tolerance)
    assert tolerances == [1e-3, 0.3]


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_precision_leaves_the_codes_alone(precision, tmp_path):
    for model, trials in ((WEIGHTS["int4"](), sequences()), static_layers()):
        program = Converter().add_pytorch_module(model, trials[0]).convert(precision=precision)
        for target in ("standard", "onnxruntime", "tensorrt"):
            program.save_onnx(tmp_path / "model.onnx", target=target)
            assert program.check_result.passed
            assert weight_dtypes(tmp_path / "model.onnx", 500) <= {"int8", "uint8", "int4"}


ENGINES = {
    "symmetric": static_layers,
    "7 bits": lambda: static_layers(60, 0, 127),
    "asymmetric": lambda: static_layers(9, 0, 255, weight_zeros=1),
    "e5m2": lambda: (Model(lambda self, x: x.to(torch.float8_e5m2).float()), sequences()),
    **{name: lambda make=make: (make(), sequences()) for name, make in WEIGHTS.items()},
}


@pytest.mark.parametrize("name", swept_except(ENGINES, ["symmetric"]))
def test_tensorrt_builds(name, tmp_path):
    model, trials = ENGINES[name]()
    (part,) = save(convert(model, trials[0]), tmp_path / "engines", strict=True).values()
    assert "engine" in part.files


@pytest.mark.parametrize("target", ["standard", "onnxruntime"])
@pytest.mark.parametrize("between", [lambda x: x, lambda x: sum([x])], ids=["nothing", "a sum of one"])
def test_a_branch_reads_rounded_activations_that_were_rearranged(between, target, tmp_path):
    def forward(self, x):
        turned = between(rounded(x)).transpose(1, 2).contiguous()
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (turned,))

    model, trials = Model(forward), [(torch.rand(2, 3, 4),), (-torch.rand(3, 3, 4),)]
    assert (
        written_kinds(saved(convert(model, trials[0], [(0,)]), model, trials, tmp_path, target))["QuantizeLinear"] == 1
    )


@pytest.mark.parametrize("dtype", swept_except(["bfloat16", "bool"], []))
def test_a_branch_reads_rounded_activations_in_another_dtype(dtype, tmp_path):
    def forward(self, x):
        cast = rounded(x).to(getattr(torch, dtype))
        return torch.cond(x.sum() > 0, lambda y: y.float().sin(), lambda y: y.float().cos(), (cast,))

    model, trials = Model(forward), [(torch.rand(2, 4),), (-torch.rand(2, 4),)]
    assert written_kinds(saved(convert(model, trials[0]), model, trials, tmp_path))["Max"] == 0
