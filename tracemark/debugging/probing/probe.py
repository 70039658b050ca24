"""Runs an artifact on ONNX Runtime so that every tensor can be seen, holding only those that are still to be read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx

from tracemark.debugging.attribution import working_kind
from tracemark.debugging.feeding import Inputs, route_inputs
from tracemark.debugging.probing.node_runner import NodeRunner, lean_settings, reads
from tracemark.debugging.probing.subject import Execution, OperationFailed, Role, Tensor
from tracemark.debugging.reading import read_artifact
from tracemark.debuginfo.records import OperationRecord
from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact
from tracemark.runtime.caches import as_array
from tracemark.runtime.inputs import Array
from tracemark.runtime.onnxruntime.executor import EngineOptions, Executor
from tracemark.runtime.pipeline import Pipeline
from tracemark.signatures.signature import Route, Step
from tracemark.support.files import PathLike


@dataclass(frozen=True, slots=True)
class _Plan:
    step: Step
    runner: NodeRunner
    nodes: Sequence[tuple[onnx.NodeProto, OperationRecord]]


class Probe:
    """The `Subject` of an artifact. A watcher that replaces a result's array changes what the later ops read."""

    def __init__(self, artifact: Artifact, route: Route, inputs: Mapping[str, Array], threads: int | None) -> None:
        self._artifact = artifact
        self._route = route
        self._options = EngineOptions(threads, None)
        self._plans = [self._plan(step) for step in route.steps]
        self.signature = route.signature
        self.table = artifact.table
        self.inputs = inputs
        self.operations: Sequence[OperationRecord] = [op for plan in self._plans for _, op in plan.nodes]

    def executions(self) -> Iterator[Execution]:
        states = {state.spec.name for state in self._artifact.states}
        passed = {
            name: Tensor(name, array, Role.STATE if name in states else Role.INPUT)
            for name, array in self.inputs.items()
        }
        for index, plan in enumerate(self._plans):
            signature = self._artifact.parts[plan.step.part].signature
            live = {spec.name: passed[name] for spec, name in zip(signature.inputs, plan.step.inputs, strict=True)}
            exits = {spec.name: name for spec, name in zip(signature.outputs, plan.step.outputs, strict=True)}
            yield from self._run_part(plan, live, exits)
            passed |= {name: live[own] for own, name in exits.items()}
            wanted = {name for later in self._plans[index + 1 :] for name in later.step.inputs}
            passed = {name: tensor for name, tensor in passed.items() if name in wanted}

    def outputs(self) -> Mapping[str, Array]:
        kinds = [op.kind for op in self.operations]
        parts = {step.part for step in self._route.steps}
        executors = {part: Executor(self._artifact, part, self._options, lean_settings(kinds)) for part in parts}
        results = Pipeline(self._artifact, self._route, executors).run(self.inputs, None)
        return {spec.name: as_array(one) for spec, one in zip(self.signature.outputs, results, strict=True)}

    def _plan(self, step: Step) -> _Plan:
        records = self._artifact.records()
        if step.part not in records or step.part not in self._artifact.parts:
            raise ArtifactError(f"{self._artifact.path} is damaged: the part {step.part!r} or its records are missing")
        runner = NodeRunner(self._artifact.parts[step.part].graph(), self._options)
        makers = {name: op for op in records[step.part].operations for name in op.outputs}
        try:
            return _Plan(step, runner, [(node, makers[next(filter(None, node.output))]) for node in runner.schedule()])
        except KeyError as error:
            raise ArtifactError(
                f"{self._artifact.path} was changed after it was saved: its records lack the tensor {error}"
            ) from error

    def _run_part(self, plan: _Plan, live: dict[str, Tensor], exits: Mapping[str, str]) -> Iterator[Execution]:
        outputs = {spec.name for spec in self.signature.outputs}
        delivered = {own: (name,) for own, name in exits.items() if name in outputs}
        last_use = {name: index for index, (node, _) in enumerate(plan.nodes) for name in (*node.output, *reads(node))}
        for index, (node, op) in enumerate(plan.nodes):
            names = list(reads(node))
            operands = tuple(live.get(name) or self._weight(plan.runner, name) for name in names)
            try:
                arrays = plan.runner.run(node, {name: live[name].array for name in names if name in live})
            except Exception as error:
                raise _failure(Execution(plan.step.part, op, operands, ()), error) from error
            made = zip(filter(None, node.output), arrays, strict=True)
            results = tuple(Tensor(name, array, Role.RESULT, delivered.get(name, ())) for name, array in made)
            live.update((tensor.name, tensor) for tensor in results)
            yield Execution(plan.step.part, op, operands, results)
            for name in (*names, *node.output):
                if last_use[name] == index and name not in exits:
                    live.pop(name, None)

    def _weight(self, runner: NodeRunner, name: str) -> Tensor:
        if name not in runner.initializers:
            raise ArtifactError(f"{self._artifact.path} is damaged: nothing makes the tensor {name!r}")
        return Tensor(self.table.hidden.get(name, name), runner.weight(name), Role.WEIGHT)


def open_probe(
    path: PathLike, inputs: Inputs, entrypoint: str | None, symbols: PathLike | None, threads: int | None
) -> Probe:
    artifact = read_artifact(path, symbols)
    route = artifact.route(entrypoint)
    return Probe(artifact, route, route_inputs(artifact, route, inputs), threads)


def _failure(execution: Execution, error: Exception) -> OperationFailed:
    op = execution.operation
    cause = op.metadata("requirement") or " ".join(str(error).split()).rpartition("Status Message: ")[2]
    places = "; ".join(dict.fromkeys(map(str, op.origins))) or op.name
    shapes = ", ".join(f"{one.array.dtype}{list(one.array.shape)}" for one in execution.operands)
    return OperationFailed(f"{working_kind(op)} failed at {places}: {cause} (its operands were {shapes})", execution)
