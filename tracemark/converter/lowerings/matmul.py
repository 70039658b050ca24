"""Matrix products."""

from typing import Any

from tracemark.converter.lowering import LoweringBuilder, aten, lowers
from tracemark.converter.promotion import Scalar, as_tensor
from tracemark.ir import Value


@lowers(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def matmul(b: LoweringBuilder, x: Value, y: Value) -> Value:
    product = b.matmul(b.with_rank(x, max(x.rank, 2)), y if y.rank > 1 else b.unsqueeze(y, 1))
    return b.reshape(product, (*product.shape[:-2], *x.shape[-2:-1], *y.shape[1:][-1:]))


@lowers(aten.linear)
def linear(b: LoweringBuilder, x: Value, weight: Value, bias: Value | None) -> Any:
    if weight.rank != 2 or (bias and bias.shape != weight.shape[:1]):
        return NotImplemented
    return b.reshape(b.linear(b.with_rank(x, max(x.rank, 2)), weight, bias), (*x.shape[:-1], weight.shape[0]))


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def add_product(b: LoweringBuilder, bias: Value, x: Value, y: Value, *, beta: Scalar, alpha: Scalar) -> Any:
    product = b.mul(matmul(b, x, y), as_tensor(b, alpha, x.dtype))
    # With a beta of 0 the bias is not read, so a NaN in it does not spread.
    return product if beta == 0 else b.add(product, b.mul(bias, as_tensor(b, beta, x.dtype)))
