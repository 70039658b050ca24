"""Keeps each part's weights within a budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from tracemark.errors import UsageError
from tracemark.ir import Module, Op, Rewriter
from tracemark.passes.partitioning.tags import Flow, Strategy, Tag, Tags, values_read
from tracemark.passes.partitioning.weights import StoredWeights, Weight, total_bytes


@dataclass(frozen=True)
class BySize(Strategy):
    """A strategy that cuts the model into as few parts as keep each one's weights within `max_bytes`."""

    max_bytes: int
    """The most bytes of weights in a part, counted as they will be stored, so at their assigned precision."""

    def __post_init__(self) -> None:
        if isinstance(self.max_bytes, bool) or not isinstance(self.max_bytes, int) or self.max_bytes < 1:
            raise UsageError(f"max_bytes must be a positive int, not {self.max_bytes!r}")

    def _tag(self, module: Module, rewriter: Rewriter) -> Tags:
        stored = StoredWeights(module)
        tags: Tags = {}
        for graph in module.graphs():
            ops = Flow(graph).placed
            weights = [stored.read_by([op]) for op in ops]
            for op, read in zip(ops, weights, strict=True):
                self._check_fits(op, read)
            start = 0
            for number, end in enumerate(self._ends(weights, _crossings(ops))):
                tags |= dict.fromkeys(ops[start:end], Tag(number=number))
                start = end
        return tags

    def _check_fits(self, op: Op, weights: set[Weight]) -> None:
        if total_bytes(weights) > self.max_bytes:
            names = ", ".join(sorted({weight.constant.name for weight in weights} - {""}))
            raise UsageError(
                f"no part can keep to {self.max_bytes:,} bytes: the one op at {op.origins[-1]} "
                f"reads {total_bytes(weights):,} bytes of weights" + (f" ({names})" if names else "")
            )

    def _ends(self, weights: list[set[Weight]], crossings: list[int]) -> list[int]:
        """Return where each part ends. There are as few as can be, and each ends where the fewest tensors cross."""
        # Filling parts from the back gives the earliest place at which each can end.
        earliest = [len(weights)]
        while earliest[-1]:
            earliest.append(earliest[-1] - self._fitting(weights[: earliest[-1]][::-1]))
        ends = [0]
        for first in reversed(earliest[:-1]):
            last = ends[-1] + self._fitting(weights[ends[-1] :])
            ends.append(min(range(last, first - 1, -1), key=crossings.__getitem__))
        return ends[1:]

    def _fitting(self, weights: Sequence[set[Weight]]) -> int:
        """Return how many ops from the front fit in one part."""
        held: set[Weight] = set()
        spare = self.max_bytes
        for count, read in enumerate(weights):
            if (spare := spare - total_bytes(read - held)) < 0:
                return count
            held |= read
        return len(weights)


def _crossings(ops: list[Op]) -> list[int]:
    """Return, for each place between the ops, how many results of earlier ones are read after it."""
    last_read = {value: index for index, op in enumerate(ops) for value in values_read(op)}
    changes = [0] * (len(ops) + 1)
    for index, op in enumerate(ops):
        for result in op.results:
            changes[index + 1] += 1
            changes[last_read.get(result, index) + 1] -= 1
    return list(accumulate(changes))
