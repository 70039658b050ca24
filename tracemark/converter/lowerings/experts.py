"""The grouped matrix product that mixture-of-experts layers are built on."""

from itertools import pairwise

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.ir import Dim, Value
from tracemark.ir.refusals import Unsupported


@lowers("aten._grouped_mm", "transformers::grouped_mm_fallback")
def grouped_matmul(
    b: LoweringBuilder,
    x: Value,
    weights: Value,
    ends: Value | None = None,
    bias: Value | None = None,
    dtype: torch.dtype | None = None,
) -> Value:
    """Each run of rows, up to the next of `ends`, is multiplied by its own matrix. Rows after the last give zeros."""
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
