"""Runs an artifact on ONNX Runtime one node at a time, so that every tensor can be seen."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from tracemark.backends.build import parse_graph, tensors_read
from tracemark.debugging.attribution import records_by_step, working_kind
from tracemark.debugging.feeding import Inputs, route_inputs
from tracemark.debugging.probing.subject import Execution, OperationFailed, Role, Tensor
from tracemark.debugging.reading import read_artifact, with_graphs
from tracemark.debuginfo.records import OperationRecord
from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact, StoredGraph
from tracemark.runtime.onnxruntime.executor import EngineOptions, Executor, start_session
from tracemark.runtime.pipeline import Pipeline
from tracemark.runtime.states import as_array
from tracemark.signatures.signature import Route, Step
from tracemark.support.arrays import Array
from tracemark.support.files import PathLike

_PACKED = frozenset(
    number for name, number in onnx.TensorProto.DataType.items() if name.endswith(("INT4", "INT2", "4E2M1"))
)
"""The types with several elements to a byte, which NumPy holds one to a byte."""


@dataclass(frozen=True, slots=True)
class _Plan:
    step: Step
    runner: "NodeRunner"
    nodes: Sequence[tuple[onnx.NodeProto, OperationRecord]]


class Probe:
    """An artifact as a `Subject`. A watcher that replaces a result's array changes what the later ops read."""

    def __init__(self, artifact: Artifact, route: Route, inputs: Mapping[str, Array], threads: int | None) -> None:
        self._artifact = artifact
        self._route = route
        self._options = EngineOptions(threads, None)
        self._plans = list(map(self._plan, route.steps, records_by_step(artifact, route)))
        self.signature = route.signature
        self.table = artifact.table
        self.inputs = inputs
        self.operations: Sequence[OperationRecord] = [op for plan in self._plans for _, op in plan.nodes]

    def executions(self) -> Iterator[Execution]:
        roles = {state.spec.name: Role.STATE for state in self._artifact.states}
        passed = {name: Tensor(name, array, roles.get(name, Role.INPUT)) for name, array in self.inputs.items()}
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
        executors = {part: Executor(self._artifact, part, self._options, _lean_settings(kinds)) for part in parts}
        results = Pipeline(self._artifact, self._route, executors).run(self.inputs, None)
        return {spec.name: as_array(one) for spec, one in zip(self.signature.outputs, results, strict=True)}

    def _plan(self, step: Step, operations: Sequence[OperationRecord]) -> _Plan:
        runner = NodeRunner(self._artifact.parts[step.part].graph(), self._options)
        makers = {name: op for op in operations for name in op.outputs}
        try:
            return _Plan(step, runner, [(node, makers[next(filter(None, node.output))]) for node in runner.schedule()])
        except KeyError as error:
            raise ArtifactError(
                f"{self._artifact.path} was changed after it was saved: its records lack the tensor {error}"
            ) from error

    def _run_part(self, plan: _Plan, live: dict[str, Tensor], exits: Mapping[str, str]) -> Iterator[Execution]:
        outputs = {spec.name for spec in self.signature.outputs}
        delivered = {own: (name,) for own, name in exits.items() if name in outputs}
        last_use = {
            name: index for index, (node, _) in enumerate(plan.nodes) for name in (*node.output, *tensors_read(node))
        }
        for index, (node, op) in enumerate(plan.nodes):
            names = list(tensors_read(node))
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

    def _weight(self, runner: "NodeRunner", name: str) -> Tensor:
        if name not in runner.initializers:
            raise ArtifactError(f"{self._artifact.path} is damaged: nothing makes the tensor {name!r}")
        return Tensor(self.table.hidden.get(name, name), runner.weight(name), Role.WEIGHT)


def open_probe(
    path: PathLike, inputs: Inputs, entrypoint: str | None, symbols: PathLike | None, threads: int | None
) -> Probe:
    artifact = with_graphs(read_artifact(path, symbols), entrypoint)
    route = artifact.route(entrypoint)
    return Probe(artifact, route, route_inputs(artifact, route, inputs), threads)


