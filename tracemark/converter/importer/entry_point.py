"""Imports one exported program as an entry point, without retracing it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import Node

from tracemark.converter.capture.examples import has_merged_inputs
from tracemark.converter.capture.frozen_state import set_up_tensors
from tracemark.converter.capture.meta_weights import program_tensors
from tracemark.converter.fx.block_masks import block_nodes
from tracemark.converter.fx.graphs import (
    UniqueNames,
    graphs_of,
    output_paths,
    placeholders,
    user_inputs,
    without_transforms,
)
from tracemark.converter.importer.aliasing import Reference
from tracemark.converter.importer.dispatch import dispatch
from tracemark.converter.importer.lowering import ImportContext, Lowering, LoweringBuilder
from tracemark.converter.importer.origins import OriginReader
from tracemark.converter.importer.program_walker import ProgramWalker
from tracemark.converter.importer.promotion import as_tensor, scalar_dtype
from tracemark.converter.importer.signs.proof import refusals_for_signs
from tracemark.converter.importer.walker import read
from tracemark.converter.shapes.carried_sizes import carried_sizes
from tracemark.converter.shapes.conditions import input_shape, read_sizes
from tracemark.converter.shapes.input_sizes import DataRanges
from tracemark.converter.shapes.narrowing import narrowing_report
from tracemark.debuginfo.locations import Origin, Refusal
from tracemark.debuginfo.source_files import SourceFile
from tracemark.errors import ConversionError, warn
from tracemark.ir import Dim, EntryPoint, Graph, Output, Symbol, TensorType, Value, dims
from tracemark.ir.attributes import symbols_in
from tracemark.ir.constants import Constant, Stored, holds_data, memory_key
from tracemark.ir.ops.creation import INDEX_SCALAR
from tracemark.ir.refusals import Unsupported, refusal_error, with_source_lines

_LIFTED_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


@dataclass(frozen=True, slots=True)
class Request:
    """A program to import, with the names that the user chose for it."""

    program: ExportedProgram
    name: str
    input_names: Sequence[str] | None
    output_names: Sequence[str] | None
    state_names: Sequence[str] | Mapping[str, str] | None


@dataclass(slots=True)
class LiftedTensor:
    """A parameter, buffer or constant of the program."""

    name: str
    tensor: torch.Tensor
    """The program's own tensor, which tells what is shared. Its data, if it has any, may not be what is converted."""
    constant: Constant
    initial: Value
    final: Value | None = None
    """Its value when the program ends, if the program writes to it."""
    state: str | None = None
    """The name of the state that it has become."""


@dataclass(frozen=True, slots=True)
class Imported:
    """An imported entry point, with what is needed to declare its state and to report the ops that were refused."""

    request: Request
    entry: EntryPoint
    lifted: list[LiftedTensor]
    names: UniqueNames
    refusals: list[Refusal]
    sources: Mapping[str, SourceFile]


def import_program(request: Request, table: Mapping[object, Lowering], bound: Mapping[str, Constant]) -> Imported:
    """Import a program with a table of lowerings. The `bound` constants replace its own tensors of those names."""
    if has_merged_inputs(request.program):
        raise ConversionError(
            "one tensor was the example for several inputs, or is also the module's own, so the export confuses them; "
            "give each input its own tensor, or use tracemark.export"
        )
    return _Importer(request, table, bound).run()


