"""Measures a conversion's outputs against eager PyTorch's, and says in words how near they are."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tracemark.converter.checking.trials import Call
from tracemark.support.arrays import Array
from tracemark.support.differences import Tolerance, error_of, is_integral

_GRADES = (("very close", 0.999), ("close", 0.99), ("noticeably different", -math.inf))
"""The verdicts, each with its least cosine."""
_FEWEST_TOKENS = 8
"""The fewest predictions to judge by. With fewer, chance would decide whether their top tokens agree."""
_LIKELY_TOKENS = 5


@dataclass(frozen=True, slots=True)
class CheckResult:
    """How a saved model compares with eager PyTorch, as `Program.check_result` gives it. It prints as one sentence."""

    passed: bool | None
    """Whether the model matches eager PyTorch, or `None` if it was not checked."""
    detail: str
    """Which output has the largest error and for which inputs, or why no error was measured."""
    error: float | None = None
    """The largest relative error of any output, as `tracemark compare` measures it, or `None` if not measured."""
    tolerance: float | None = None
    """The relative error that is allowed, which follows the lowest precision in the model."""
    verdict: str | None = None
    """For a precision below float32: `"very close"`, `"close"`, `"noticeably different"` or `"broken"`."""
    cosine: float | None = None
    """For a precision below float32: the mean cosine similarity along the last axis, in the worst output."""
    top_token_agreement: float | None = None
    """For a precision below float32 and an output named `logits`: the share of top choices that are eager's too."""

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a dict, ready for `json.dump`."""
        return asdict(self)

    def __str__(self) -> str:
        start = {True: "checked", False: "failed the check", None: "not checked"}[self.passed]
        if self.error is None:
            return f"{start} against eager PyTorch: {self.detail}"
        figures = [] if self.cosine is None else [f"cosine {self.cosine:.5f}"]
        figures += [] if self.top_token_agreement is None else [f"top token agrees {self.top_token_agreement:.0%}"]
        figures += [f"relative error {self.error:.2g} (tolerance {self.tolerance:g})", f"largest in {self.detail}"]
        return f"{start} against eager PyTorch: {f'{self.verdict}; ' if self.verdict else ''}{', '.join(figures)}"


@dataclass(frozen=True, slots=True)
class Reading:
    """One output of one call, as eager PyTorch gave it (`expected`) and as the conversion did (`found`)."""

    trial: int
    number: int
    call: Call
    name: str
    expected: Array
    found: Array
    tolerance: Tolerance
    error: float

    @staticmethod
    def of(trial: int, number: int, call: Call, name: str, expected: Array, found: Array, how: Tolerance) -> "Reading":
        if expected.shape == found.shape and expected.itemsize == 2 and not is_integral(expected):
            # Where a 16-bit module itself overflows, an engine that computes in 32 bits is not wrong.
            expected = np.where(np.isfinite(expected), expected, found.astype(expected.dtype))
        error = error_of(expected, found, how)
        if how.is_narrow and 0 < error < math.inf and _is_logits(name, expected):
            error = min(error, error_of(expected, _without_offset(found, expected), how))
        return Reading(trial, number, call, name, expected, found, how, error)

    @property
    def is_off(self) -> bool:
        is_exact = is_integral(self.expected) and not self.tolerance.is_narrow
        return self.error > (0.0 if is_exact else self.tolerance.limit)

    @property
    def place(self) -> str:
        shapes = [f"{name} {list(np.shape(one))}" for name, one in self.call.inputs.items()]
        inputs = ", ".join(shapes if len(shapes) <= 4 else [*shapes[:3], f"{len(shapes) - 3} more"])
        return self.name + f" for {inputs}" * bool(inputs) + f", in call {self.number + 1}" * bool(self.number)


def summary(readings: Sequence[Reading], faults: Sequence[Reading], notes: Sequence[str]) -> CheckResult:
    """Sum up the readings as a result. `faults` are those that are off for no good reason."""
    worst = max(faults or readings, key=lambda one: one.error)
    if worst.error == math.inf:
        fault = "has another shape" if worst.expected.shape != worst.found.shape else "differs in NaN or infinity"
        verdict = "broken" if faults and worst.tolerance.is_narrow else None
        return CheckResult(not faults, "; ".join([f"{worst.place} {fault}", *notes]), verdict=verdict)
    detail, limit = "; ".join([worst.place, *notes]), worst.tolerance.limit
    if not worst.tolerance.is_narrow:
        return CheckResult(not faults, detail, worst.error, limit)
    floats = [one for one in readings if one.error < math.inf and one.expected.size and not is_integral(one.expected)]
    by_output: dict[tuple[str, str], list[Array]] = {}
    for one in floats:
        by_output.setdefault((one.call.entrypoint, one.name), []).append(_cosines(one))
    cosine = min((float(np.concatenate(rows).mean()) for rows in by_output.values()), default=None)
    logits = [one for one in floats if _is_logits(one.name, one.expected)]
    ranks = np.concatenate([_ranks_of_top_choice(one) for one in logits] or [np.zeros(0)])
    is_broken = bool(faults) or (len(ranks) >= _FEWEST_TOKENS and np.mean(ranks < _LIKELY_TOKENS) < 0.5)
    nearness = 1 - worst.error if cosine is None else cosine
    verdict = "broken" if is_broken else next(grade for grade, least in _GRADES if nearness >= least)
    agreement = float(np.mean(ranks == 0)) if len(ranks) else None
    return CheckResult(not is_broken, detail, worst.error, limit, verdict, cosine, agreement)


def _is_logits(name: str, values: Array) -> bool:
    return name.endswith("logits") and values.ndim > 0 and values.shape[-1] > 1 and not is_integral(values)


def _without_offset(found: Array, expected: Array) -> Array:
    """Remove any constant that was added to all of a prediction's logits, which changes no probability."""
    is_value = np.isfinite(found) & np.isfinite(expected)
    gaps = np.subtract(found, expected, out=np.zeros(found.shape), where=is_value, dtype=np.float64)
    shifted: Array = found.astype(np.float64) - np.median(gaps, -1, keepdims=True)
    return shifted


def _vectors(reading: Reading) -> tuple[Array, Array]:
    """Return both sides as rows along the last axis. If that holds one score, the whole output is one row."""
    shape = reading.expected.shape
    width = shape[-1] if shape and shape[-1] > 1 else reading.expected.size
    expected, found = (one.astype(np.float64).reshape(-1, width) for one in (reading.expected, reading.found))
    return expected, found


def _cosines(reading: Reading) -> Array:
    expected, found = _vectors(reading)
    is_value = np.isfinite(expected) & (expected > -1e8)
    expected, found = np.where(is_value, expected, 0), np.where(is_value, found, 0)
    if _is_logits(reading.name, reading.expected):
        # A constant added to all of them changes no prediction, and would only make them look alike.
        expected, found = (one - one.mean(1, keepdims=True) for one in (expected, found))
    norms = np.linalg.norm(expected, axis=1) * np.linalg.norm(found, axis=1)
    return np.where((expected == found).all(1), 1.0, (expected * found).sum(1) / np.maximum(norms, 1e-300))


def _ranks_of_top_choice(reading: Reading) -> Array:
    """Count, for each prediction, the choices that eager prefers to ours."""
    expected, found = _vectors(reading)
    ranks: Array = (expected > np.take_along_axis(expected, found.argmax(1)[:, None], 1)).sum(1)
    return ranks
