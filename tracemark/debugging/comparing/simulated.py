"""Makes the IR interpreter a subject: the model is converted as an artifact was, and each op has its true precision."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from tracemark.converter.fx.arrays import to_array, to_tensor
from tracemark.converter.program import Program
from tracemark.debugging.attribution import fx_values, records_by_step
from tracemark.debugging.probing.subject import Execution, Role, Tensor
from tracemark.debuginfo.records import OperationRecord, metadata_entries
from tracemark.errors import UsageError
from tracemark.formats.artifact import Artifact
from tracemark.ir import Op, Value, interpreter
from tracemark.passes.heads import with_heads_inlined
from tracemark.passes.precision.plan import Plan, decode_plan
from tracemark.passes.precision.simulation import Simulation
from tracemark.signatures.signature import Route
from tracemark.support.arrays import Array


class SimulatedSubject:
    def __init__(
        self, convert: Callable[..., Program], artifact: Artifact, route: Route, inputs: Mapping[str, Array]
    ) -> None:
        self.signature, self.table, self.inputs = route.signature, artifact.table, inputs
        stored = artifact.table.precision_plan
        plan = Plan(decode_plan(stored, f"the plan in {artifact.path}")) if stored else None
        self._graph = with_heads_inlined(convert(precision=plan)._module).entry_points[route.signature.name].graph
        counts = len(self._graph.arguments), len(self._graph.results)
        if counts != (len(route.signature.inputs), len(route.signature.outputs)):
            raise UsageError(f"the model has other states than {artifact.path}; give the Converter that made it")
        self._states = {state.spec.name for state in artifact.states}
        self._nodes = _Nodes(artifact, route)
        self._records = {op: self._nodes.standing_for(op) for op in self._graph if op.kind != "constant"}
        self.operations: Sequence[OperationRecord] = [record for _, record in self._records.values()]

    def _arguments(self) -> list[torch.Tensor]:
        return [to_tensor(self.inputs[spec.name]) for spec in self.signature.inputs]

    def executions(self) -> Iterator[Execution]:
        tensors: dict[Value, Tensor] = {}
        for argument, spec in zip(self._graph.arguments, self.signature.inputs, strict=True):
            role = Role.STATE if spec.name in self._states else Role.INPUT
            tensors[argument] = Tensor(spec.name, self.inputs[spec.name], role)
        outputs = list(zip(self.signature.outputs, self._graph.results, strict=True))
        spent = interpreter.last_reads(self._graph)
        for op, results in interpreter.steps(self._graph, self._arguments(), Simulation()):
            for value, result in zip(op.results, results, strict=True):
                name, role = (op["value"].name, Role.WEIGHT) if value.constant else (op.kind, Role.RESULT)
                delivers = tuple(spec.name for spec, end in outputs if end is value and role is Role.RESULT)
                tensors[value] = Tensor(name, to_array(result), role, delivers)
            if op in self._records:
                operands = tuple(tensors[value] for value in op.reads() if value in tensors)
                yield Execution(*self._records[op], operands, tuple(tensors[value] for value in op.results))
            for value in spent.get(op, ()):
                tensors.pop(value, None)
        # An input or a constant that is returned as it is has no op of its own.
        for spec, value in outputs:
            if value.op not in self._records:
                source = tensors[value]
                copy = Tensor(spec.name, source.array, Role.RESULT, (spec.name,))
                yield Execution(*self._nodes.copying_to(spec.name), (source,), (copy,))

    def outputs(self) -> Mapping[str, Array]:
        results = interpreter.run(self._graph, self._arguments(), Simulation())
        return {spec.name: to_array(result) for spec, result in zip(self.signature.outputs, results, strict=True)}


class _Nodes:
    """Finds the artifact's node to report an IR op under: one that holds the same value, or else has its origin."""

    def __init__(self, artifact: Artifact, route: Route) -> None:
        steps = zip(route.steps, records_by_step(artifact, route), strict=True)
        nodes = [(step.part, node) for step, operations in steps for node in operations]
        self._last = nodes[-1]
        self._by_output = {name: (part, node) for part, node in nodes for name in node.outputs}
        self._by_value = {label: (part, node) for part, node in nodes for held in fx_values(node) for label in held}
        self._by_origin = {origin.fx_node: (part, node) for part, node in nodes for origin in node.origins}

    def copying_to(self, output: str) -> tuple[str, OperationRecord]:
        part, node = self._by_output.get(output, self._last)
        metadata = metadata_entries({"fx_values": [()]})
        return part, OperationRecord(node.op_id, node.name, "Identity", (output,), node.origins, metadata)

    def standing_for(self, op: Op) -> tuple[str, OperationRecord]:
        holds = [value.holds for value in op.results]
        same = (self._by_value[label] for labels in holds for label in labels if label in self._by_value)
        part, node = next(same, self._by_origin.get(op.origins[-1].fx_node, self._last))
        metadata = metadata_entries({**dict(op.notes), "fx_values": holds})
        return part, OperationRecord(node.op_id, node.name, op.kind, (op.kind,) * len(holds), op.origins, metadata)
