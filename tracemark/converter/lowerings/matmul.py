"""Matrix products, including the grouped one that mixture-of-experts layers are built on."""

from itertools import pairwise
from string import ascii_lowercase
from typing import Any

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.importer.promotion import Scalar, as_tensor
from tracemark.converter.lowerings.einsum import einsum
from tracemark.ir import Dim, Value
from tracemark.ir.refusals import Unsupported


@lowers("aten.matmul", "aten.mm.default", "aten.bmm.default", "aten.mv", "aten.dot")
def matmul(b: LoweringBuilder, x: Value, y: Value) -> Value:
    product = b.matmul(b.with_rank(x, 2), y if y.rank > 1 else b.unsqueeze(y, 1))
    return b.reshape(product, (*product.shape[:-2], *x.shape[-2:-1], *y.shape[1:][-1:]))


@lowers("aten._int_mm")
def int8_matmul(b: LoweringBuilder, x: Value, y: Value) -> Value:
    return matmul(b, b.cast(x, torch.int32), b.cast(y, torch.int32))


@lowers("aten.linear")
def linear(b: LoweringBuilder, x: Value, weight: Value, bias: Value | None) -> Any:
    if weight.rank != 2 or (bias and bias.shape != weight.shape[:1]):
        return NotImplemented
    return b.reshape(b.linear(b.with_rank(x, 2), weight, bias), (*x.shape[:-1], weight.shape[0]))


@lowers("aten.bilinear")
def bilinear(b: LoweringBuilder, x: Value, y: Value, weight: Value, bias: Value | None) -> Any:
    product = einsum(b, "...i,oij,...j->...o", [x, weight, y])
    return b.add(product, bias) if bias else product


@lowers("aten._trilinear")
def trilinear(b: LoweringBuilder, x: Value, y: Value, z: Value, *axes: Any) -> Value:
    # `axes` lists, for each operand and then for the result, the axes of the full product that it lacks.
    letters = ascii_lowercase[: x.rank + len(axes[0])]
    labels = ["".join(one for axis, one in enumerate(letters) if axis not in lacking) for lacking in axes[:4]]
    return einsum(b, f"{','.join(labels[:3])}->{labels[3]}", [x, y, z])


@lowers("aten.addmm.default", "aten.baddbmm.default", "aten.addmv")
def add_product(b: LoweringBuilder, bias: Value, x: Value, y: Value, *, beta: Scalar, alpha: Scalar) -> Any:
    return _scaled_sum(b, bias, matmul(b, x, y), beta, alpha)


@lowers("aten.addbmm")
def add_products(b: LoweringBuilder, bias: Value, x: Value, y: Value, *, beta: Scalar, alpha: Scalar) -> Any:
    return _scaled_sum(b, bias, einsum(b, "bij,bjk->ik", [x, y]), beta, alpha)


def _scaled_sum(b: LoweringBuilder, bias: Value, product: Value, beta: Scalar, alpha: Scalar) -> Any:
    if alpha != 1:
        product = b.mul(product, as_tensor(b, alpha, product.dtype))
    # With a beta of 0 the bias is not read, so a NaN in it does not spread.
    if beta == 0:
        return product
    return b.add(product, bias if beta == 1 else b.mul(bias, as_tensor(b, beta, product.dtype)))


@lowers("aten._grouped_mm", "transformers::grouped_mm_fallback")
def grouped_matmul(
    b: LoweringBuilder,
    x: Value,
    weights: Value,
    ends: Value | None = None,
    bias: Value | None = None,
    dtype: torch.dtype | None = None,
) -> Value:
    """Multiply each run of rows, up to the next of `ends`, by its own matrix. Rows after the last run give zeros."""
    if bias or dtype not in (None, x.dtype):
        raise Unsupported("it has a bias or an output dtype of its own; apply those afterwards")
    if ends is None:
        return b.build("matmul", x, weights).result
    groups = weights.shape[0]
    if (x.rank, weights.rank) != (2, 3) or not isinstance(groups, int):
        raise Unsupported("only rows of a matrix can be grouped, into a fixed number of groups")
    # A loop would copy every group's matrix on every run. Written out, each is a weight that a runtime can prepack.
    edges: list[Dim] = [0, *(b.as_size(b.select(ends, 0, group), lower=0) for group in range(groups))]
    products = [
        b.matmul(b.slice(x, 0, start, stop), b.select(weights, 0, group))
        for group, (start, stop) in enumerate(pairwise(edges))
    ]
    return b.concat([*products, b.full((x.shape[0] - edges[-1], weights.shape[2]), 0, x.dtype)], 0)