class NodeRunner:
    """Runs single nodes of an ONNX graph, each in a session of its own over the mapped weights."""

    def __init__(self, stored: StoredGraph, options: EngineOptions) -> None:
        self._stored = stored
        self._options = options
        self._model = parse_graph(stored)
        self.graph = self._model.graph
        self.initializers = {tensor.name: tensor for tensor in self.graph.initializer}

    def schedule(self) -> list[onnx.NodeProto]:
        """Return the nodes in order, delaying work on weights alone, which can be large, until its first reader."""
        ordered: list[onnx.NodeProto] = []
        waiting: dict[str, onnx.NodeProto] = {}
        constant = set(self.initializers)

        def add(node: onnx.NodeProto) -> None:
            for name in node.output:
                waiting.pop(name, None)
            for name in tensors_read(node):
                if name in waiting:
                    add(waiting[name])
            ordered.append(node)

        for node in self.graph.node:
            if node.op_type.startswith(("Dequantize", "Cast", "Transpose")) and constant.issuperset(tensors_read(node)):
                constant.update(node.output)
                waiting.update(dict.fromkeys(node.output, node))
            else:
                add(node)
        while waiting:
            add(next(iter(waiting.values())))
        return ordered

    def weight(self, name: str) -> Array:
        """Return an initializer, as a view of the mapped file where its type allows."""
        tensor = self.initializers[name]
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        where = {entry.key: entry.value for entry in tensor.external_data}
        data = self._stored.data[where["location"]][int(where.get("offset", 0)) :]
        return _decoded(data[: int(where.get("length", len(data)))], tensor.data_type, tensor.dims)

    def run(self, node: onnx.NodeProto, arrays: Mapping[str, Array]) -> list[Array]:
        """Run a node on `arrays`, its operands other than initializers. ONNX Runtime's errors pass through."""
        model = onnx.ModelProto(
            ir_version=self._model.ir_version, opset_import=self._model.opset_import, functions=self._model.functions
        )
        graph, fed = model.graph, {}
        graph.node.append(node)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
        graph.initializer.extend(
            self.initializers[name] for name in dict.fromkeys(tensors_read(node)) if name not in arrays
        )
        for name, array in arrays.items():
            if (dtype := helper.np_dtype_to_tensor_dtype(array.dtype)) in _PACKED:
                graph.initializer.append(numpy_helper.from_array(array, name))
            else:
                graph.input.append(helper.make_tensor_value_info(name, dtype, _declared_shape(node, array)))
                fed[name] = _to_engine(array, dtype)
        settings = _lean_settings([node.op_type])
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = start_session(replace(self._stored, model=model.SerializeToString()), self._options, settings)
        return [_from_engine(value) for value in session.run_with_ort_values(None, fed)]


def _lean_settings(kinds: Sequence[str]) -> ort.SessionOptions:
    """Return settings for a session of these kinds of node that runs once, copies no weights and pools no memory."""
    settings = ort.SessionOptions()
    settings.enable_cpu_mem_arena = False
    # This kernel computes in another precision when its weights are not packed.
    if "MatMulNBits" not in kinds:
        settings.add_session_config_entry("session.disable_prepacking", "1")
    return settings


def _declared_shape(node: onnx.NodeProto, array: Array) -> Sequence[int | None]:
    # Sizes stay open, or inference would refuse a branch that does not run. Resize's needs the length of its vectors.
    return array.shape if node.op_type == "Resize" and array.ndim == 1 else [None] * array.ndim


def _to_engine(array: Array, dtype: int) -> ort.OrtValue:
    # The array goes as raw bits, since ONNX Runtime's NumPy interface lacks bfloat16 and the 8-bit floats.
    bits = np.asarray(array, order="C").view(f"u{array.itemsize}")
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, dtype)


def _from_engine(value: ort.OrtValue) -> Array:
    data = np.empty(value.tensor_size_in_bytes(), np.uint8)
    if data.size:
        ctypes.memmove(data.ctypes.data, value.data_ptr(), data.size)
    return _decoded(data.data, value.element_type(), value.shape())


def _decoded(data: memoryview, dtype: int, shape: Sequence[int]) -> Array:
    if dtype in _PACKED:
        return numpy_helper.to_array(onnx.TensorProto(data_type=dtype, dims=shape, raw_data=bytes(data)))
    return np.frombuffer(data, helper.tensor_dtype_to_np_dtype(dtype)).reshape(tuple(shape))


def _failure(execution: Execution, error: Exception) -> OperationFailed:
    op = execution.operation
    cause = op.metadata("requirement") or " ".join(str(error).split()).rpartition("Status Message: ")[2]
    places = "; ".join(dict.fromkeys(map(str, op.origins))) or op.name
    shapes = ", ".join(f"{one.array.dtype}{list(one.array.shape)}" for one in execution.operands)
    return OperationFailed(f"{working_kind(op)} failed at {places}: {cause} (its operands were {shapes})", execution)
