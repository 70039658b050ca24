"""Packs linear layers that read one tensor into one product, and moves constant factors into layers.

Packing is for models that decode a token at a time. With few rows, a product's time is largely the fixed cost of
sharing it among threads. With many, packing only adds the copy that splits the result.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch

from tracemark.ir import Builder, Graph, Module, Op, Rewriter, Rules, Value
from tracemark.ir.attributes import key_of
from tracemark.ir.constants import Constant, Recipe
from tracemark.ir.matching import either_order, single_use_producer, split_number
from tracemark.passes.fusion.attention import is_kernel_scale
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
    siblings = {name: _siblings(entry.graph) for name, entry in module.entry_points.items()}
    wanted = {_weights(group) for name in siblings if not _is_encoder(module, name) for group in siblings[name]}
    groups = [group for own in siblings.values() for group in own if _weights(group) in wanted]
    reads = Counter(one.constant for op in module.walk() for one in op.operands)
    alike = Counter(map(_weights, groups))
    for group in groups:
        # A weight that is also read in any other way would be stored twice.
        if all(reads[weight] == alike[_weights(group)] for weight in _weights(group)):
            rewriter.fuse(group, group[0], partial(_packed, group))


def _is_encoder(module: Module, name: str) -> bool:
    """Return whether an entry point attends without a cache, and so has many rows."""
    entry = module.entry_points[name]
    return any(op.kind == "attention" for op in entry.graph) and not has_cache(Module({name: entry}))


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


RULES = Rules()


@RULES.on("mul")
def fold_into_linear(b: Builder, op: Op) -> Value | None:
    """Move a constant factor on a linear layer's outputs into its weight and bias.

    This is done only in float32, since a layer scale can be small enough to flush 16-bit weights to zero.

    Before:
        hidden = linear(x, w)
        y = mul(hidden, gain)
    After, once `fold_weights` has made a constant of `w * gain`:
        y = linear(x, scaled)
    """
    for product, factor in either_order(op):
        layer = single_use_producer(product, "linear")
        if not layer or product.dtype != torch.float32 or factor.shape != product.shape[-1:]:
            continue
        x, weight, *bias = layer.operands
        if not all(one.constant for one in (weight, *bias)) or len(weight.users) > 1:
            continue
        # Infinite weights of both signs would sum to NaN.
        if not (factor.constant and factor.constant.tensor().isfinite().all()):
            continue
        return b.build("linear", x, b.mul(weight, b.unsqueeze(factor, 1)), *(b.mul(one, factor) for one in bias)).result
    return None


@RULES.on("attention")
def fold_into_attention(b: Builder, op: Op) -> Value | None:
    """`attention(q * factor, k, v, scale) -> attention(q, k, v, scale * factor)`."""
    moves, q = [], op.operands[0]
    while move := single_use_producer(q, "reshape", "transpose"):
        moves.append(move)
        q = move.operands[0]
    scaled = split_number(single_use_producer(q, "mul")) if q.dtype == torch.float32 else None
    if not scaled or not is_kernel_scale(scale := op["scale"] * scaled[1]):
        return None
    q = scaled[0]
    for move in reversed(moves):
        q = b.build(move.kind, q, **move.attributes).result
    return b.build("attention", q, *op.operands[1:], **{**op.attributes, "scale": scale}).result
