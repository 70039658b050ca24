"""Defines a *recording*: a graph, with the tensors that its ops gave in one run."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, helper

from tracemark.debugging.cutting.graph import Graph, Op, Value, array_of, value_of
from tracemark.debugging.probing.subject import Execution, Role, Tensor, precision_of
from tracemark.support.arrays import Array
from tracemark.support.differences import EXACT, Precision


@dataclass(frozen=True, slots=True)
class Recording:
    graph: Graph
    values: Mapping[str, Value]
    """The results that were kept, which may include those of a larger graph that this one was cut from."""
    failed: Set[Op] = frozenset()
    """The ops that could not be run. Any values for their results are only stand-ins."""

    def cut(self, ops: Iterable[Op]) -> "Recording":
        return replace(self, graph=self.graph.cut(ops, self.values))

    def value(self, tensor: str) -> Value | None:
        return self.graph.given(tensor) or self.values.get(tensor)

    def repeatable_outputs(self) -> list[str]:
        """Return the outputs for which another run of the graph should give the recorded values."""
        unsure = [name for op in self.graph.ops if op in self.failed or op.is_random for name in op.results]
        spoiled = {*unsure, *(name for op in self.graph.descendants(unsure) for name in op.results)}
        return [name for name in self.graph.outputs if name in self.values and name not in spoiled]

    def dtype(self, tensor: str) -> np.dtype[np.generic]:
        """Return a tensor's dtype, or bool, which says nothing of precision, if it is not known."""
        value, type = self.value(tensor), self.graph.part.types.get(tensor)
        number = value.onnx_dtype if value else type and type.tensor_type.elem_type
        return helper.tensor_dtype_to_np_dtype(number or TensorProto.BOOL)

    def precision(self) -> Precision:
        """Return the narrowest precision of the graph's ops."""
        dtypes = ({self.dtype(name).name for name in (*op.reads, *op.results)} for op in self.graph.ops)
        return max(map(precision_of, (op.record for op in self.graph.ops), dtypes), default=EXACT)


def follow(
    graphs: Sequence[Graph], inputs: Mapping[str, Array], run: Callable[[Graph], Recording]
) -> Iterator[Recording]:
    """Run the parts of an entry point in turn, each on what the earlier ones gave, for as long as they give enough."""
    passed = {name: value_of(array) for name, array in inputs.items()}
    for graph in graphs:
        wanted = {own: name for own, name in graph.links.items() if own not in graph.makers}
        if not passed.keys() >= set(wanted.values()):
            return
        yield (recording := run(replace(graph, inputs={own: passed[name] for own, name in wanted.items()})))
        passed |= {graph.links[own]: recording.values[own] for own in graph.outputs if own in recording.values}


def replay(recordings: Sequence[Recording]) -> Iterator[tuple[Recording, Op, Execution]]:
    """Yield each op of the parts as a `Subject` would. A tensor that was not recorded is a single zero of its dtype."""
    passed: dict[str, Tensor] = {}
    for recording in recordings:
        graph = recording.graph
        live = {own: passed[name] for own, name in graph.links.items() if name in passed}
        exits = {own: graph.links.get(own, own) for own in graph.outputs}
        delivered = {own: (name,) for own, name in exits.items() if own not in graph.passed_on}
        for op in graph.ops:
            # An op may read one tensor twice, and the place of each operand matters.
            names = [*filter(None, op.node.input), *(name for name in op.reads if name not in op.node.input)]
            live |= {name: _tensor(recording, name, delivered) for name in (*names, *op.results) if name not in live}
            operands, results = (tuple(map(live.__getitem__, side)) for side in (names, op.results))
            yield recording, op, Execution(graph.part.name, op.record, operands, results)
            for name in (*op.reads, *op.results):
                if name not in exits and graph.readers.get(name, [op])[-1] is op:
                    del live[name]
        passed |= {name: live[own] for own, name in exits.items() if own in live}


def _tensor(recording: Recording, name: str, delivered: Mapping[str, tuple[str, ...]]) -> Tensor:
    graph, value = recording.graph, recording.value(name)
    array = array_of(value) if value else np.zeros((), recording.dtype(name))
    if name in graph.makers:
        return Tensor(name, array, Role.RESULT, delivered.get(name, ()))
    if name in graph.inputs:
        return Tensor(graph.links.get(name, name), array, Role.INPUT)
    return Tensor(graph.part.hidden.get(name, name), array, Role.WEIGHT)
