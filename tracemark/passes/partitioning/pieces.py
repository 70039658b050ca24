"""Works out what one run of ops needs from outside, and copies it into a graph of its own."""

from collections.abc import Callable, Collection, Iterable, Mapping

from tracemark.debuginfo.locations import Origin, derived_from
from tracemark.ir import Builder, Graph, Op, Symbol, Value
from tracemark.ir.attributes import dims_in, map_dims
from tracemark.passes.partitioning.sizes import AxisNames, SizeSolver, resize
from tracemark.passes.partitioning.tags import Flow, values_read, with_inner_ops


class Piece:
    """A part that is still in the graph it is to be cut from."""

    def __init__(self, flow: Flow, ops: list[Op], placed: set[Op], axis_names: AxisNames) -> None:
        # `placed` has the ops of all pieces. Any other op that this piece reads is copied into it.
        self.own = ops
        self.inputs: set[Value] = set()
        self._flow, self._placed, self._axis_names = flow, placed, axis_names
        self._ops: set[Op] = set()
        self._given_sizes: dict[Symbol, Value] = {}
        self._include(ops)

    def _include(self, ops: Iterable[Op]) -> None:
        pending = list(ops)
        self._ops.update(pending)
        while pending:
            for value in values_read(pending.pop()):
                if value.op is None or (value.op in self._placed and value.op not in self._ops):
                    self.inputs.add(value)
                elif value.op not in self._ops:
                    self._ops.add(value.op)
                    pending.append(value.op)

    def gather_sizes(self, scalar_of: Callable[[Symbol], Value | None], checked: Collection[Symbol] = ()) -> None:
        """Add inputs until the piece knows its own sizes and the `checked` ones. `scalar_of` asks earlier pieces."""
        while missing := self._missing_sizes() or set(checked) - self.solver.known:
            size = min(missing, key=str)
            binder = self._flow.binders.get(size)
            if binder and binder.kind == "bind_size":
                self._include([binder])
            elif scalar := scalar_of(size):
                self.inputs.add(scalar)
                self._given_sizes[size] = scalar
            else:
                self.inputs.add(self._argument_with(size))

    def _missing_sizes(self) -> set[Symbol]:
        given = {*self._given_sizes, *(op.binds[0] for op in self._ops if self._declares_input(op))}
        ops = [inner for op in self._ops for inner in with_inner_ops(op)]
        axes = dims_in(*(value.type for value in self.ordered_inputs()))
        self.solver = SizeSolver(axes, given, {size for op in ops for size in op.binds} - given, self._axis_names)
        return self.solver.missing([*axes, *(dim for op in ops for dim in op.dims())])

    def _declares_input(self, op: Op) -> bool:
        return op.kind == "bind_size" and op.operands[0] in self.inputs

    def _argument_with(self, size: Symbol) -> Value:
        arguments = self._flow.graph.arguments
        return next(one for one in arguments if any(size in self._axis_names(d).symbols for d in dims_in(one.type)))

    def ordered_inputs(self) -> list[Value]:
        graph = self._flow.graph
        values = [*graph.arguments, *(result for op in graph for result in op.results)]
        return [value for value in values if value in self.inputs]

    def give_size(self, size: Symbol) -> Value:
        """Add an op that gives a size which this piece knows, as a 0-d tensor."""
        op = Builder(self._flow.graph, _derived(self.own[-1])).build("size", value=size.dim)
        self.own.append(op)
        self._ops.add(op)
        return op.result

    def extract(self, names: Mapping[Value, str], results: Iterable[Value]) -> Graph:
        graph = Graph()
        copies = {
            value: graph.add_argument(map_dims(value.type, self._axis_names), names[value])
            for value in self.ordered_inputs()
        }
        for size, scalar in self._given_sizes.items():
            Builder(graph, _derived(self.own[0])).bind_size(copies[scalar], binds=(size.dim,))
        ops = [op for op in self._flow.graph if op in self._ops]
        for op in sorted(ops, key=lambda op: not self._declares_input(op)):
            for value in filter(self.inputs.__contains__, values_read(op)):
                # An axis that got a name of its own may have to be tied to the part's other sizes again.
                copies[value] = Builder(graph, _derived(op)).reshape(copies[value], map_dims(value.shape, self.solver))
            twin = op.clone(copies)
            resize(twin, self.solver)
            graph.insert(twin)
        graph.set_results(copies[result] for result in results)
        return graph


def _derived(op: Op) -> tuple[Origin]:
    return (derived_from(op.origins[-1]),)
