"""Joins each event of a run to its node in the optimised graph, which gives names to the tensors that it had."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tracemark.debugging.kernels.matching import Kernel
from tracemark.debugging.profiling.kernel_events import KernelEvent, TensorType
from tracemark.formats.onnx.graph import Node, OnnxGraph


@dataclass(frozen=True, slots=True)
class Call:
    """One call of a kernel, with the type that each of the node's inputs and outputs had in it."""

    kernel: Kernel
    graph: OnnxGraph
    node: Node
    operands: tuple[TensorType, ...]
    results: tuple[TensorType, ...]

    @property
    def types(self) -> dict[str, TensorType]:
        return dict(zip(self.node.inputs + self.node.outputs, self.operands + self.results, strict=True))


def call_of(event: KernelEvent, kernels: Mapping[str, Kernel]) -> Call | None:
    """Return None if the event's node is unknown, or the engine did not record a type for each of its tensors."""
    kernel = kernels[event.name]
    if kernel.graph is None or not kernel.outputs:
        return None
    node = kernel.graph.producers[kernel.outputs[0]]
    operands = tuple(_with_packed_weights(node, kernel.graph, event.operands))
    is_whole = (len(operands), len(event.results)) == (len(node.inputs), len(node.outputs))
    return Call(kernel, kernel.graph, node, operands, event.results) if is_whole else None


def _with_packed_weights(node: Node, graph: OnnxGraph, recorded: Sequence[TensorType]) -> Iterator[TensorType]:
    """Yield the type of each operand. ONNX Runtime leaves out the weights that a kernel packed when it was loaded."""
    pending, absent = deque(recorded), len(node.inputs) - len(recorded)
    for name in node.inputs:
        weight = TensorType.of_weight(graph.types[name]) if absent > 0 and name in graph.initializers else None
        if weight and (not pending or pending[0] != weight):
            absent -= 1
            yield weight
        elif pending:
            yield pending.popleft()
