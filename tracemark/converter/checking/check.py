"""Decides whether what is about to be saved matches eager PyTorch."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from tracemark.converter.checking.blame import Blame
from tracemark.converter.checking.running import Subject, artifact_subject, simulated_subject
from tracemark.converter.checking.trials import MakeTrials, RoundingNoise, Trial, Variation
from tracemark.converter.checking.verdicts import CheckResult, Reading, summary
from tracemark.converter.fx.arrays import to_array
from tracemark.errors import ArtifactError, ExecutionError, InputError
from tracemark.ir import EntryPoint, Module, Value, refusals
from tracemark.ir.matching import REARRANGING
from tracemark.ir.types import dtype_name, is_float8, is_half
from tracemark.passes.fusion.quantization import rounds_activations
from tracemark.passes.precision.plan import decode_plan
from tracemark.support.differences import SINGLE, Precision, Tolerance, error_of, is_integral, named_precision
from tracemark.support.staging import sync
from tracemark.support.stopwatch import step

_KEEPING_QUANTITY = (*REARRANGING, "cast", "concat", "pad", "minimum", "maximum", "add", "sub", "mul", "div")
_ROUNDING = 1e-6
"""The relative error that a float32 kernel may make."""
_NOISY_RUNS, _NOISE_MARGIN = 4, 10
_CHOICE_MARGIN = 1.5
"""The share of choices that differ cannot pass 1, so it gets more noise and less margin than a float."""

_ILL_CONDITIONED = "rounding or a tie decides that output, and moves eager's own result as far"
_WITH_GRAD = "it matches the module as it runs with gradients, since the module gives other values without them"
_RANDOM = "outputs that depend on random numbers were checked only for their shape"
_SIMULATED = "the ops were simulated, as ONNX Runtime cannot run this artifact here"
_FALLBACK = "the ONNX fallback was run, and the engines were not"


class Check:
    """The check of one program. Eager PyTorch is run when the first save needs it, and serves all of them."""

    def __init__(self, module: Module, make_trials: MakeTrials, blame: Blame) -> None:
        self._module, self._make_trials, self._blame = module, make_trials, blame
        self._noisy: dict[float, list[Sequence[Trial]]] = {}

    @step("check")
    def run(self, artifact: Path | None) -> tuple[CheckResult, str]:
        """Check an artifact, or without one the IR. Return the result and, for a failure, where its cause lies."""
        with ExitStack() as stack, np.errstate(all="ignore"):
            # Loading takes one core and syncing none, so both go on while eager PyTorch runs.
            with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(2) as threads:
                loading = artifact and threads.submit(stack.enter_context, artifact_subject(artifact, self._module))
                syncing = artifact and threads.submit(sync, artifact)
                try:
                    trials = self._trials
                except Exception as error:
                    reason = f"the module itself fails on its example ({refusals.error_summary(error)})"
                    return CheckResult(None, reason), ""
                finally:
                    # A disk reports its failure only once.
                    if syncing:
                        syncing.result()
            subjects = []
            with suppress(ArtifactError):
                subjects += [loading.result()] if loading else []
            notes = [_FALLBACK] * subjects[0].is_fallback if subjects else [_SIMULATED]
            # On a CPU, ONNX Runtime computes 16-bit ops in float32, which hides overflow.
            if not subjects or "float16" in self._half_dtypes:
                if self._can_be_simulated:
                    subjects.append(simulated_subject(self._module))
                elif not subjects:
                    return CheckResult(None, "it has operators of your own, which cannot be run here"), ""
            findings = []
            for subject in subjects:
                findings.append(self._judge(subject, trials, artifact, list(notes)))
                if findings[-1][0].passed is False:
                    return findings[-1]
        return max(findings, key=lambda finding: finding[0].error or 0.0)

    def _judge(
        self, subject: Subject, trials: Sequence[Trial], artifact: Path | None, notes: list[str]
    ) -> tuple[CheckResult, str]:
        try:
            readings = list(self._readings(subject, trials))
        except (InputError, ExecutionError) as failure:
            return CheckResult(False, f"it fails where the module runs: {' '.join(str(failure).split())}"), ""
        if not readings:
            return CheckResult(None, "it has no output that the module also gives"), ""
        notes += [_RANDOM] * any(self._random_outputs.values())
        faults = [one for one in readings if one.is_off]
        if faults and (with_grad := self._readings_with_grad(subject, readings)):
            # Some of torch's layers have a shortcut for inference, which leaves other values in padded positions.
            readings, faults, notes = with_grad, [], [*notes, _WITH_GRAD]
        if faults and not (faults := [one for one in faults if not self._is_within_noise(one)]):
            notes.append(_ILL_CONDITIONED)
        cause = ""
        if faults:
            first = min(faults, key=lambda one: (one.number, -one.error))
            cause = self._blame.cause_of(first, artifact, subject.is_simulated)
            faults, notes = (faults, notes) if cause else ([], [*notes, _ILL_CONDITIONED])
        return summary(readings, faults, notes), cause

    def _readings(self, subject: Subject, trials: Sequence[Trial]) -> Iterator[Reading]:
        limit, is_narrow = self._precision.accumulated, self._precision.is_narrow
        tolerance = Tolerance(limit, 0.0, is_averaged=is_narrow, is_narrow=is_narrow)
        for index, trial in enumerate(trials):
            state_is_random = False
            for number, (call, outputs) in enumerate(zip(trial, subject.outputs(trial), strict=True)):
                random = self._random_outputs[call.entrypoint]
                for name, found in outputs.items():
                    expected = to_array(call.expected[name])
                    if is_narrow and name in self._rounded_outputs[call.entrypoint]:
                        expected, found = expected.astype(np.float64), found.astype(np.float64)
                    if state_is_random or name in random:
                        shape = self._settled_axes(call.entrypoint, name)
                        expected, found = (_blank(one, shape) for one in (expected, found))
                    yield Reading.of(index, number, call, name, expected, found, tolerance)
                updates = (one for one in self._module.entry_points[call.entrypoint].outputs if one.updates)
                state_is_random |= any(one.name in random for one in updates)

    def _readings_with_grad(self, subject: Subject, readings: Sequence[Reading]) -> list[Reading]:
        """Return the readings against a module that records gradients, if none of them is off."""
        with suppress(Exception):
            again = list(self._readings(subject, self._make_trials(Variation(with_grad=True))))
            return again if len(again) == len(readings) and not any(one.is_off for one in again) else []
        return []

    def _is_within_noise(self, reading: Reading) -> bool:
        # A lower precision may tip a close choice, but it must not be excused for its error in a float.
        is_choice = reading.tolerance.is_narrow and is_integral(reading.expected)
        size, margin = (reading.tolerance.limit / 2, _CHOICE_MARGIN) if is_choice else (_ROUNDING, _NOISE_MARGIN)
        if size not in self._noisy:
            self._noisy[size] = []
            for seed in (0, *range(_NOISY_RUNS)):
                with suppress(Exception):
                    self._noisy[size].append(self._make_trials(Variation(noise=RoundingNoise(size, seed))))
        calls = (call for run in self._noisy[size] for call in run[reading.trial][reading.number :][:1])
        outputs = [to_array(call.expected[reading.name]) for call in calls]
        # Two runs with the same noise differ only if the module keeps state somewhere, which is no excuse.
        if len(outputs) < 2 or error_of(outputs[0], outputs[1], reading.tolerance) > reading.tolerance.limit:
            return False
        noise = max(error_of(reading.expected, one, reading.tolerance) for one in outputs)
        return reading.error <= margin * noise

    def _settled_axes(self, entrypoint: str, output: str) -> list[bool]:
        """Return, for each axis of an output, whether the inputs' sizes settle its length."""
        entry = self._module.entry_points[entrypoint]
        shape, known = entry.graph.results[entry.output_names.index(output)].shape, entry.input_sizes().keys()
        return [isinstance(size, int) or size.symbols <= known for size in shape]

    @cached_property
    def _trials(self) -> Sequence[Trial]:
        with suppress(Exception):
            return self._make_trials(Variation())
        # The module may differentiate something without turning gradients on itself.
        return self._make_trials(Variation(with_grad=True))

    @cached_property
    def _random_outputs(self) -> Mapping[str, set[str]]:
        return {name: _random_outputs(entry) for name, entry in self._module.entry_points.items()}

    @cached_property
    def _rounded_outputs(self) -> Mapping[str, set[str]]:
        """The integer outputs that are quantities, such as audio samples or pixels, and not choices such as ids."""
        return {
            name: {
                output for output, value in zip(one.output_names, one.graph.results, strict=True) if _is_rounded(value)
            }
            for name, one in self._module.entry_points.items()
        }

    @cached_property
    def _can_be_simulated(self) -> bool:
        return not any(op.definition.opaque for op in self._module.walk())

    @cached_property
    def _half_dtypes(self) -> set[str]:
        values = (value for op in self._module.walk() for value in op.results)
        return {dtype_name(value.dtype) for value in values if is_half(value.dtype)}

    @cached_property
    def _precision(self) -> Precision:
        """The coarsest precision in the program."""
        plan = self._module.precision_plan and decode_plan(self._module.precision_plan, "the plan")
        chosen = {one.choice.precision for one in plan.decisions.values()} if plan else set()
        return max(SINGLE, *map(named_precision, {"fp32", *chosen, *self._half_dtypes, *self._own_roundings}))

    @cached_property
    def _own_roundings(self) -> set[str]:
        """The formats to which the model itself rounds activations. A last-bit error can tip one a whole step."""
        return {"fp8" if is_float8(op.result.dtype) else "int8" for op in self._module.walk() if rounds_activations(op)}


def _blank(array: np.ndarray, is_settled: Sequence[bool]) -> np.ndarray:
    """Return zeros in place of random numbers, with length 1 where chance also decides the length."""
    return np.zeros([size if settled else 1 for size, settled in zip(array.shape, is_settled, strict=False)])


def _is_rounded(value: Value) -> bool:
    """Return whether an integer tensor is made of floats that were cast."""
    pending, seen = [value], {value}
    while pending:
        current = pending.pop()
        if current.dtype.is_floating_point:
            return current is not value
        if current.dtype != torch.bool and (op := current.op) and op.kind in _KEEPING_QUANTITY:
            pending += (fresh := set(op.operands) - seen)
            seen |= fresh
    return False


def _random_outputs(entry: EntryPoint) -> set[str]:
    random: set[Value] = set()
    for op in entry.graph:
        ops = (op, *(inner for region in op.regions for inner in region.walk()))
        if any(one.definition.random for one in ops) or not random.isdisjoint(op.reads()):
            random.update(op.results)
    return {name for name, value in zip(entry.output_names, entry.graph.results, strict=True) if value in random}
