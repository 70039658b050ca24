"""Answers the precision passes' questions about ops: their dtypes, their cost, and their quantisable weights."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch

from tracemark.ir import Graph, Module, Op, Value, dims
from tracemark.ir.constants import Constant
from tracemark.ir.matching import producer
from tracemark.ir.ops.quantization import transposed
from tracemark.passes.precision.formats import FLOATS

_HEAVY_KINDS = ("matmul", "linear", "conv", "conv_transpose", "attention", "recurrent")
_LEAST_CHANNELS = 16


def float_dtype(op: Op) -> torch.dtype | None:
    """Return the float dtype that an op computes in, if any. For a cast, that is the one it makes."""
    values = op.results if op.kind == "cast" else (*op.operands, *op.results)
    return next((value.dtype for value in values if value.dtype.is_floating_point), None)


def own_dtype(graph: Graph) -> torch.dtype:
    """Return the dtype that an entry point was written in: that of most of its weights, or else of its inputs."""
    weights: Counter[torch.dtype] = Counter()
    for op in (op for op in graph.walk() if op.kind == "constant"):
        weights[op.result.dtype] += op["value"].numel * bool(op["value"].name)
    inputs = Counter(argument.dtype for argument in graph.arguments)
    common = (dtype for counts in (+weights, inputs) for dtype, _ in counts.most_common())
    return next((dtype for dtype in common if dtype.is_floating_point), torch.float32)


def is_heavy(op: Op) -> bool:
    """Return whether a narrower dtype saves the op much time or space. Other ops take one only to spare casts."""
    is_table = op.kind == "gather" and (table := op.operands[0].constant) is not None and not table.is_small
    return op.kind in _HEAVY_KINDS or is_table


def is_retypable(op: Op) -> bool:
    """Return whether the op can be rebuilt in another float dtype."""
    if op.kind in ("constant", "dft", "nms", "roi_align", "roi_pool") or op.regions or not op.definition.is_pure:
        return False
    return float_dtype(op) in FLOATS.values()


def named_ops(module: Module) -> Iterator[tuple[str, str, Op]]:
    """Yield each op that computes floats, after its entry point and a key that survives edits to other modules."""
    for name, entry in module.entry_points.items():
        seen: Counter[str] = Counter()
        for op in entry.graph.walk():
            if op.kind != "constant" and float_dtype(op):
                stem = f"{name}/{op.origins[-1].module_path}/{op.kind}"
                yield name, f"{stem}#{seen[stem]}", op
                seen[stem] += 1


def with_inner_ops(op: Op) -> list[Op]:
    return [op, *(inner for region in op.regions for inner in region.walk())]


@dataclass(frozen=True, slots=True)
class Site:
    """An op with a weight that can be quantised."""

    kind: str
    """One of "linear", "gather" and "conv"."""
    stored: Constant
    weight: Constant
    """The stored weight, turned so that the output channels, or a table's rows, come first."""
    position: int

    @classmethod
    def of(cls, op: Op) -> Self | None:
        if op.kind not in ("linear", "matmul", "conv", "gather") or op.attributes.get("axis"):
            return None
        position = 0 if op.kind == "gather" else 1
        stored, is_turned = _stored_weight(op.operands[position])
        if stored is None or stored.is_small or not stored.type.dtype.is_floating_point:
            return None
        if op.kind == "conv":
            return None if is_turned else cls("conv", stored, stored, position)
        # Scales for very short rows would take as much space as the rows save.
        weight = transposed(stored) if is_turned != (op.kind == "matmul") and stored.type.rank == 2 else stored
        is_worthwhile = weight.type.rank == 2 and dims.at_most(_LEAST_CHANNELS, weight.type.shape[1])
        return cls("gather" if op.kind == "gather" else "linear", stored, weight, position) if is_worthwhile else None


def _stored_weight(value: Value) -> tuple[Constant | None, bool]:
    turn = producer(value, "transpose") if value.rank == 2 else None
    return (turn.operands[0] if turn else value).constant, turn is not None
