"""Matrix products, and convolutions over `[batch, channels, *spatial]`."""

import torch
from torch import Tensor

from tracemark.ir import dims
from tracemark.ir.builder import Builder
from tracemark.ir.definition import define
from tracemark.ir.dims import Dim
from tracemark.ir.graph import Value
from tracemark.ir.types import TensorType, broadcast, check, common_dtype, shapes_differ

Ints = tuple[int, ...]


def window_count(size: Dim, kernel: Dim, stride: Dim, dilation: Dim = 1) -> Dim:
    """Return how many windows fit in a padded axis."""
    return (size - dilation * (kernel - 1) - 1) // stride + 1


def torch_padding(before: Ints, after: Ints) -> list[int]:
    """Return the amounts of padding in the order that `torch.nn.functional.pad` takes them."""
    return [amount for pair in reversed(list(zip(before, after, strict=True))) for amount in pair]


@define("conv")
class Conv:
    @staticmethod
    def infer(
        x: TensorType,
        weight: TensorType,
        bias: TensorType | None = None,
        *,
        strides: Ints,
        before: Ints,
        after: Ints,
        dilations: Ints,
        groups: int,
    ) -> TensorType:
        check(x.rank == weight.rank == len(strides) + 2, "the ranks do not fit")
        check(not dims.differ(x.shape[1], weight.shape[1] * groups), "the channels do not fit")
        padded = [size + first + last for size, first, last in zip(x.shape[2:], before, after, strict=True)]
        spatial = map(window_count, padded, weight.shape[2:], strides, dilations)
        return TensorType(common_dtype(x, weight, bias), (x.shape[0], weight.shape[0], *spatial))

    @staticmethod
    def evaluate(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        strides: Ints,
        before: Ints,
        after: Ints,
        dilations: Ints,
        groups: int,
    ) -> Tensor:
        padded, zeros = torch.nn.functional.pad(x, torch_padding(before, after)), [0] * len(strides)
        return torch.convolution(padded, weight, bias, strides, zeros, dilations, False, zeros, groups)


def transposed_size(size: Dim, kernel: Dim, stride: Dim, padding: Dim, dilation: Dim, extra: Dim) -> Dim:
    return (size - 1) * stride + dilation * (kernel - 1) + 1 - 2 * padding + extra


@define("conv_transpose")
class ConvTranspose:
    """Transposed convolution. `padding` is cut from both ends of the result, after `extra` is added to the far one."""

    @staticmethod
    def infer(
        x: TensorType,
        weight: TensorType,
        bias: TensorType | None = None,
        *,
        strides: Ints,
        padding: Ints,
        dilations: Ints,
        extra: Ints,
        groups: int,
    ) -> TensorType:
        check(x.rank == weight.rank == len(strides) + 2, "the ranks do not fit")
        check(not dims.differ(x.shape[1], weight.shape[0]), "the channels do not fit")
        spatial = map(transposed_size, x.shape[2:], weight.shape[2:], strides, padding, dilations, extra)
        return TensorType(common_dtype(x, weight, bias), (x.shape[0], weight.shape[1] * groups, *spatial))

    @staticmethod
    def evaluate(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        strides: Ints,
        padding: Ints,
        dilations: Ints,
        extra: Ints,
        groups: int,
    ) -> Tensor:
        return torch.convolution(x, weight, bias, strides, padding, dilations, True, extra, groups)


@define("matmul")
class MatMul:
    """The matrix product. Both operands have at least two axes, and the leading ones broadcast."""

    @staticmethod
    def infer(a: TensorType, b: TensorType) -> TensorType:
        check(a.rank >= 2 and b.rank >= 2 and not dims.differ(a.shape[-1], b.shape[-2]), "the shapes do not multiply")
        return TensorType(common_dtype(a, b), (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    @staticmethod
    def evaluate(a: Tensor, b: Tensor) -> Tensor:
        return a @ b


@define("linear")
class Linear:
    """`x @ weight.T + bias`, with the weight laid out as torch keeps it."""

    @staticmethod
    def infer(x: TensorType, weight: TensorType, bias: TensorType | None = None) -> TensorType:
        check(
            x.rank >= 2 and weight.rank == 2 and not dims.differ(x.shape[-1], weight.shape[1]), "the shapes do not fit"
        )
        check(bias is None or not shapes_differ(bias.shape, weight.shape[:1]), "the bias does not fit the weight")
        return TensorType(common_dtype(x, weight, bias), (*x.shape[:-1], weight.shape[0]))

    @staticmethod
    def decompose(b: Builder, x: Value, weight: Value, bias: Value | None = None) -> Value:
        product: Value = b.matmul(x, b.transpose(weight, (1, 0)))
        return b.add(product, bias) if bias else product
