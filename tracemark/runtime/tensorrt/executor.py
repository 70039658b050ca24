"""Runs one part of an artifact as a TensorRT engine, and traces its failures to the source."""

import threading
import weakref
from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime as ort

from tracemark.debuginfo.locations import Origin
from tracemark.debuginfo.node_names import op_ids_in
from tracemark.errors import ArtifactError, ExecutionError, InputError, UsageError
from tracemark.formats.artifact import Artifact, EngineProfile, StoredEngine
from tracemark.formats.bundle.engine_files import REGION_NAME, region_metadata
from tracemark.runtime.forks import never_destroy_in_children, repair_in_children
from tracemark.runtime.gpu.memory import find_gpu
from tracemark.runtime.states import Dense
from tracemark.runtime.tensorrt.engine import LoadedEngine, logged_errors
from tracemark.runtime.tensorrt.library import import_tensorrt
from tracemark.support.arrays import Array
from tracemark.support.json_files import from_json

_MOST_PLACES_SHOWN = 4


class EngineUnavailable(ArtifactError):
    """An engine cannot run on this machine."""


class EngineExecutor:
    """One part that is loaded on TensorRT. Its device memory is released when it is collected."""

    def __init__(self, artifact: Artifact, part: str, stored: StoredEngine) -> None:
        self._artifact, self._name = artifact, part
        self._signature = artifact.parts[part].signature
        self._lock = threading.Lock()
        if not stored.settings:
            raise ArtifactError(
                f"{artifact.path} does not say what it takes and gives; load the folder it was built in"
            )
        try:
            self._profile = from_json(EngineProfile, stored.settings["profile"])
            self._library, version = str(stored.settings["library"]), stored.settings["version"]
        except (KeyError, ValueError) as error:
            raise ArtifactError(
                f"{artifact.path} is damaged: the settings of the engine {part!r} are not whole"
            ) from error
        try:
            self.gpu = find_gpu()
        except ExecutionError as error:
            raise EngineUnavailable(
                f"{artifact.path} needs an NVIDIA GPU for its TensorRT engines, but {error}"
            ) from error
        try:
            trt = import_tensorrt(self._library)
        except UsageError as error:
            raise EngineUnavailable(f"{artifact.path} holds TensorRT engines, but {error}") from error
        self._engine = LoadedEngine(trt, self.gpu)
        self._release = weakref.finalize(self, self._engine.close)
        never_destroy_in_children(self._engine)
        repair_in_children(self)
        with logged_errors() as messages:
            try:
                self._engine.load(stored.plan())
            except ExecutionError as error:
                self._release()
                raise EngineUnavailable(
                    f"{self._library} {trt.__version__} cannot load the engine {part!r} of {artifact.path}, "
                    f"which version {version} built: {_cause(error, messages)}"
                ) from error
        inputs, outputs = ({spec.name for spec in side} for side in (self._signature.inputs, self._signature.outputs))
        if not (self._engine.input_names <= inputs and outputs <= self._engine.output_names):
            raise ArtifactError(f"{artifact.path} is damaged: the engine {part!r} does not fit its signature")

    def _after_fork(self) -> None:
        """Give up the engine without freeing it, since CUDA cannot be used in a child."""
        self._release.detach()

    @property
    def providers(self) -> list[str]:
        return [self._library]

    def run(self, inputs: Mapping[str, Array], control: ort.RunOptions | None) -> list[Array]:
        return list(map(np.asarray, self.run_on_gpu(inputs, control)))

    def run_on_gpu(self, inputs: Mapping[str, Dense], control: ort.RunOptions | None) -> Sequence[Dense]:
        if not self._release.alive:
            raise UsageError("a TensorRT engine cannot run in a forked process; start the process with spawn")
        self._check_profile(inputs)
        with self._lock, logged_errors() as messages:
            if control and control.terminate:
                raise ExecutionError(f"the call was cancelled before the engine {self._name!r} ran")
            try:
                outputs = self._engine.run(inputs)
            except ExecutionError as error:
                shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
                place, origins = self._place(" ".join(messages[:1]))
                failure = ExecutionError(f"{place}: {_cause(error, messages)}\nThe inputs' shapes were: {shapes}")
                failure.origins = origins
                raise failure from error
        # The graph's float64, which the engine was asked to narrow.
        return [
            np.asarray(outputs[spec.name], spec.dtype) if spec.dtype == "float64" else outputs[spec.name]
            for spec in self._signature.outputs
        ]

    def _check_profile(self, inputs: Mapping[str, Dense]) -> None:
        for name, array in inputs.items():
            shapes, values = self._profile.shapes.get(name, ()), self._profile.values.get(name)
            axes = enumerate(zip(array.shape, *shapes, strict=False) if shapes else ())
            found = [(f"size {size} on axis {axis}", size, span) for axis, (size, *span) in axes]
            if values:
                value = np.asarray(array).item()
                found.append((f"the value {value}", value, list(values)))
            for what, size, span in found:
                if not min(span) <= size <= max(span):
                    built = f"the engine {self._name!r} was built for {min(span)} to {max(span)}"
                    raise InputError(f"input {name!r} has {what}, but {built}")

    def _place(self, message: str) -> tuple[str, tuple[Origin, ...]]:
        """Say where in the source a failure lies. TensorRT quotes layers, named with op ids, or a fused region."""
        part, records = self._artifact.parts[self._name], self._artifact.table.records
        exact = op_ids_in(REGION_NAME.sub("", message))
        ids = set(exact or op_ids_in(region_metadata(part, message)))
        named = [op for one in records if one.identifier == self._name for op in one.operations if op.op_id in ids]
        origins = tuple(origin for op in named for origin in op.origins)
        if not (places := list(dict.fromkeys(map(str, origins)))):
            return f"the engine {self._name!r} failed", ()
        rest = len(places) - _MOST_PLACES_SHOWN
        listing = "; ".join(places[:_MOST_PLACES_SHOWN]) + f"; and {rest:,} more" * (rest > 0)
        kinds = " or ".join(dict.fromkeys(op.kind for op in named)) if exact else "fused ops"
        return f"{kinds} failed at {listing}", origins


def _cause(error: ExecutionError, messages: Sequence[str]) -> str:
    return " ".join(messages[0].split()) if messages else str(error)
