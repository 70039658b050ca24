"""Runs a saved artifact on calls whose results are known, and says how near it comes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tracemark.converter.arrays import to_array
from tracemark.debugging.comparing.differences import error_of
from tracemark.debugging.comparing.tolerances import Tolerance
from tracemark.errors import ExecutionError, InputError
from tracemark.formats.artifact import Artifact
from tracemark.formats.files import PathLike
from tracemark.formats.opening import open_artifact
from tracemark.passes.precision.plan import Plan
from tracemark.runtime import Model, TensorSpec
from tracemark.runtime.executor import EngineOptions, Executor
from tracemark.runtime.inputs import Array, numpy_dtype
from tracemark.runtime.states import fitted

if TYPE_CHECKING:
    from tracemark.converter.huggingface.task import Call

_Runner: TypeAlias = Callable[["Call"], Mapping[str, Array]]
"""Makes the calls of one session. It gives nothing for an entry point that the artifact lacks."""

_FULL = Tolerance(1e-3, 0.0, is_averaged=False, is_narrow=False)
_LOW = replace(_FULL, is_averaged=True, is_narrow=True)


@dataclass(frozen=True, slots=True)
class Agreement:
    passed: bool | None
    """None if nothing was run."""
    detail: str
    """Where the error is, or why there is none."""
    error: float | None = None
    """The largest relative error of any output, as `compare` measures it."""
    tolerance: float | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        if self.error is None:
            return (
                f"{'not checked' if self.passed is None else 'failed the check'} against eager PyTorch: {self.detail}"
            )
        limit = "" if self.tolerance is None else f" (tolerance {self.tolerance:g})"
        verdict = "checked" if self.passed else "failed the check"
        return f"{verdict} against eager PyTorch: relative error {self.error:.2g}{limit}, largest in {self.detail}"


def run_trials(path: PathLike, trials: Sequence[Sequence["Call"]], plan: Plan | None) -> Agreement:
    """Each trial gets a new session. `plan` is the one that the artifact was converted with."""
    is_low = plan is not None and any(one.choice.precision != "fp32" for one in plan._contents.decisions.values())
    tolerance = _LOW if is_low else _FULL
    artifact, options = open_artifact(path, verify=False), EngineOptions(None, None)
    start = (
        _OnnxFile(artifact, options).start if artifact.format == "onnx" else partial(_start, Model(artifact, options))
    )
    try:
        error, place = max(one for calls in trials for one in _errors(start(), calls, tolerance))
    except (InputError, ExecutionError) as failure:
        return Agreement(False, f"it does not run at another size: {' '.join(str(failure).split())}")
    if error == math.inf:
        return Agreement(False, f"{place} is not finite, or has another shape")
    # What a low precision may cost is the user's to judge.
    return Agreement(True, place, error) if is_low else Agreement(error <= _FULL.limit, place, error, _FULL.limit)


def _errors(run: _Runner, calls: Sequence["Call"], tolerance: Tolerance) -> Iterator[tuple[float, str]]:
    for call in calls:
        if found := run(call):
            shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in call.inputs.items())
            for name, expected in call.expected.items():
                yield error_of(to_array(expected), found[name], tolerance), f"{name} for {shapes}"


def _arrays(tensors: Mapping[str, Any], specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """An artifact may have been asked to take narrower floats than the model."""
    return {
        one.name: to_array(tensors[one.name]).astype(numpy_dtype(one.dtype)) for one in specs if one.name in tensors
    }


def _start(model: Model) -> _Runner:
    session = model.new_session()
    return lambda call: session[call.entrypoint].run(**_arrays(call.inputs, session[call.entrypoint].inputs))


class _OnnxFile:
    """It holds one entry point and no state, so the caller gives each call what the one before returned."""

    def __init__(self, artifact: Artifact, options: EngineOptions) -> None:
        (self._signature,) = (part.signature for part in artifact.parts.values())
        self._executor = Executor(artifact, self._signature.name, options)

    def start(self) -> _Runner:
        empty = {
            spec.name: np.zeros([size if isinstance(size, int) else 0 for size in spec.shape], numpy_dtype(spec.dtype))
            for spec in self._signature.inputs
        }
        return partial(self._run, empty)

    def _run(self, kept: dict[str, Array], call: "Call") -> Mapping[str, Array]:
        inputs, outputs = self._signature.inputs, self._signature.outputs
        if call.entrypoint != self._signature.name:
            kept |= _arrays(call.writes, inputs)
            return {}
        given = _arrays(call.inputs, inputs)
        results = self._executor.run(fitted(self._signature, given, kept) | given, None)
        kept |= {spec.updates: one for spec, one in zip(outputs, results, strict=True) if spec.updates in kept}
        return {spec.name: one for spec, one in zip(outputs, results, strict=True)}
