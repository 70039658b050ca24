"""With `low_memory`, int8 weights are multiplied where they lie."""

import json
import math

import numpy as np
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.backends.test_quantized_models import Model as Quantized
from tests.helpers.experts import Mixture
from tests.helpers.needs import swept_except
from tests.helpers.parity import arrays, assert_same
from tests.runtime.test_memory import needs_mapping
from tracemark import Converter, ExecutionError
from tracemark.formats.onnx import float_products, mapped_codes
from tracemark.runtime import Model

pytestmark = [needs_mapping, pytest.mark.filterwarnings("ignore:.*computed in fp32 here")]

OUTPUTS, INPUTS = 192, 768


class Watched:
    """A module that is converted and opened with `low_memory`, and that can tell how it computed its calls."""

    def __init__(self, module, example, folder, target=None, opset=None, dynamic=(0,), **conversion):
        sizes = ({axis: f"size{axis}" for axis in dynamic},)
        converter = Converter().add_pytorch_module(module, (example,), dynamic_shapes=sizes)
        program, self.path = converter.convert(check=False, **conversion), folder / ("m.onnx" if target else "m.tmk")
        if target:
            program.save_onnx(self.path, target=target, opset=opset, external_data=True)
        else:
            program.save_asset(self.path)
        settings = ort.SessionOptions()
        settings.enable_profiling, settings.profile_file_prefix = True, str(folder / "profile")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ort, "SessionOptions", lambda: settings)
            self.model = Model.open(self.path, threads=1, low_memory=True)

    def __call__(self, x):
        return self.model.run(x)["output"]

    def usually(self, x):
        return Model.open(self.path, threads=1).run(x)["output"]

    def nodes(self):
        """The nodes that have run, in order. It ends the watch."""
        with open(self.model._pipeline("main").whole.session.end_profiling()) as file:
            return [event["args"] for event in json.load(file) if event["cat"] == "Node"]

    def has_expanded(self, count=mapped_codes.FEWEST_CODES):
        """Whether a call so far has made so many floats at once, or run the kernel that does."""
        nodes = self.nodes()
        results = (pair for node in nodes for one in node["output_type_shape"] for pair in one.items())
        is_large = any("loat" in dtype and math.prod(shape) >= count for dtype, shape in results)
        kinds = {node["op_name"] for node in nodes}
        assert kinds
        return is_large or "MatMulNBits" in kinds


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.odd = nn.Embedding(50, 128), nn.Linear(52, 128)

    def forward(self, x):
        hidden = self.odd(x[..., :52]) + self.table(x[..., 0].long().clamp(0, 49))
        return hidden @ self.table.weight.T


@pytest.mark.parametrize(
    ("build", "codes"), [(Tied, 52 * 128), (lambda: Mixture("summed"), 64 * 512)], ids=["tied", "in branches"]
)
def test_a_few_rows_expand_no_weight_and_any_number_gives_the_same(build, codes, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_codes, "FEWEST_CODES", 0)
    module, spoiled, many = build().eval().requires_grad_(False), torch.randn(1, 2, 64), torch.randn(400, 2, 64)
    mapped = Watched(module, torch.ones(2, 2, 64), tmp_path, precision="int8")
    spoiled[0, 1, 57], spoiled[0, 0] = torch.nan, 0

    def same(x):
        wanted, result = mapped.usually(x), mapped(x)
        np.testing.assert_allclose(result, wanted, atol=0.02 * np.nanmax(abs(wanted), initial=0))
        return result

    few = same(many[:1])
    assert not mapped.has_expanded(codes)
    same(spoiled)
    same(many[:0])
    np.testing.assert_allclose(same(many)[:1], few, atol=2e-4 * abs(few).max())


