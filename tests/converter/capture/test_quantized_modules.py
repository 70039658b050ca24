"""The modules of `torch.ao.quantization`: fake quantisers, and layers with packed weights."""

import pytest
import torch
import torch.ao.quantization as quantization
from torch import nn
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

import tracemark
from tests.helpers.needs import swept_except
from tests.helpers.parity import assert_matches, assert_program_matches, convert, export, op_kinds
from tests.helpers.quantized import fused_kinds, saved, weight_dtypes
from tracemark import ConversionError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
NAMES_THE_LINE = r"test_quantized_modules.py:\d+.*self.layer\("


class Net(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


def dynamic(layer, *choices, **options):
    return quantization.quantize_dynamic(Net(layer).eval(), *choices, **options)


def rows(*sizes):
    return [(torch.randn(size, 16) * size,) for size in sizes]


@pytest.mark.parametrize("qconfig", [quantization.default_dynamic_qconfig, quantization.per_channel_dynamic_qconfig])
def test_dynamic_linear_layers_multiply_integers(qconfig, tmp_path):
    model = dynamic(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)), {nn.Linear: qconfig})
    (x,) = rows(5)[0]
    # A symmetric range puts its ends midway between two codes.
    odd = [x * 0, x * 1e-5, x.abs() + 1, -x.abs(), x.clamp(-1, 1), x.clamp(-3, 3), x.clamp(-0.7, 0.7)]
    trials = [*rows(3, 1, 0), *((one,) for one in odd)]
    path = saved(assert_matches(model, *trials, dynamic=[(0,)]), model, trials, tmp_path)
    assert weight_dtypes(path, 512) == {"int8"}
    assert fused_kinds(path)["QGemm"] == 2


def test_a_dynamic_program_saves_and_loads(tmp_path):
    model, trials = dynamic(nn.Linear(16, 8)), [(torch.randn(2, length, 16),) for length in (3, 7)]
    torch.export.save(export(model, trials[0], [(1,)]), tmp_path / "model.pt2")
    program = tracemark.Converter().add_exported_program(torch.export.load(tmp_path / "model.pt2")).convert()
    assert_program_matches(program, model, trials)


def test_float16_weights_stay_so(tmp_path):
    model, trials = dynamic(nn.Linear(16, 80), dtype=torch.float16), rows(3, 1)
    assert weight_dtypes(saved(convert(model, trials[0], [(0,)]), model, trials, tmp_path), 1280) == {"float16"}


RECURRENT = {
    "lstm": lambda: nn.LSTM(16, 6, bidirectional=True, batch_first=True),
    "gru": lambda: nn.GRU(16, 6, num_layers=2),
    "deep lstm": lambda: nn.LSTM(16, 6, num_layers=2, bidirectional=True),
}


@pytest.mark.parametrize("name", swept_except(RECURRENT, ["lstm"]))
def test_dynamic_recurrent_layers_keep_their_length_dynamic(name):
    trials = [(torch.randn(*sizes, 16),) for sizes in ((2, 3), (1, 1), (4, 5))]
    assert_matches(dynamic(RECURRENT[name]()), *trials, dynamic=[(0, 1)])


@pytest.mark.sweep
@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_dynamic_cells(cell):
    assert_matches(dynamic(cell(16, 6)), *rows(3, 1), dynamic=[(0,)])


@pytest.mark.parametrize("table", [nn.Embedding, nn.EmbeddingBag])
def test_packed_tables(table, tmp_path):
    model = dynamic(table(40, 32), {table: quantization.float_qparams_weight_only_qconfig})
    trials = [(torch.randint(40, (size, 3)),) for size in (2, 1, 5)]
    program = assert_matches(model, *trials, dynamic=[(0,)])
    assert weight_dtypes(saved(program, model, trials, tmp_path), 1280) == {"uint8"}


def for_training(qconfig):
    model = Net(nn.Sequential(quantization.QuantStub(), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)))
    model.qconfig = qconfig
    model = quantization.prepare_qat(model)
    model(*rows(4)[0])
    return model.eval()


QCONFIGS = {
    "plain": quantization.get_default_qat_qconfig("x86", version=0),
    "fused": quantization.get_default_qat_qconfig("qnnpack"),
}


@pytest.mark.parametrize("name", QCONFIGS)
def test_a_model_in_training_form_converts_once_its_observers_are_off(name, tmp_path):
    model, trials = for_training(QCONFIGS[name]), rows(3, 1, 6)
    with pytest.raises(ConversionError, match=f"(?s)(?=.*observer is on.*disable_observer).*{NAMES_THE_LINE}"):
        convert(model, trials[0])
    model.apply(quantization.disable_observer)
    program = assert_matches(model, *trials, dynamic=[(0,)])
    assert fused_kinds(saved(program, model, trials, tmp_path))["QGemm"] == 2
    assert not program._module.states
    assert not any("forward" in vars(one) for one in model.modules())
    model.apply(quantization.disable_fake_quant)
    assert "dequantize" not in op_kinds(assert_matches(model, trials[0]))


@pytest.mark.parametrize("scheme", [torch.per_tensor_affine, torch.per_channel_symmetric])
def test_a_learnable_fake_quantiser(scheme):
    is_per_channel = scheme == torch.per_channel_symmetric
    observer = quantization.PerChannelMinMaxObserver if is_per_channel else quantization.MinMaxObserver
    options = {"channel_len": 16, "ch_axis": 1, "dtype": torch.qint8} if is_per_channel else {}
    low = -128 * is_per_channel
    model = Net(_LearnableFakeQuantize(observer, low, low + 255, qscheme=scheme, **options))
    model(*rows(4)[0])
    with pytest.raises(ConversionError, match="toggle_observer_update"):
        convert(model, *rows(3))
    model.layer.toggle_observer_update(False)
    model.layer.zero_point.data += 0.6
    assert not assert_matches(model, *rows(3, 1, 6), dynamic=[(0,)])._module.states


def test_a_model_that_passes_quantised_tensors_is_refused_with_a_way_out():
    model = for_training(QCONFIGS["fused"])
    model.layer.append(torch.ao.nn.quantized.DeQuantize())
    with pytest.raises(ConversionError, match=f"(?s)(?=.*quantised dtype.*prepare_qat).*{NAMES_THE_LINE}"):
        convert(quantization.convert(model), *rows(3))


def test_what_else_quantize_dynamic_makes_is_refused_with_the_line():
    table = dynamic(nn.Embedding(40, 32), {nn.Embedding: quantization.float_qparams_weight_only_qconfig_4bit})
    mapping = {nn.Conv1d: torch.ao.nn.quantized.dynamic.Conv1d}
    convolution = dynamic(nn.Conv1d(2, 2, 3), {nn.Conv1d: quantization.default_dynamic_qconfig}, mapping=mapping)
    with pytest.raises(ConversionError, match=f"(?s)packed in 4 bits.*{NAMES_THE_LINE}"):
        convert(table, (torch.tensor([1, 2]),))
    with pytest.raises(ConversionError, match=f"(?s)quantised convolution.*{NAMES_THE_LINE}"):
        convert(convolution, (torch.randn(1, 2, 5),))
