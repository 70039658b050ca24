"""Searches for the fewest ops that still show a fault."""

from collections.abc import Callable, Iterable

from tracemark.debugging.cutting.bench import Bench
from tracemark.debugging.cutting.faults import Finding
from tracemark.debugging.cutting.graph import Op
from tracemark.debugging.cutting.regions import recorded_regions
from tracemark.support.terminal import progress

_MOST_VAIN_TRIALS = 100
"""After so many in a row the fault needs most of the ops, and each of them would cost another trial."""


def narrow(bench: Bench, finding: Finding) -> Finding:
    """Return the fault in a cut from which no single op can be removed. If that has regions, look inside them."""
    while True:
        with progress("reducing", len(finding.recording.graph.ops)) as advance:
            finding = _Search(finding, advance).run()
        regions = recorded_regions(bench, finding.recording, finding.fault.needs_running)
        if not (inner := next(filter(None, (finding.fault.locate([one]) for one in regions if one.graph.ops)), None)):
            return finding
        finding = inner


class _Search:
    """Removes runs of ops, which it halves in length until they are single ops.

    A fault that lies in a few neighbouring ops halves the graph in each round, so all the trials together are only a
    few times its size. Later ops are removed first, so of several faults the earliest is kept.
    """

    def __init__(self, start: Finding, advance: Callable[[float], None]) -> None:
        self._start = self._best = start
        self._advance = advance
        self._tried: set[tuple[Op, ...]] = set()
        self._vain_trials = 0

    @property
    def _ops(self) -> tuple[Op, ...]:
        return self._best.recording.graph.ops

    def run(self) -> Finding:
        if tensor := self._start.sighting.tensor:
            self._try(self._start.recording.graph.ancestors(tensor))
        length = len(self._ops)
        while True:
            before = self._ops
            length = (min(length, len(before)) + 1) // 2
            for start in reversed(range(0, len(before), length)):
                self._try(set(self._ops).difference(before[start : start + length]))
                if self._vain_trials == _MOST_VAIN_TRIALS:
                    return self._best
            if length == 1 and self._ops == before:
                return self._best

    def _try(self, ops: Iterable[Op]) -> None:
        cut, fault = self._start.recording.cut(ops), self._start.fault
        if 0 < len(kept := cut.graph.ops) < len(self._ops) and kept not in self._tried:
            self._tried.add(kept)
            self._vain_trials += 1
            if sighting := fault.look(cut):
                self._advance(len(self._ops) - len(kept))
                self._best, self._vain_trials = Finding(fault, cut, sighting), 0