def coded(function, shape=(OUTPUTS, INPUTS), scales=(OUTPUTS, 1), dtype=torch.int8):
    """A model whose `function` takes it and its input. `weight()` is `(codes - zeros) * scales`."""
    low, per_input = torch.iinfo(dtype).min, shape[-1] if len(shape) == 2 else 1
    tensors = {
        "codes": torch.randint(low, low + 256, shape, dtype=dtype),
        "zeros": torch.randint(low + 100, low + 156, scales, dtype=dtype),
        "scales": (torch.rand(scales) + 0.1) / 2000,
        "per_input": torch.rand(per_input) + 0.5,
        "bias": torch.randn(OUTPUTS),
    }
    model = Quantized(function, **tensors)
    model.weight = lambda: (model.codes.to(model.scales.dtype) - model.zeros) * model.scales
    return model


def without_zeros(model):
    model.zeros.zero_()
    return model


def linear(self, x):
    return F.linear(x, self.weight().view(OUTPUTS, -1), self.bias)


def tied(self, x):
    return linear(self, x) + F.embedding(x[..., 0].sign().nan_to_num().long() + 1, self.weight())[..., :OUTPUTS]


def read_twice(self, x):
    weight = self.weight()
    return F.linear(x, weight) + F.linear(x.flip(-1), weight)


