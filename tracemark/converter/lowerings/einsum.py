"""`einsum`, as a series of matrix products."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import torch

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.importer.promotion import is_inexact
from tracemark.ir import Dim, Value, dims

Label: TypeAlias = str | int
"""An axis's name: a letter, or for an axis under the ellipsis, its position counted from the ellipsis's end."""


@dataclass(frozen=True, slots=True)
class _Term:
    """An operand with a label for each axis. It has no axes of size 1, so broadcasting is just a missing label."""

    value: Value
    labels: Sequence[Label]

    def sizes(self, labels: Sequence[Label]) -> list[Dim]:
        return [self.value.shape[self.labels.index(label)] if label in self.labels else 1 for label in labels]

    def arranged(self, b: LoweringBuilder, labels: Sequence[Label]) -> Value:
        """Return the value with its axes in this order, and an axis of size 1 for each label that it lacks."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return b.reshape(b.transpose(self.value, order), self.sizes(labels))


@lowers("aten.einsum")
def einsum(b: LoweringBuilder, equation: str, operands: Sequence[Value], *, path: Sequence[int] | None = None) -> Value:
    # `path` lists, two at a time, the positions of the terms to contract next. Each product joins the end.
    inputs, output = _parse(equation, [one.rank for one in operands])
    dtype = reduce(torch.promote_types, (one.dtype for one in operands))
    if len(operands) == 1 and not is_inexact(dtype) and set(inputs[0]) - set(output):
        dtype = torch.int64
    terms = [_term(b, b.cast(one, dtype), labels) for one, labels in zip(operands, inputs, strict=True)]
    steps = iter(path or ())
    while len(terms) > 1:
        first, second = sorted((next(steps, 0), next(steps, 1)))
        right, left = terms.pop(second), terms.pop(first)
        needed = {*output, *(label for term in terms for label in term.labels)}
        terms.insert(len(terms) if path else 0, _contract(b, left, right, needed))
    return _summed(b, terms[0], output).arranged(b, output)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    given, arrow, wanted = equation.replace(" ", "").partition("->")

    def labels(subscripts: str, hidden: int) -> list[Label]:
        before, ellipsis, after = subscripts.partition("...")
        return [*before, *range(-hidden if ellipsis else 0, 0), *after]

    subscripts = given.split(",")
    hidden = [rank - len(one.replace("...", "")) for one, rank in zip(subscripts, ranks, strict=True)]
    if not arrow:
        wanted = "..." + "".join(sorted(one for one, times in Counter(given).items() if one.isalpha() and times == 1))
    return list(map(labels, subscripts, hidden)), labels(wanted, max(hidden))


def _term(b: LoweringBuilder, x: Value, labels: Sequence[Label]) -> _Term:
    labels = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
    x = b.reshape(x, [size for size in x.shape if size != 1])
    while repeated := [label for label in labels if labels.count(label) > 1]:
        axes = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        x = b.call(aten.diagonal.default, x, 0, *axes)
        labels = [*(label for axis, label in enumerate(labels) if axis not in axes), repeated[0]]
    return _Term(x, labels)


def _summed(b: LoweringBuilder, term: _Term, needed: Collection[Label]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    total = b.call(aten.sum.dim_IntList, term.value, axes, dtype=term.value.dtype)
    return _Term(total, [label for label in term.labels if label in needed])


def _contract(b: LoweringBuilder, left: _Term, right: _Term, needed: set[Label]) -> _Term:
    left, right = _summed(b, left, needed.union(right.labels)), _summed(b, right, needed.union(left.labels))
    batch = [label for label in left.labels if label in right.labels and label in needed]
    inner = [label for label in left.labels if label not in needed]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    labels = [*batch, *rows, *columns]
    if not inner:
        return _Term(b.call(aten.mul.Tensor, left.arranged(b, labels), right.arranged(b, labels)), labels)

    def as_matrices(term: _Term, first: list[Label], second: list[Label]) -> Value:
        shape = (*term.sizes(batch), dims.product(term.sizes(first)), dims.product(term.sizes(second)))
        return b.reshape(term.arranged(b, [*batch, *first, *second]), shape)

    product = b.matmul(as_matrices(left, rows, inner), as_matrices(right, inner, columns))
    return _Term(b.reshape(product, [*left.sizes([*batch, *rows]), *right.sizes(columns)]), labels)
