"""Models that torchao has quantised, through PT2E or with `quantize_`."""

import warnings

import pytest
import torch
from torch import nn

from tests.helpers.engines import save
from tests.helpers.needs import swept_except
from tests.helpers.parity import DYNAMIC, assert_matches, assert_program_matches, convert
from tests.helpers.quantized import fused_kinds, saved, weight_dtypes
from tracemark import ConversionError, Converter

with warnings.catch_warnings(action="ignore"):
    from torchao import quantization as ao
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(128, 64), nn.Linear(64, 64, bias=False)

    def forward(self, x):
        return self.second(self.first(x).relu())


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        # A convolution with fewer weights is left exact, where its codes have a narrow range.
        self.first, self.norm, self.second = nn.Conv2d(16, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, padding=1)
        self.head = nn.Linear(128, 5)

    def forward(self, x):
        x = self.norm(self.first(x)).relu()
        return self.head((x + self.second(x)).flatten(1))


def sequences(dtype=torch.float32):
    return [(torch.randn(batch, 3, 128, dtype=dtype),) for batch in (2, 1, 4)]


def quantized(config, dtype=torch.float32):
    model = Layers().to(dtype).eval()
    ao.quantize_(model, config)
    return model


GROUPS = ao.PerGroup(32)
CONFIGS = {
    "int8": (ao.Int8WeightOnlyConfig(), "int8"),
    "int8 by group": (ao.Int8WeightOnlyConfig(granularity=GROUPS), "int8"),
    "int4": (ao.IntxWeightOnlyConfig(torch.int4, GROUPS), "int4"),
    "int4 with zeros": (ao.IntxWeightOnlyConfig(torch.int4, GROUPS, ao.MappingType.ASYMMETRIC), "int4"),
    "int4 for the CPU": (PrototypeInt4WeightOnlyConfig(group_size=32), "int4"),
    "fp8": (ao.Float8WeightOnlyConfig(), "float8e4m3fn"),
    "int8 activations": (ao.Int8DynamicActivationInt8WeightConfig(), "uint8"),
    "int8 activations, int4": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, GROUPS), "int4"),
}


@pytest.mark.parametrize("name", swept_except(CONFIGS, ["int8", "int4 with zeros"]))
def test_weights_are_stored_as_their_codes(name, tmp_path):
    config, codes = CONFIGS[name]
    model, trials = quantized(config), sequences()
    program = assert_matches(model, *trials, dynamic=[(0,)], opset=None)
    assert weight_dtypes(saved(program, model, trials, tmp_path), 4096) == {codes}
    assert fused_kinds(saved(program, model, trials, tmp_path, "onnxruntime"))["MatMulNBits"] == 2 * (codes == "int4")


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", CONFIGS)
def test_each_target_takes_each_dtype(name, dtype, tmp_path):
    config, codes = CONFIGS[name]
    model = quantized(config, dtype)
    program = Converter().add_pytorch_module(model, sequences(dtype)[0]).convert()
    for target in ("standard", "onnxruntime", "tensorrt"):
        program.save_onnx(tmp_path / "model.onnx", target=target)
        assert program.check_result.passed
        assert weight_dtypes(tmp_path / "model.onnx", 2048) <= {codes, "uint8", codes.lstrip("u")}
    program.save_asset(tmp_path / "model.tmk")
    (part,) = save(program, tmp_path / "engines", strict=True).values()
    assert "engine" in part.files


def test_a_plain_export_is_taken_apart_and_left_as_it_was(tmp_path):
    model = nn.Sequential(nn.Embedding(40, 128), Layers()).eval()
    ao.quantize_(model, ao.Int8WeightOnlyConfig(), lambda module, name: hasattr(module, "weight"))
    trials = [(torch.randint(40, (batch, 3)),) for batch in (2, 5)]
    exported = torch.export.export(model, trials[0], dynamic_shapes=({0: DYNAMIC},))
    names = list(exported.state_dict)
    program = Converter().add_exported_program(exported).convert()
    assert_program_matches(program, model, trials)
    path = saved(program, model, trials, tmp_path)
    assert weight_dtypes(path, 4096) == {"int8"}
    assert b"1.first.weight.qdata" in path.read_bytes()
    assert list(exported.state_dict) == names


def prepared(model, trials, **flow):
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(**flow))
    graph = torch.export.export(model, trials[0], dynamic_shapes=({0: DYNAMIC},)).module()
    graph = (quantize_pt2e.prepare_qat_pt2e if flow.get("is_qat") else quantize_pt2e.prepare_pt2e)(graph, quantizer)
    graph(*trials[0])
    return graph


def images():
    return [(torch.randn(batch, 16, 6, 6),) for batch in (8, 2, 3)]


@pytest.mark.parametrize("flow", swept_except(["static", "qat", "unfolded"], ["static"]))
def test_pt2e_convolutions_become_integer_kernels(flow, tmp_path):
    trials = images()
    graph = prepared(Convolutions().train(flow == "qat"), trials, is_qat=flow == "qat")
    model = pt2e.move_exported_model_to_eval(quantize_pt2e.convert_pt2e(graph, fold_quantize=flow != "unfolded"))
    program = convert(model, trials[0], [(0,)])
    saved(program, model, trials, tmp_path, "tensorrt")
    # ONNX Runtime's integer convolution rounds the bias, which now and then tips a code.
    path = saved(program, model, trials, tmp_path, atol=2e-3)
    assert weight_dtypes(path, 200) == {"uint8"}
    kinds = fused_kinds(path)
    assert kinds["QLinearConv"] >= 1 and kinds["QGemm"] == 1


@pytest.mark.sweep
def test_pt2e_dynamic_layers_become_integer_kernels(tmp_path):
    trials = sequences()
    model = quantize_pt2e.convert_pt2e(prepared(Layers().eval(), trials, is_dynamic=True))
    assert fused_kinds(saved(convert(model, trials[0], [(0,)]), model, trials, tmp_path))["QGemm"] == 2


@pytest.mark.sweep
def test_pt2e_training_graph_converts_once_its_observers_are_off(tmp_path):
    trials = sequences()
    model = prepared(Layers(), trials, is_qat=True)
    with pytest.raises(ConversionError, match="observer is on"):
        convert(model, trials[0])
    model.apply(pt2e.disable_observer)
    assert fused_kinds(saved(convert(model, trials[0], [(0,)]), model, trials, tmp_path))["QGemm"] == 2
