"""A whole program: its entry points and the state that they share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from tracemark.debuginfo.locations import Origin
from tracemark.debuginfo.source_files import SourceFile
from tracemark.ir import dims
from tracemark.ir.attributes import map_dims, symbols_in
from tracemark.ir.constants import Constant
from tracemark.ir.dims import Symbol
from tracemark.ir.graph import Graph, Op
from tracemark.ir.matching import producer
from tracemark.ir.types import TensorType, dtype_name
from tracemark.signatures.signature import Condition, Route, Rows, Signature, SizeRange, TensorSpec


@dataclass(frozen=True, slots=True)
class Output:
    """The description of a graph result. `origin` serves a back end that must add a node just to return the value."""

    name: str
    origin: Origin
    updates: str | None = None
    """The input or state whose new value this is."""


@dataclass(slots=True)
class EntryPoint:
    name: str
    graph: Graph
    outputs: list[Output]
    conditions: list[Condition] = field(default_factory=list)
    carried_sizes: frozenset[str] = frozenset()
    """The input sizes that the graph is known to be right for at any value, in their range or not."""
    rows: Rows | None = None

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(argument.name for argument in self.graph.arguments)

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(output.name for output in self.outputs)

    def input_sizes(self) -> dict[Symbol, str | None]:
        """Map each size that the inputs determine to the 0-d input whose value it is, or to None if an axis has it."""
        axes = dict.fromkeys(symbol for argument in self.graph.arguments for symbol in symbols_in(argument.type))
        bindings = (op for op in self.graph if op.kind == "bind_size" and op.operands[0].name)
        return axes | {op.binds[0]: op.operands[0].name for op in bindings}

    def signature(self) -> Signature:
        def end(bound: float) -> int | None:
            return None if math.isinf(bound) else int(bound)

        # Only the runtime itself can ask for more than one position.
        bindings = (op for op in self.graph if op.kind == "bind_size" and producer(op.operands[0], "kept_positions"))
        as_called = partial(dims.substitute, values={op.binds[0]: 1 for op in bindings})
        results = zip(self.outputs, [map_dims(one.type, as_called) for one in self.graph.results], strict=True)
        return Signature(
            self.name,
            tuple(tensor_spec(argument.name, argument.type) for argument in self.graph.arguments),
            tuple(tensor_spec(output.name, type, output.updates) for output, type in results),
            tuple(
                SizeRange(size.name, end(size.lower), end(size.upper), size.example, name)
                for size, name in self.input_sizes().items()
            ),
            tuple(self.conditions),
            self.rows,
        )


@dataclass(frozen=True, slots=True)
class Head:
    """An entry point that runs another, its `base`, and then a `part` that reads that one's inputs and outputs."""

    base: str
    part: EntryPoint
    rows: Rows | None = None


@dataclass(slots=True)
class Module:
    entry_points: dict[str, EntryPoint] = field(default_factory=dict)
    states: dict[str, Constant] = field(default_factory=dict)
    """Initial values, with length 0 on each axis that can vary. An argument with one of these names is that state."""
    sources: dict[str, SourceFile] = field(default_factory=dict)
    routes: dict[str, Route] = field(default_factory=dict)
    """What callers see of a partitioned module, whose entry points are its parts."""
    precision_plan: str = ""
    heads: dict[str, Head] = field(default_factory=dict)
    """Further entry points, which no pass sees until a save joins them to their bases."""

    def clone(self) -> "Module":
        entries = {name: replace(entry, graph=entry.graph.clone()) for name, entry in self.entry_points.items()}
        return replace(self, entry_points=entries, states=dict(self.states), routes=dict(self.routes))

    def all_routes(self) -> dict[str, Route]:
        return self.routes or {name: Route.whole(entry.signature()) for name, entry in self.entry_points.items()}

    def graphs(self) -> list[Graph]:
        return [entry.graph for entry in self.entry_points.values()]

    def walk(self) -> Iterator[Op]:
        """Yield the ops of every entry point, with those inside their regions."""
        return (op for graph in self.graphs() for op in graph.walk())


def tensor_spec(name: str, type: TensorType, updates: str | None = None) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) else str(size) for size in type.shape)
    return TensorSpec(name, dtype_name(type.dtype), shape, updates)


def claim_unique_name(wanted: str, taken: set[str]) -> str:
    """Return `wanted`, with a number after it if that name is taken, and add the result to `taken`."""
    name, number = wanted, 0
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    taken.add(name)
    return name
