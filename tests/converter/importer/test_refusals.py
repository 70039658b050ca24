import pytest
import torch
from torch import nn

from examples.custom_op import quick_gelu
from tracemark import ConversionError, Converter, TracemarkWarning
from tracemark.converter.importer.lowering import LOWERINGS


@torch.library.custom_op("tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


mystery.register_fake(torch.empty_like)


class Layer(nn.Module):
    def forward(self, x):
        return quick_gelu(x, 1.0)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Layer(), Layer(), Layer())

    def forward(self, x):
        y = self.layers(x).sin() + quick_gelu(x, 2.0)
        return torch.cond(y.sum() > 0, lambda y: mystery(y), lambda y: -y, (y,))


def test_one_error_lists_every_op_with_its_place_and_what_to_do():
    converter = Converter().add_pytorch_module(Stack(), (torch.ones(2),))
    with pytest.raises(ConversionError) as caught:
        converter.convert()
    layer, stack = (one.forward.__code__.co_firstlineno for one in (Layer, Stack))
    advice = "it has no lowering; rewrite the expression, or add one with Converter.register_lowering"
    assert str(caught.value).replace("tests/converter/importer/", "").splitlines() == [
        "2 kinds of op cannot be converted:",
        "",
        f"example.quick_gelu.default: {advice}",
        f"  test_refusals.py:{layer + 1}:16 in layers.0 and 2 more",
        "    return quick_gelu(x, 1.0)",
        f"  test_refusals.py:{stack + 1}:36 in {Stack.__module__}.Stack",
        "    y = self.layers(x).sin() + quick_gelu(x, 2.0)",
        "",
        f"tests.mystery.default: {advice}",
        f"  test_refusals.py:{stack + 2}:50 in {Stack.__module__}.Stack",
        "    return torch.cond(y.sum() > 0, lambda y: mystery(y), lambda y: -y, (y,))",
    ]
    assert converter.check() == caught.value.refusals
    assert len(converter.check(target="asset")) == 5


def test_check_finds_what_only_the_target_lacks():
    class Narrow(nn.Module):
        def forward(self, x):
            return x.to(torch.float8_e8m0fnu).float()

    converter = Converter().add_pytorch_module(Narrow(), (torch.ones(2),))
    converter.convert()
    assert {refusal.reason for refusal in converter.check()} == {"tensors of float8_e8m0fnu cannot be written to ONNX"}
    assert Converter().add_pytorch_module(nn.ReLU(), (torch.ones(2),)).check() == ()


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(3)])
def test_a_model_left_in_training_mode_gets_a_warning(layer):
    with pytest.warns(TracemarkWarning, match=r"\.py:\d+.*training mode; call \.eval\(\)"):
        Converter().add_pytorch_module(layer.train(), (torch.randn(4, 3),)).convert()


@pytest.mark.parametrize("lowering", [lambda b, x: 1 / 0, lambda b, x: b.cast(x, torch.int64)])
def test_a_lowering_that_goes_wrong_is_marked_as_a_bug(lowering, monkeypatch):
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.tanh.default, lowering)
    (refusal,) = Converter().add_pytorch_module(nn.Tanh(), (torch.ones(2),)).check()
    assert refusal.is_bug and refusal.reason.endswith("which is a bug in Tracemark")


def test_neither_a_missing_lowering_nor_a_users_wrong_one_is_a_bug():
    converter = Converter().add_pytorch_module(Stack(), (torch.ones(2),))
    converter.register_lowering(mystery, lambda x: x.long())
    assert {(one.reason.startswith("its lowering gives"), one.is_bug) for one in converter.check()} == {
        (False, False),
        (True, False),
    }
