"""Checks that a module is well formed: order, use lists, types, sizes, origins and the wiring of parts."""

from tracemark.errors import IRError
from tracemark.ir.attributes import symbols_in
from tracemark.ir.dims import Symbol
from tracemark.ir.graph import Graph, Op, User, Value, infer_types
from tracemark.ir.module import EntryPoint, Module, tensor_spec
from tracemark.ir.types import TensorType
from tracemark.signatures.validation import fits_state, wiring_fault


def verify(module: Module) -> None:
    for entry in module.entry_points.values():
        try:
            _verify_interface(module, entry)
            _verify_graph(entry.graph, set(), set())
        except IRError as error:
            raise IRError(f"in entry point {entry.name!r}: {error}") from None
    if module.routes:
        parts = {name: entry.signature() for name, entry in module.entry_points.items()}
        states = [tensor_spec(name, initial.type) for name, initial in module.states.items()]
        for route in module.routes.values():
            if fault := wiring_fault(route, parts, states):
                raise IRError(fault)


def _verify_interface(module: Module, entry: EntryPoint) -> None:
    inputs = {argument.name: argument.type for argument in entry.graph.arguments}
    names = [*entry.input_names, *entry.output_names]
    if not all(names) or len(set(names)) < len(names):
        raise IRError("every input and output needs a name of its own")
    if len(entry.outputs) != len(entry.graph.results):
        raise IRError(f"{len(entry.outputs)} outputs are named, but the graph has {len(entry.graph.results)}")
    for output, result in zip(entry.outputs, entry.graph.results, strict=True):
        if output.updates in module.states:
            _verify_state(module, output.updates, result.type)
        elif output.updates and (output.updates not in inputs or inputs[output.updates].conflicts_with(result.type)):
            raise IRError(f"output {output.name!r} updates no input of its type")
    for name in inputs.keys() & module.states.keys():
        _verify_state(module, name, inputs[name])


def _verify_state(module: Module, name: str, type: TensorType) -> None:
    if not fits_state(tensor_spec(name, type), tensor_spec(name, module.states[name].type)):
        raise IRError(f"state {name!r} differs in type from its initial value")


def _verify_graph(graph: Graph, visible: set[Value], known_sizes: set[Symbol]) -> None:
    """Verify a graph. It adds its definitions to the two sets and removes them after, so regions need no copies."""
    defined = list(graph.arguments)
    bound = {size for argument in graph.arguments for size in symbols_in(argument.type)} - known_sizes
    visible.update(defined)
    known_sizes |= bound
    for op in graph:
        try:
            _verify_operands(op, visible)
            for region in op.regions:
                _verify_graph(region, visible, known_sizes)
            if binds := op.binds:
                bound |= set(binds) - known_sizes
                known_sizes.update(binds)
            _verify_op(op, known_sizes)
        except IRError as error:
            raise IRError(f"{op}: {error}") from None
        visible.update(op.results)
        defined += op.results
    _verify_operands(graph.end, visible)
    visible.difference_update(defined)
    known_sizes -= bound


def _verify_op(op: Op, known_sizes: set[Symbol]) -> None:
    """Verify an op. Most passes change few ops, so origins and types are checked again only after a change."""
    state = op.lineage, op.attributes, *[value.type for value in op.operands + op.results]
    if op.verified is None or op.verified[0] != state or op.regions:
        _verify_origins(op)
        _verify_types(op)
        op.verified = state, tuple(set(op.dims()))
    for dim in op.verified[1]:
        if not dim.symbols <= known_sizes:
            raise IRError(f"nothing before it gives a value to the size {min(map(str, dim.symbols - known_sizes))}")


def _verify_operands(user: User, visible: set[Value]) -> None:
    for operand in user.operands:
        if operand not in visible:
            raise IRError(f"{operand} is read before it is defined")
        if user not in operand.users:
            raise IRError(f"{operand} does not list this reader")


def _verify_origins(op: Op) -> None:
    if not op.origins:
        raise IRError("it has no origin")
    for origin in op.origins:
        if not (origin.torch_op and origin.fx_node):
            raise IRError("an origin names no torch op or no FX node")
        if origin.call_stack and not (origin.call_stack[0].file_name and origin.call_stack[0].line > 0):
            raise IRError("an origin has a placeholder for a location")


def _verify_types(op: Op) -> None:
    stored = tuple([result.type for result in op.results])
    inferred = infer_types(op.definition, op.operands, op.attributes, op.regions)
    if stored != inferred and (len(stored) != len(inferred) or any(map(TensorType.conflicts_with, stored, inferred))):
        raise IRError(f"its results are typed {stored}, but its operands give {inferred}")
