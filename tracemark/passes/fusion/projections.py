"""Packs the layers that read one tensor into a single product, in models that decode a token at a time.

With few rows, a product's time is largely the fixed cost of sharing it among threads. With many, packing only adds the
copy that splits the result.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch

from tracemark.ir import Builder, Graph, Module, Op, Rewriter, Value
from tracemark.ir.attributes import key_of
from tracemark.ir.constants import Constant, Recipe
from tracemark.passes.fusion.caches import has_cache


def pack_projections(module: Module, rewriter: Rewriter) -> None:
    """Stack the weights of the linear layers that read the same tensor, and slice their one product.

    Before:
        gate = linear(x, gate_weight)
        up = linear(x, up_weight)
    After:
        both = linear(x, stacked_weights)
        gate = slice(both, axis=1, start=0, stop=6, step=1)
        up = slice(both, axis=1, start=6, stop=12, step=1)
    """
    if not has_cache(module):
        return
    groups = [group for graph in module.graphs() for group in _siblings(graph)]
    reads = Counter(one.constant for graph in module.graphs() for op in graph.walk() for one in op.operands)
    alike = Counter(map(_weights, groups))
    for group in groups:
        # A weight that is also read in any other way would be stored twice.
        if all(reads[weight] == alike[_weights(group)] for weight in _weights(group)):
            rewriter.fuse(group, group[0], partial(_packed, group))


def _siblings(graph: Graph) -> list[list[Op]]:
    groups: defaultdict[Hashable, list[Op]] = defaultdict(list)
    for op in graph:
        if op.kind in ("linear", "quantized_linear") and all(one.constant for one in op.operands[1:]):
            rows = tuple((one.dtype, one.shape[1:]) for one in op.operands[1:])
            groups[op.kind, op.operands[0], rows, key_of(op.attributes), op.notes].append(op)
    return [group for group in groups.values() if len(group) > 1]


def _weights(group: Sequence[Op]) -> tuple[Constant | None, ...]:
    return tuple(op.operands[1].constant for op in group)


def _packed(group: Sequence[Op], b: Builder) -> list[Value]:
    first, ends = group[0], list(accumulate((op.result.shape[-1] for op in group), initial=0))
    stacked = []
    for parts in zip(*(op.operands[1:] for op in group), strict=True):
        sources = tuple(part.constant for part in parts if part.constant)
        packed = Recipe(parts[0].type.with_axis(0, ends[-1]), "packed", _stack, sources)
        packed.name = _joint_name([source.name for source in sources]) or packed.name
        stacked.append(b.constant(packed))
    product = b.build(first.kind, first.operands[0], *stacked, **first.attributes).result
    return [b.slice(product, -1, start, stop) for start, stop in pairwise(ends)]


def _joint_name(names: Sequence[str]) -> str:
    """Return a name like "mlp.{gate,up}.weight", so that a fault in one layer is not reported under another's."""
    paths = [name.split(".") for name in names]
    if not all(names) or len(set(map(len, paths))) > 1:
        return ""
    return ".".join(
        steps[0] if len(set(steps)) == 1 else f"{{{','.join(steps)}}}" for steps in zip(*paths, strict=True)
    )


def _stack(*parts: torch.Tensor) -> torch.Tensor:
    return torch.cat(parts)
