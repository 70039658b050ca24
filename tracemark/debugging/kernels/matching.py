"""Finds which ops each kernel of ONNX Runtime's optimised graph replaced."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tracemark.debugging.attribution import Cost, cost
from tracemark.debugging.kernels.correspondence import SHAPE_READERS, Correspondence
from tracemark.debuginfo.records import DebugInfoRecord, OperationRecord
from tracemark.formats.onnx.graph import Node, OnnxGraph

RENUMBERED = "ReorderOutput"
"""ONNX Runtime numbers the kernels of this kind in another order in each session."""

_Step = Callable[[Node], list[Node]]


@dataclass(frozen=True, slots=True)
class Kernel:
    name: str
    kind: str
    operations: tuple[OperationRecord, ...]
    """The ops whose work the kernel does, or for which it was inserted."""
    folded: tuple[OperationRecord, ...] = ()
    """The ops that made its constant operands and were folded away."""
    is_inserted: bool = False
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    graph: OnnxGraph | None = field(default=None, compare=False, repr=False)
    """The optimised graph that it is a node of, unless it is known only by a name in a profile."""


def match_kernels(record: DebugInfoRecord, original: OnnxGraph, optimized: OnnxGraph) -> list[Kernel]:
    """Return the kernels, each with its ops, in the order of the optimised graph."""
    cutter = _Cutter(original, optimized)
    by_result = {name: op for op in record.operations for name in op.outputs}

    def records(nodes: Iterable[Node]) -> tuple[OperationRecord, ...]:
        found = {op.op_id: op for node in nodes for name in node.outputs if (op := by_result.get(name))}
        return tuple(found[op_id] for op_id in sorted(found))

    def describe(kernel: Node) -> Kernel:
        work, folded = cutter.work[kernel], cutter.folded[kernel]
        operations, tensors = records(work or cutter.served(kernel)), (kernel.inputs, kernel.outputs)
        return Kernel(kernel.name, kernel.kind, operations, records(folded), not work, *tensors, optimized)

    return list(map(describe, optimized.nodes))


class _Cutter:
    """Cuts the original graph at each tensor that a kernel still computes. The piece above a result is its kernel's."""

    def __init__(self, original: OnnxGraph, optimized: OnnxGraph) -> None:
        self._original, self._optimized = original, optimized
        self._correspondence = Correspondence(original, optimized)
        self._computed = self._correspondence.held_by(optimized.producers)
        self._equals = _equal_nodes(original)
        self.work: dict[Node, set[Node]] = {}
        self.folded: dict[Node, set[Node]] = {}
        for kernel in optimized.nodes:
            self._cut(kernel)
        self._give_back_transposes(self._upstream)
        self._give_back_transposes(self._downstream)
        self._add_merged()

    def served(self, kernel: Node) -> set[Node]:
        """Return what an inserted kernel is for: the maker of an original tensor it restores, or else its readers."""
        restores = kernel.kind == "ReorderOutput" or any(name in self._original.producers for name in kernel.outputs)
        first, second = (self._upstream, self._downstream) if restores else (self._downstream, self._upstream)
        return self._nearest_work(kernel, first) or self._nearest_work(kernel, second)

    def _cut(self, kernel: Node) -> None:
        held_by = self._correspondence.held_by
        roots = self._original.writers(*held_by(kernel.outputs) - held_by(kernel.inputs))
        piece, pending = set(roots), list(roots)
        while pending:
            node = pending.pop()
            if node.kind not in SHAPE_READERS or node in roots:
                above = {one for one in self._original.writers(*node.inputs) if not self._still_runs(one)} - piece
                piece |= above
                pending.extend(above)
        constants = self._correspondence.constants
        self.folded[kernel] = {node for node in piece if constants.issuperset(node.outputs)}.difference(roots)
        self.work[kernel] = piece - self.folded[kernel]

    def _still_runs(self, node: Node) -> bool:
        return any(name in self._computed for equal in self._equals[node] for name in equal.outputs)

    def _give_back_transposes(self, step: _Step) -> None:
        """Give a Transpose that was pushed past other ops its original node, which lies in their pieces."""

        def is_passed(kernel: Node) -> bool:
            is_renamed = not any(name in self._original.producers for name in kernel.outputs)
            return is_renamed and kernel.kind != "Transpose" and cost(kernel.kind) < Cost.PRODUCT

        for kernel in [one for one, work in self.work.items() if one.kind == "Transpose" and not work]:
            for passed in filter(is_passed, _reached(kernel, step, is_passed)):
                moved = {node for node in self.work[passed] if node.kind == "Transpose"}
                self.work[passed] -= moved
                self.work[kernel] |= moved

    def _add_merged(self) -> None:
        placed = {node for pieces in (self.work, self.folded) for piece in pieces.values() for node in piece}
        for piece in (*self.work.values(), *self.folded.values()):
            piece |= {equal for node in piece for equal in self._equals[node] if equal not in placed}

    def _nearest_work(self, kernel: Node, step: _Step) -> set[Node]:
        return {node for one in _reached(kernel, step, lambda one: not self.work[one]) for node in self.work[one]}

    def _upstream(self, kernel: Node) -> list[Node]:
        return self._optimized.writers(*kernel.inputs)

    def _downstream(self, kernel: Node) -> list[Node]:
        return self._optimized.readers(*kernel.outputs)


def _reached(start: Node, step: _Step, goes_on: Callable[[Node], bool]) -> set[Node]:
    seen: set[Node] = set()
    pending = [start]
    while pending:
        found = set(step(pending.pop())) - seen
        seen |= found
        pending.extend(filter(goes_on, found))
    return seen


def _equal_nodes(graph: OnnxGraph) -> dict[Node, list[Node]]:
    """Return, for each node, all those that compute the same. ONNX Runtime keeps one of them."""
    numbers: dict[object, int] = {}
    values: dict[str, object] = dict(graph.initializers)
    groups: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        key = node.kind, node.attributes, len(node.outputs), *(values.get(name, name) for name in node.inputs)
        number = numbers.setdefault(key, len(numbers))
        values.update((name, (number, position)) for position, name in enumerate(node.outputs))
        groups[number].append(node)
    return {node: group for group in groups.values() for node in group}
