"""Matrix products."""

from torch import Tensor

from tracemark.ir import dims
from tracemark.ir.builder import Builder
from tracemark.ir.definition import define
from tracemark.ir.graph import Value
from tracemark.ir.types import TensorType, broadcast, check, common_dtype, shapes_differ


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
