"""Counts weights as they will be stored, which is after the work on them has been folded."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from tracemark.ir import Module, Op, Rewriter, Value
from tracemark.ir.constants import Constant
from tracemark.passes.folding import fold_weights
from tracemark.passes.partitioning.tags import Flow, with_inner_ops


@dataclass(frozen=True, slots=True)
class Weight:
    constant: Constant
    nbytes: int


def total_bytes(weights: Iterable[Weight]) -> int:
    return sum(weight.nbytes for weight in weights)


class StoredWeights:
    """The weights that each op of a module reads, found by folding a copy of it."""

    def __init__(self, module: Module) -> None:
        folded = module.clone()
        self._twins: dict[Op, Op] = {}
        for graph, copy in zip(module.graphs(), folded.graphs(), strict=True):
            self._twins.update(zip(graph, copy, strict=True))
        fold_weights(folded, Rewriter("fold-weights"))
        self._read: dict[Op, frozenset[Weight]] = {}
        self._returned: dict[Op, frozenset[Weight]] = {}
        for graph, copy in zip(module.graphs(), folded.graphs(), strict=True):
            self._add(Flow(copy))
            for result, twin in zip(graph.results, copy.results, strict=True):
                if result.op and twin.op:
                    self._returned[result.op] = self._read[twin.op]

    def _add(self, flow: Flow) -> None:
        for op, sources in flow.sources.items():
            own = (
                _weight(one.result, one["value"])
                for one in with_inner_ops(op)
                if one.kind == "constant" and one.result.rank
            )
            self._read[op] = frozenset(own).union(*(self._read[one] for one in sources if one in flow.copied))

    def is_folded(self, op: Op) -> bool:
        """Return whether the op runs while the weights are written, and so on no target."""
        return self._twins[op].graph is None

    def read_by(self, ops: Iterable[Op]) -> set[Weight]:
        """Return all the weights that a part with these ops holds, scalars aside."""
        held = (self._returned.get(op, ()) if self.is_folded(op) else self._read[self._twins[op]] for op in ops)
        return {weight for weights in held for weight in weights}


def _weight(value: Value, constant: Constant) -> Weight:
    # Codes of 4 bits are held as int8 until they are written.
    is_packed = all(isinstance(user, Op) and user.attributes.get("bits") == 4 for user in value.users)
    return Weight(constant, (constant.nbytes + 1) // 2 if is_packed and value.dtype == torch.int8 else constant.nbytes)
