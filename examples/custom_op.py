"""Three ways to convert an operator that Tracemark does not know."""

import torch

from tracemark import Converter


@torch.library.custom_op("example::quick_gelu", mutates_args=())
def quick_gelu(x: torch.Tensor, slope: float) -> torch.Tensor:
    return x * torch.sigmoid(slope * x)


@quick_gelu.register_fake
def _(x, slope):
    return torch.empty_like(x)


class Model(torch.nn.Module):
    def forward(self, x):
        return quick_gelu(x + 1, 1.702)


def with_torch(x, slope):
    return x * torch.sigmoid(slope * x)


def with_the_builder(b, x, slope):
    return b.mul(x, b.sigmoid(b.mul(x, slope)))


def as_one_onnx_node(b, x, slope):
    return b.onnx_node("QuickGelu", x, domain="com.microsoft", results=[x.type], alpha=slope)


def converter():
    sizes = ({0: torch.export.Dim("batch")},)
    return Converter().add_pytorch_module(Model(), (torch.randn(2, 4),), dynamic_shapes=sizes)


def build():
    """For `tracemark convert examples/custom_op.py:build -o model.onnx`."""
    return converter().register_lowering(quick_gelu, with_torch)