def in_blocks(count, dtype=torch.uint8):
    return coded(linear, (OUTPUTS, count, INPUTS // count), (OUTPUTS, count, 1), dtype)


LINEAR = {
    "by output": lambda: coded(linear),
    "symmetric": lambda: coded(lambda self, x: F.linear(x, self.codes * self.scales, self.bias)),
    "one scale": lambda: coded(linear, scales=()),
    "by input": lambda: without_zeros(coded(linear, scales=(INPUTS,))),
    "symmetric blocks": lambda: without_zeros(in_blocks(4, torch.int8)),
    "few blocks": lambda: in_blocks(4),
    "many blocks": lambda: in_blocks(12),
    "many signed blocks": lambda: in_blocks(12, torch.int8),
    "tiles": lambda: coded(linear, (3, OUTPUTS // 3, 6, INPUTS // 6), (3, 1, 6, 1)),
    "scaled afterwards": lambda: coded(lambda self, x: (x @ self.codes.T.to(x.dtype)) * self.scales.flatten()),
    "smoothed": lambda: coded(lambda self, x: F.linear(x, self.weight() / self.per_input)),
    "with offsets": lambda: coded(lambda self, x: F.linear(x, self.codes * self.scales + self.scales * 0.3)),
    "rows are inputs": lambda: coded(
        lambda self, x: x @ self.weight().view(INPUTS, -1), (6, INPUTS // 6, OUTPUTS), (6, 1, OUTPUTS), torch.uint8
    ),
    "tied": lambda: coded(tied),
    "read twice": lambda: coded(read_twice),
}


@pytest.mark.parametrize("target", swept_except([None, "standard"], [None]))
@pytest.mark.parametrize("name", swept_except(LINEAR, ["by input", "many blocks", "read twice"]))
def test_a_linear_layer_keeps_the_accuracy_of_floats(name, target, tmp_path):
    module, (few, spoiled) = LINEAR[name](), torch.randn(2, 2, 1, INPUTS)
    mapped = Watched(module, torch.randn(3, 1, INPUTS), tmp_path, target)
    few[0, 0, : INPUTS // 2], few[1] = 0, few[1] * 1e-9
    spoiled[0, 0, 3], spoiled[1, 0, 3] = torch.nan, torch.inf

    for x in (*few.split(1), torch.zeros_like(few[:1]), *([] if module.scales.ndim > 2 else [few])):
        assert_same([mapped(x)], arrays(module(x)))
    assert mapped.has_expanded() == (name == "with offsets")
    for x in (few, few[:0], torch.randn(50, 1, INPUTS), *([] if name == "scaled afterwards" else spoiled.split(1))):
        assert_same([mapped(x)], arrays(module(x)))


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1e15, 1e36])
def test_activations_of_any_size(size, tmp_path):
    module, x = coded(lambda self, x: F.linear(x, self.weight())), torch.randn(2, INPUTS) * size
    assert_same([Watched(module, x, tmp_path)(x) / size], arrays(module(x) / size))


@pytest.mark.parametrize("name", swept_except(["by output", "many blocks"], ["by output"]))
@pytest.mark.parametrize("loud", swept_except([1, INPUTS - 4], [INPUTS - 4]))
def test_large_activations_whose_weights_are_zero_cost_the_others_no_accuracy(loud, name, tmp_path):
    module, x = LINEAR[name](), torch.randn(2, INPUTS)
    codes = module.codes.view(OUTPUTS, INPUTS)
    codes[:, :loud] = module.zeros.expand_as(module.codes).reshape(codes.shape)[:, :loud]
    mapped = Watched(module, x, tmp_path)
    for gain in torch.logspace(1, 15, 57):
        lopsided = torch.cat([x[:1, :loud] * gain, x[:1, loud:]], 1)
        assert_same([mapped(lopsided)], arrays(module(lopsided)))


def test_codes_far_from_the_middle_of_their_range(tmp_path):
    module, x = coded(linear, (OUTPUTS, 16384), dtype=torch.uint8), torch.rand(2, 16384)
    module.codes, module.zeros = module.codes % 31, torch.full_like(module.zeros, 15)
    mapped = Watched(module, x, tmp_path)
    assert_same([mapped(x)], arrays(module(x)))
    assert not mapped.has_expanded(module.codes.numel())


@pytest.mark.parametrize("size", swept_except([1e-27, 1e-22, 1e36], []))
def test_activations_of_any_size_in_the_precision(size, tmp_path):
    module, x = nn.Linear(INPUTS, OUTPUTS, bias=False).requires_grad_(False), torch.randn(2, INPUTS) * size
    np.testing.assert_allclose(Watched(module, x, tmp_path, precision="int8")(x) / size, module(x) / size, atol=0.02)


@pytest.mark.parametrize("dtype", swept_except(["float16", "bfloat16"], []))
def test_a_float32_layer_keeps_the_rounding_of_its_weight(dtype, tmp_path):
    module = coded(lambda self, x: F.linear(x, (self.codes * self.scales).to(getattr(torch, dtype)).float()))
    x = torch.randn(2, INPUTS)
    assert_same([Watched(module, x, tmp_path)(x)], arrays(module(x)))


@pytest.mark.sweep
def test_a_product_after_a_transpose_and_a_cast(tmp_path):
    module, x = coded(lambda self, x: linear(self, x.transpose(0, 1).float())), torch.randint(3, (9, 7, INPUTS))
    assert_same([Watched(module, x, tmp_path, dynamic=())(x)], arrays(module(x)))


def convolution(function, shape, scaled_axis=0, dtype=torch.int8, **form):
    scales = tuple(size if axis == scaled_axis else 1 for axis, size in enumerate(shape))
    is_transposed = "transpose" in function.__name__
    model = coded(lambda self, x: function(x, self.weight(), self.bias, **form), shape, scales, dtype)
    model.bias = torch.randn(shape[is_transposed])
    model = without_zeros(model) if scaled_axis != is_transposed else model
    return model, shape[0] if is_transposed else shape[1] * form.get("groups", 1), len(shape) - 2


CONVOLUTIONS = {
    "padded": lambda: convolution(F.conv2d, (320, 96, 3, 3), padding=1),
    "pointwise": lambda: convolution(F.conv2d, (320, 512, 1, 1), dtype=torch.uint8),
    "uneven": lambda: convolution(F.conv2d, (320, 160, 3, 2), stride=(1, 2), padding=(1, 2), dilation=(2, 1)),
    "same": lambda: convolution(F.conv1d, (160, 256, 5), padding="same"),
    "in groups": lambda: convolution(F.conv2d, (640, 48, 3, 3), padding=1, groups=2),
    "by input, in groups": lambda: convolution(F.conv2d, (640, 48, 3, 3), 1, padding=1, groups=2),
    "volumes": lambda: convolution(F.conv3d, (160, 96, 2, 2, 2), stride=2),
    "transposed": lambda: convolution(F.conv_transpose2d, (192, 64, 3, 3), 1, stride=2, padding=1, output_padding=1),
    "transposed, by input": lambda: convolution(F.conv_transpose1d, (192, 160, 4), 0, dilation=2),
}


@pytest.mark.parametrize("target", swept_except([None, "standard"], [None]))
@pytest.mark.parametrize("name", swept_except(CONVOLUTIONS, ["by input, in groups", "transposed"]))
def test_a_convolution_keeps_the_accuracy_of_floats(name, target, tmp_path):
    module, channels, rank = CONVOLUTIONS[name]()

    def images(count, *sizes):
        return torch.randn(count, channels, *(2 if rank > 2 else 3,) * (rank - 1), *sizes)

    mapped, uneven, spoiled = (
        Watched(module, images(2, 8), tmp_path, target, dynamic=(0, rank + 1)),
        *images(4, 2 if rank > 1 else 5).chunk(2),
    )
    uneven[0, ..., 0], uneven[1], spoiled[1, 2, ..., 0] = 0, uneven[1] * 1e-9, torch.nan

    for x in (uneven, images(1, 5)):
        assert_same([mapped(x)], arrays(module(x)))
    assert not mapped.has_expanded(module.codes.numel())
    for x in (spoiled, images(0, 4), images(3, 40)):
        assert_same([mapped(x)], arrays(module(x)))


def test_the_quiet_part_of_a_signal_keeps_its_accuracy(tmp_path):
    module, x = coded(lambda self, x: F.conv1d(x, self.weight()), (160, 256, 3), (160, 1, 1)), torch.randn(2, 256, 8)
    mapped = Watched(module, x, tmp_path)
    for gain in torch.logspace(-9, 0, 37):
        quiet = torch.cat([x[..., :4], x[..., 4:] * gain], -1)
        assert_same([mapped(quiet)[..., 4:] / gain.item()], arrays(module(quiet)[..., 4:] / gain))


PLAIN = {
    "linear": lambda: (nn.Linear(INPUTS, OUTPUTS), torch.randn(2, INPUTS)),
    "wide": lambda: (nn.Linear(4096, 64), torch.randn(2, 4096)),
    "odd": lambda: (nn.Linear(700, OUTPUTS), torch.randn(2, 700)),
    "convolution": lambda: (nn.Conv2d(96, 160, 3), torch.randn(2, 96, 3, 3)),
    "came quantised": lambda: (in_blocks(4), torch.randn(2, INPUTS)),
}
FILES = {"asset": (None, None), "standard": ("standard", None), "oldest": ("standard", 17), "own": ("onnxruntime", 17)}


@pytest.mark.parametrize("file", swept_except(FILES, ["asset"]))
@pytest.mark.parametrize("dtype", swept_except(["float32", "float16", "bfloat16"], ["float16"]))
@pytest.mark.parametrize("name", swept_except(PLAIN, ["linear", "convolution"]))
def test_each_dtype_and_file(name, dtype, file, tmp_path):
    (module, x), dtype = PLAIN[name](), getattr(torch, dtype)
    precision = None if name == "came quantised" else "int8"
    mapped = Watched(module.eval().to(dtype), x.to(dtype), tmp_path, *FILES[file], precision=precision)
    for rows in (x[:1].to(dtype), x.repeat_interleave(100, 0).to(dtype)):
        result, wanted = mapped(rows), mapped.usually(rows)
        assert result.dtype == wanted.dtype
        np.testing.assert_allclose(result.astype("f"), wanted.astype("f"), atol=0.02 * float(abs(wanted).max()))
        assert len(rows) > 1 or not mapped.has_expanded()


def test_a_weight_that_is_also_needed_in_floats_is_left_alone(tmp_path):
    def forward(self, x):
        weight = self.weight()
        return F.linear(x, weight) + (weight * x[0]).amax(1)

    module, x = coded(forward), torch.randn(2, INPUTS)
    assert_same([Watched(module, x, tmp_path)(x)], arrays(module(x)))


@pytest.mark.parametrize("rearranged", [False, True])
def test_activations_that_were_rounded_before(rearranged, tmp_path):
    def forward(self, x):
        x = torch.fake_quantize_per_tensor_affine(x, 0.03, 0, -128, 127)
        return linear(self, x.transpose(1, 2).flatten(1) if rearranged else x)

    module, x = in_blocks(4), torch.randn(2, *((3, INPUTS // 3) if rearranged else (INPUTS,)))
    module.function = forward
    mapped = Watched(module, x, tmp_path)
    assert_same([mapped(x[:1])], arrays(module(x[:1])))
    assert not mapped.has_expanded()


@pytest.mark.parametrize("dynamic", swept_except([(), (0,)], [(0,)]), ids=["fixed", "dynamic"])
@pytest.mark.parametrize("name", swept_except(LINEAR, ["symmetric", "rows are inputs"]))
def test_a_large_linear_layer_is_computed_a_piece_at_a_time(name, dynamic, tmp_path, monkeypatch):
    monkeypatch.setattr(float_products, "_LARGEST_PIECE", 50 * INPUTS)
    module, x = LINEAR[name](), torch.randn(20, 1, INPUTS)
    mapped = Watched(module, x, tmp_path, dynamic=dynamic)
    for rows in (x, x[:1])[: 1 + len(dynamic)]:
        assert_same([mapped(rows)], arrays(module(rows)))
    assert not mapped.has_expanded()


@pytest.mark.parametrize("name", swept_except(["padded", "pointwise"], []))
def test_a_large_convolution_is_computed_a_piece_at_a_time(name, tmp_path, monkeypatch):
    monkeypatch.setattr(float_products, "_LARGEST_PIECE", 50_000)
    module, channels, _ = CONVOLUTIONS[name]()
    mapped = Watched(module, x := torch.randn(9, channels, 3, 3), tmp_path)
    for images in (x, x[:1]):
        assert_same([mapped(images)], arrays(module(images)))
    assert not mapped.has_expanded()


@pytest.mark.parametrize("pixels", swept_except([3, 30], []))
def test_a_failure_inside_leads_to_the_layers_line(pixels, tmp_path, monkeypatch):
    def cut_short(nodes, layer):
        return nodes.reshape(layer.node.inputs[0].encode(), 7919, 1, 1, 1)

    monkeypatch.setattr(mapped_codes, "float_product", cut_short)
    (module, channels, _), pixels = CONVOLUTIONS["padded"](), (pixels, pixels)
    mapped = Watched(module, torch.randn(2, channels, *pixels), tmp_path)
    with pytest.raises(ExecutionError, match=r"Conv failed at .*test_mapped_codes\.py"):
        mapped(torch.randn(50, channels, *pixels))


@pytest.mark.parametrize("dynamic", swept_except([(), (0,)], []), ids=["fixed", "dynamic"])
def test_each_weight_is_expanded_only_when_its_turn_comes(dynamic, tmp_path):
    module, x = (
        nn.Sequential(nn.Conv1d(256, 256, 1), nn.ReLU(), nn.Conv1d(256, 256, 3), nn.ReLU()),
        torch.randn(2, 256, 99),
    )
    mapped = Watched(module.eval(), x, tmp_path, dynamic=dynamic, precision="int8")
    assert_same([mapped(x)], [mapped.usually(x)])
    kinds = (node["op_name"].removeprefix("Fused") for node in mapped.nodes())
    assert [kind for kind in kinds if kind in ("DequantizeLinear", "Conv")] == ["DequantizeLinear", "Conv"] * 2


@pytest.mark.sweep
def test_a_weight_that_is_its_own_scale(tmp_path):
    def forward(self, x):
        weight = self.codes * self.scales
        return F.linear(x, weight * weight)

    module, x = coded(forward, (1, 70000), ()), torch.rand(2, 70000)
    assert_same([Watched(module, x, tmp_path)(x)], arrays(module(x)))