class _Importer:
    def __init__(self, request: Request, table: Mapping[object, Lowering], bound: Mapping[str, Constant]) -> None:
        self.request, self.program = request, without_transforms(request.program)
        self.tensors, self.bound = program_tensors(self.program), bound
        states = request.state_names
        chosen_states = states.values() if isinstance(states, Mapping) else states
        self.names = UniqueNames(request.input_names, request.output_names, chosen_states)
        self.user_inputs = user_inputs(self.program)
        kept = [one for one in self.user_inputs if not one.is_baked_in]
        chosen = self.names.choose("input_names", request.input_names, [one.path for one in kept])
        self.input_names = {one.node: name for one, name in zip(kept, chosen, strict=True)}
        accepted = read_sizes(self.program, self.user_inputs, self.input_names)
        self.sizes, traced, conditions = accepted.reader, accepted.as_traced, accepted.conditions
        carried = carried_sizes(self.program)
        self.carried = frozenset(one.name for name, one in accepted.by_torch_name.items() if name in carried)
        size_names = UniqueNames(symbol.name for symbol in traced)
        self.ranges = DataRanges(self.program)
        self.context = ImportContext(Graph(), dispatch, table, traced, self.ranges.of, size_names, conditions)
        self.b = LoweringBuilder(self.context)
        self.origins = OriginReader(self.program.graph_module)
        self.lifted: dict[object, tuple[LiftedTensor, Reference]] = {}
        self.given_sizes: set[Symbol] = set()

    def run(self) -> Imported:
        inputs = {node: self._input(spec, node) for node, spec in placeholders(self.program).items()}
        walker = ProgramWalker(self.origins, self.sizes, self.ranges.waived | block_nodes(graphs_of(self.program)))
        results = walker.run(self.b, self.program.graph_module, list(inputs.values()))
        outputs: list[Output] = []
        if not walker.refusals:
            try:
                outputs = self._outputs(results, inputs)
            except Unsupported as error:
                walker.refusals.append(Refusal(self.b.origins[-1], str(error)))
        written = [one.final for one, _ in self.lifted.values() if one.final]
        graph = self.context.graph
        walker.refusals += refusals_for_signs(graph, self.context.signs, [*graph.results, *written])
        self._warn()
        conditions = list(self.context.conditions.values())
        carried = self.carried - self.context.layout_sizes
        entry = EntryPoint(self.request.name, self.context.graph, outputs, conditions, carried)
        lifted = [one for one, _ in self.lifted.values()]
        sources = self.origins.sources.files()
        return Imported(self.request, entry, lifted, self.names, with_source_lines(walker.refusals, sources), sources)

    def _input(self, spec: InputSpec, node: Node) -> Any:
        example = node.meta.get("val")
        if spec.kind in _LIFTED_KINDS:
            return self._lifted_tensor(str(spec.target), node)
        if spec.kind == InputKind.TOKEN:
            self.b.origins = (self.origins(node),)
            return Reference(self.b.constant(torch.empty(0, device="cpu")))
        if spec.kind == InputKind.USER_INPUT and node not in self.input_names:
            return getattr(spec.arg, "value", None)
        if isinstance(example, torch.Tensor) and spec.kind == InputKind.USER_INPUT and example.layout == torch.strided:
            type = TensorType(example.dtype, input_shape(self.sizes, example))
            self.given_sizes.update(symbols_in(type))
            return Reference(self.context.graph.add_argument(type, self.input_names[node]))
        if isinstance(example, torch.SymInt | int):
            return self._int_input(node, example)
        advice = "; give a sparse tensor's indices and values as two inputs, and build it in forward"
        problem = f"the input {node.name!r} is neither a dense tensor, an int nor a constant"
        refusal = Refusal(self.origins(next(iter(node.users), node)), problem + advice * torch.is_tensor(example))
        raise refusal_error([refusal], self.origins.sources.files())

    def _int_input(self, node: Node, example: torch.SymInt | int) -> Dim:
        argument = self.context.graph.add_argument(INDEX_SCALAR, self.input_names[node])
        size = self.sizes.size(example)
        assert size is not None
        self.b.origins = (self.origins(node),)
        if isinstance(symbol := dims.as_atom(size), Symbol) and symbol not in self.given_sizes:
            self.given_sizes.add(symbol)
            self.b.bind_size(argument, binds=(size,))
        else:
            self.b.require(self.b.equal(argument, size), message=f"expected the input {argument.name} to equal {size}")
        return size

    def _lifted_tensor(self, name: str, node: Node) -> Reference | None:
        tensor = self.tensors.get(name)
        if isinstance(tensor, torch.Tensor) and tensor.layout != torch.strided:
            # Capture has given every operator that can take it its indices and values instead.
            if node.users:
                reason = f"it takes the sparse {name!r}; use tracemark.export, which converts products, or `to_dense()`"
                refusals = [Refusal(self.origins(user), reason) for user in node.users]
                raise refusal_error(refusals, self.origins.sources.files())
            return None
        if not isinstance(tensor, torch.Tensor):
            raise ConversionError(f"the weight {name!r} holds no dense data; load the model's weights before exporting")
        if not holds_data(tensor) and name not in self.bound:
            # Binding has made sure that nothing uses it.
            return None
        # Tied weights are one tensor under several names.
        key = memory_key(tensor) if tensor.numel() else name
        if key not in self.lifted:
            self.b.origins = (self.origins(node),)
            constant = self.bound.get(name) or Stored(tensor, name)
            value = self.b.constant(constant)
            self.lifted[key] = LiftedTensor(name, tensor, constant, value), Reference(value)
        return self.lifted[key][1]

    def _outputs(self, results: Sequence[Any], inputs: Mapping[Node, Any]) -> list[Output]:
        signature, end = self.program.graph_signature, self.program.graph.output_node()
        sources: Any = end.args[0]
        paths, returned, updates = iter(output_paths(self.program)), [], []
        for spec, source, result in zip(signature.output_specs, sources, results, strict=True):
            self.b.origins = (self.origins(source if isinstance(source, Node) else end),)
            if spec.kind == OutputKind.USER_OUTPUT:
                path = next(paths)
                if result is not None:
                    returned.append((path, self._output_tensor(read(self.b, result)), self.b.origins[0]))
            elif spec.kind != OutputKind.TOKEN:
                updates.append((spec.target, read(self.b, result)))
        # A program that has been made functional returns its writes instead of doing them.
        input_names = (spec.target or spec.arg.name for spec in signature.input_specs)
        targets = dict(zip(input_names, inputs.values(), strict=True))
        for target, value in updates:
            reference = targets[str(target)]
            reference.write(self.b, self.b.cast(value, reference.read(self.b).dtype))

        names = self.names.choose("output_names", self.request.output_names, [path for path, _, _ in returned])
        outputs = [Output(name, origin) for name, (_, _, origin) in zip(names, returned, strict=True)]
        values = [value for _, value, _ in returned]
        for node, name in self.input_names.items():
            if isinstance(reference := inputs[node], Reference) and reference.was_written:
                values.append(reference.read(self.b))
                outputs.append(update_output(self.names, name, values[-1], self.origins(node)))
        set_up = set_up_tensors(self.program)
        for lifted, reference in self.lifted.values():
            lifted.final = reference.read(self.b) if reference.was_written and lifted.name not in set_up else None
        self.context.graph.set_results(values)
        return outputs

    def _output_tensor(self, result: Any) -> Value:
        if isinstance(result, str):
            raise Unsupported("the model returns a string, which is not a tensor")
        return result if isinstance(result, Value) else as_tensor(self.b, result, scalar_dtype(result))

    def _warn(self) -> None:
        narrowed = narrowing_report(self.program, self.context.traced_sizes, self.context.conditions.values())
        for message in (*self.context.warnings.values(), *narrowed):
            warn(message)
        if not self.origins(self.program.graph.output_node()).call_stack:
            warn("the program carries no stack traces, so its ops are traced only to their FX nodes")


def update_output(names: UniqueNames, updated: str, value: Value, fallback: Origin) -> Output:
    """Make the output that gives the next value of a state or of a written input."""
    return Output(names.unique(f"{updated}_updated"), value.op.origins[-1] if value.op else fallback, updated)
