"""TensorRT's scatter only overwrites. One that reduces becomes a comparison of every index with every position."""

import math

import torch

from tracemark.ir import Builder, Op, Rules, Value, dims
from tracemark.ir.formulas.terms import Term, where
from tracemark.ir.types import is_half, is_integer

RULES = Rules()

_MOST_COMPARISONS = 1 << 24
_MOST_COMPARISONS_AN_ELEMENT = 128

_REDUCTIONS = {
    "add": ("reduce_sum", "add"),
    "mul": ("reduce_prod", "mul"),
    "max": ("reduce_max", "maximum"),
    "min": ("reduce_min", "minimum"),
}


@RULES.on("scatter_elements")
def reduce_matches(b: Builder, op: Op) -> Value | None:
    (x, indices, updates), axis, reduction = op.operands, op["axis"], op["reduction"]
    size = x.shape[axis]
    is_linear = dims.at_most(dims.minimum(size, indices.shape[axis]), _MOST_COMPARISONS_AN_ELEMENT)
    if reduction == "none" or not (is_linear or dims.at_most(indices.type.numel * size, _MOST_COMPARISONS)):
        return None
    dtype = torch.float32 if is_half(x.dtype) else torch.int32 if x.dtype == torch.bool else x.dtype
    neutral, (reduce, combine) = _neutral(reduction, dtype), _REDUCTIONS[reduction]

    given = b.unsqueeze(indices, axis + 1)
    positions = b.where(b.less(given, 0), b.add(given, size), given)
    hits = b.equal(positions, b.iota(size, axis + 1, x.rank + 1))
    terms = where(Term(b, hits), Term(b, b.unsqueeze(updates, axis + 1)).to(dtype), neutral)
    totals = _reduced(terms, reduce, axis).value
    totals = b.reshape(totals, totals.shape[:axis] + totals.shape[axis + 1 :])
    # The indices may cover only the start of the other axes.
    lacking = tuple(whole - covered for whole, covered in zip(x.shape, totals.shape, strict=True))
    if any(one != 0 for one in lacking):
        totals = b.pad(totals, neutral, before=(0,) * x.rank, after=lacking)
    return b.cast(b.build(combine, b.cast(x, dtype), totals).result, x.dtype)


def _reduced(terms: Term, kind: str, axis: int) -> Term:
    if kind != "reduce_prod" or not is_integer(terms.dtype):
        return terms.build(kind, terms, axes=(axis,))
    b, length = terms.b, terms.value.shape[axis]
    return Term(b, b.slice(b.cumprod(terms.value, axis=axis), axis, length - 1, length))


def _neutral(reduction: str, dtype: torch.dtype) -> float:
    low, high = (torch.iinfo(dtype).min, torch.iinfo(dtype).max) if is_integer(dtype) else (-math.inf, math.inf)
    return {"add": 0, "mul": 1, "max": low, "min": high}[reduction]
