"""Makes a trial's calls on a saved artifact, or on the IR where no engine here can stand for the user's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from tracemark.converter.checking.trials import Trial
from tracemark.converter.fx.arrays import to_array, to_tensor
from tracemark.formats.opening import open_artifact
from tracemark.ir import Module, interpreter
from tracemark.passes.precision.simulation import Simulation
from tracemark.runtime import Model
from tracemark.runtime.onnxruntime.executor import EngineOptions
from tracemark.runtime.states import Tensor, as_array, initial_states, with_empty_states_sized
from tracemark.signatures.int8_caches import Int8Caches
from tracemark.signatures.signature import Signature, TensorSpec
from tracemark.signatures.size_checker import SizeChecker
from tracemark.support.arrays import Array, numpy_dtype

_LARGE = 2**31
"""The size in bytes from which an artifact's weights are used in place, so that a check does not double the memory."""


@dataclass(frozen=True, slots=True)
class Subject:
    """What is being checked: an artifact loaded in the runtime, or a simulation of the IR."""

    signatures: Mapping[str, Signature]
    initial: Mapping[str, Array]
    run: Callable[[str, Mapping[str, Tensor]], Sequence[Tensor]]
    is_simulated: bool
    is_fallback: bool = False
    """Whether this is the ONNX that an asset holds beside its engines."""

    def outputs(self, trial: Trial) -> Iterator[dict[str, Array]]:
        """Yield the outputs of each call in turn. A call to an entry point that the subject lacks has none."""
        states: dict[str, Tensor] = dict(self.initial)
        results: list[tuple[TensorSpec, Tensor]] = []
        for call in trial:
            if (signature := self.signatures.get(call.entrypoint)) is None:
                states |= {name: to_array(tensor) for name, tensor in call.writes.items()}
                yield {}
                continue
            # An artifact may have been asked to take narrower floats than the module.
            specs = [spec for spec in signature.inputs if spec.name in call.inputs]
            given = {one.name: to_array(call.inputs[one.name]).astype(numpy_dtype(one.dtype), "C") for one in specs}
            kept = {spec.name: states[spec.name] for spec in signature.inputs if spec.name not in given}
            inputs: dict[str, Tensor] = {**with_empty_states_sized(signature, given, kept), **given}
            SizeChecker(signature, kept).check({name: one.shape for name, one in inputs.items()}, {})
            if kept or not call.is_repeat:
                results = list(zip(signature.outputs, self.run(call.entrypoint, inputs), strict=True))
            states |= {spec.updates: result for spec, result in results if spec.updates}
            yield {spec.name: as_array(result) for spec, result in results if spec.name in call.expected}


@contextmanager
def artifact_subject(path: Path, module: Module) -> Iterator[Subject]:
    """Load an artifact to check. An ONNX file holds no state, so it is given the module's, as its user would do."""
    whole = open_artifact(path, verify=False)
    artifact = whole.onnx_fallback() if whole.onnx_fallback else whole
    size = sum(file.stat().st_size for file in path.parent.rglob("*") if file.is_file())
    with Model(artifact, EngineOptions(None, None, low_memory=size >= _LARGE)) as model:
        initial = _initial_states(module) | initial_states(artifact)
        added = initial.keys() - module.states.keys()
        caches = {name: Int8Caches(artifact.route(name).signature, initial) for name in model.entrypoint_names}
        signatures = {
            name: _as_saved(one.signature, module.entry_points[name].signature(), added) for name, one in caches.items()
        }

        def run(name: str, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
            if not (int8 := caches[name]):
                return model._pipeline(name).run(inputs, None)
            results = model._pipeline(name).run(int8.codes({key: as_array(one) for key, one in inputs.items()}), None)
            outputs = zip(int8.signature.outputs, results, strict=True)
            return list(int8.floats({spec.name: as_array(one) for spec, one in outputs}).values())

        yield Subject(signatures, initial, run, is_simulated=False, is_fallback=artifact is not whole)


def _as_saved(saved: Signature, signature: Signature, added: set[str]) -> Signature:
    """Give each input the dtype that it was saved with, and append the states that the writer `added`.

    A GPU's cache has 16 bits, and float64 may be narrowed.
    """
    dtypes = {one.name: one.dtype for one in saved.inputs}
    inputs = [replace(one, dtype=dtypes.get(one.name, one.dtype)) for one in signature.inputs]
    inputs += (one for one in saved.inputs if one.name in added)
    outputs = (*signature.outputs, *(one for one in saved.outputs if one.updates in added))
    return replace(signature, inputs=tuple(inputs), outputs=outputs)


def simulated_subject(module: Module) -> Subject:
    """Make a subject that interprets the IR, and computes each op in its own precision, as a GPU does."""

    def run(name: str, inputs: Mapping[str, Tensor]) -> list[Array]:
        entry = module.entry_points[name]
        tensors = [to_tensor(as_array(inputs[one])) for one in entry.input_names]
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return list(map(to_array, interpreter.run(entry.graph, tensors, Simulation())))

    signatures = {name: entry.signature() for name, entry in module.entry_points.items()}
    return Subject(signatures, _initial_states(module), run, True)


def _initial_states(module: Module) -> dict[str, Array]:
    return {name: to_array(value.tensor()) for name, value in module.states.items()}
