"""Makes an `ExportedProgram` of a finished trace."""

from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymBoolArgument,
    SymFloatArgument,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import Node

from tracemark.converter.capture.examples import Examples
from tracemark.converter.capture.tracing.inputs import Lifted, argument_names
from tracemark.converter.capture.tracing.layouts import SYMBOLIC
from tracemark.converter.capture.tracing.tracer import Tracer
from tracemark.converter.fx.torch_private import (
    PythonPrinter,
    TrainingIRVerifier,
    TreeSpec,
    ValueRanges,
    free_unbacked_symbols,
    is_on_inputs,
    tree_flatten,
)
from tracemark.converter.shapes.conditions import CONDITIONS_KEY

_ARGUMENTS: dict[type, Any] = {
    Tensor: TensorArgument,
    torch.SymInt: SymIntArgument,
    torch.SymFloat: SymFloatArgument,
    torch.SymBool: SymBoolArgument,
}


def end_graph(tracer: Tracer, returned: Any) -> TreeSpec:
    """Give the graph its output, and return the structure of what `forward` returned."""
    leaves, structure = tree_flatten(returned)
    for leaf in leaves:
        if not isinstance(leaf, (Tensor, *SYMBOLIC, bool, int, float, str, type(None))):
            raise NotImplementedError(
                f"it returns a {type(leaf).__name__}, which a graph cannot. Return the tensors in it instead, or "
                "register a dataclass with torch.export.register_dataclass"
            )
    tracer.note_use(leaves)
    tracer.builder.region.graph.output(tuple(tracer.builder.operand(leaf, {}) for leaf in leaves))
    return structure


def assemble(tracer: Tracer, module: nn.Module, examples: Examples, out_spec: TreeSpec) -> ExportedProgram:
    """Return the program of a trace whose graph has ended."""
    root, lifted = tracer.builder.region, tracer.inputs.lifted
    inputs = [
        InputSpec(one.kind, _argument(node), one.name, one.is_persistent if one.kind is InputKind.BUFFER else None)
        for node, one in lifted.items()
    ]
    inputs += [InputSpec(InputKind.USER_INPUT, _argument(node), None) for node in tracer.inputs.arguments]
    results: Any = root.graph.output_node().args[0]
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, _argument(result), None) for result in results]
    for node, one in lifted.items():
        node.meta["val"].requires_grad = one.tensor.requires_grad

    call = examples.args, examples.kwargs
    entries = [ModuleCallEntry(path) for path, _ in module.named_modules(remove_duplicate=False)]
    entries[0].signature = ModuleCallSignature([], [], tree_flatten(call)[1], out_spec, argument_names(examples))
    program = ExportedProgram(
        root=root.bodies,
        graph=root.graph,
        graph_signature=ExportGraphSignature(inputs, outputs),
        state_dict={one.name: _as_stored(one) for one in lifted.values() if _is_saved(one)},
        range_constraints=dict(_ranges(tracer)),
        module_call_graph=entries,
        example_inputs=call,
        constants={one.name: one.tensor for one in lifted.values() if not _is_saved(one)},
        verifiers=[TrainingIRVerifier],
    )
    program.graph_module.meta["custom"] = {CONDITIONS_KEY: dict(_unlisted_guards(tracer))}
    return program


def _argument(value: Any) -> Any:
    if not isinstance(value, Node):
        return ConstantArgument("", value)
    held = value.meta["val"]
    kind = next((argument for type, argument in _ARGUMENTS.items() if isinstance(held, type)), None)
    return kind(value.name) if kind else ConstantArgument(value.name, held)


def _is_saved(lifted: Lifted) -> bool:
    return lifted.kind is not InputKind.CONSTANT_TENSOR and lifted.is_persistent


def _as_stored(lifted: Lifted) -> Tensor:
    is_part_of_one = lifted.kind is InputKind.PARAMETER and not isinstance(lifted.tensor, nn.Parameter)
    return nn.Parameter(lifted.tensor, requires_grad=False) if is_part_of_one else lifted.tensor


def _ranges(tracer: Tracer) -> Iterator[tuple[sympy.Expr, ValueRanges[Any]]]:
    known = tracer.assumptions
    for value in (node.meta["val"] for node in tracer.inputs.arguments):
        for size in value.shape if isinstance(value, Tensor) else [value]:
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                yield from ((one, known.bound_sympy(one)) for one in (size.node.expr, *size.node.expr.free_symbols))
    conditions = (one.expr for group in known.deferred_runtime_asserts.values() for one in group)
    related = {symbol for one in conditions if len(one.free_symbols) > 1 for symbol in one.free_symbols}
    for symbol, bounds in known.var_to_range.items():
        if free_unbacked_symbols(symbol):
            # A bound that follows from another size may owe something to tracing, which takes every size to be 2.
            is_inherited = symbol in related and bounds.is_int and bounds.lower > 0
            yield symbol, ValueRanges(sympy.Integer(0), bounds.upper) if is_inherited else bounds


def _unlisted_guards(tracer: Tracer) -> Iterator[tuple[str, str]]:
    """Yield the guards that a program leaves out: those on a `Dim` that no axis is, but some are derived from."""
    for guard in tracer.assumptions.guards:
        if not is_on_inputs(tracer.assumptions, guard.expr):
            yield PythonPrinter().doprint(guard.expr), "the export relies on it"
