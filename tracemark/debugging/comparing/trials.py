"""Runs a saved artifact on calls whose results are known, and says how near it comes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from tracemark.converter.arrays import to_array
from tracemark.debugging.comparing.differences import error_of
from tracemark.debugging.comparing.tolerances import Tolerance
from tracemark.errors import ExecutionError, InputError
from tracemark.formats.files import PathLike
from tracemark.passes.precision.plan import Plan
from tracemark.runtime import Model, Session
from tracemark.runtime.inputs import numpy_dtype

if TYPE_CHECKING:
    from tracemark.converter.huggingface.task import Call

_FULL = Tolerance(1e-3, 0.0, is_averaged=False, is_narrow=False)
# What a low precision may cost is the user's to judge, as long as the results are numbers.
_LOW = Tolerance(math.inf, 0.0, is_averaged=True, is_narrow=True)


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
    with Model.open(path, verify=False) as model:
        if (first := trials[0][0].entrypoint) not in model.entrypoint_names:
            return Agreement(None, f"it runs only after {first}, which is not in the file")
        try:
            error, place = max(one for calls in trials for one in _errors(model.new_session(), calls, tolerance))
        except (InputError, ExecutionError) as failure:
            return Agreement(False, f"it does not run at another size: {failure}")
    if error == math.inf:
        return Agreement(False, f"{place} is not finite, or has another shape")
    return Agreement(error <= tolerance.limit, place, error, None if is_low else tolerance.limit)


def _errors(session: Session, calls: Sequence["Call"], tolerance: Tolerance) -> Iterator[tuple[float, str]]:
    for call in (call for call in calls if call.entrypoint in session.entrypoint_names):
        entry = session[call.entrypoint]
        given = {spec.name: to_array(call.inputs[spec.name]).astype(numpy_dtype(spec.dtype)) for spec in entry.inputs}
        found = entry.run(**given)
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in given.items())
        for name, expected in call.expected.items():
            yield error_of(to_array(expected), found[name], tolerance), f"{name} for {shapes}"
