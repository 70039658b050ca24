"""Walks a reference and a subject side by side, and gives each result its verdict.

A result that is wrong only where it saturated gets no verdict at first. The reference goes on from its own values in
those places, so the ops that read the result match only if they drop the difference, as a ReLU does with negatives.
If one of them does not match, the op that clipped is blamed.
"""

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from tracemark.debugging.attribution import Cost, cost, fx_values, main_origin, working_kind
from tracemark.debugging.comparing.comparison import Comparison, OpCheck, OutputCheck, Verdict
from tracemark.debugging.comparing.reference import Expectation, Limits, Reference, Run, StoredValue, output_label
from tracemark.debugging.probing.subject import Execution, Role, Subject, Tensor
from tracemark.debugging.sources import Sources
from tracemark.debugging.text import render_origin
from tracemark.debuginfo.locations import Origin
from tracemark.debuginfo.records import OperationRecord
from tracemark.errors import ArtifactError, ExecutionError
from tracemark.support import differences
from tracemark.support.arrays import Array
from tracemark.support.differences import EXACT, Precision, Tolerance, error_of, is_integral
from tracemark.support.terminal import progress

_NOISE_MARGIN = 8


@dataclass(frozen=True, slots=True)
class Cone:
    """The ops that went into a tensor since the last checked tensors. An error in it is the fault of one of them."""

    operations: tuple[OperationRecord, ...] = ()
    leaves: tuple[Tensor, ...] = ()
    """The weights and inputs that they read."""
    precision: Precision = EXACT
    follows: frozenset[str] = frozenset()
    """The labels of the checked tensors that they read."""


@dataclass(frozen=True, slots=True)
class Comparable:
    """A tensor that holds a label or is an output, and so can be checked against the reference."""

    label: str
    part: str
    operation: OperationRecord
    tensor: Tensor
    cone: Cone


@dataclass(frozen=True, slots=True)
class _Suspect:
    """An op whose quantised result was clipped, which later ops may or may not make up for."""

    position: int
    """The index of the op's check."""
    blamed: OpCheck
    """The check that takes its place if the clipping turns out to matter."""
    precision: Precision


def check_against(reference: Reference, subject: Subject, limits: Limits, sources: Sources) -> Comparison:
    """Check each op of the subject, and then its outputs, against the reference."""
    checker = _Checker(reference, subject, limits)
    try:
        with np.errstate(all="ignore"):
            checker.check_ops()
            outputs = checker.check_outputs()
    except ExecutionError as error:
        # A wrong value often makes a later op fail, and is the more useful of the two to know.
        if not any(one.verdict is Verdict.MAKES_ERROR for one in checker.checks):
            raise
        outputs = ()
        checker.notes.append(f"the comparison stopped early: {error}")
    result = Comparison(subject.signature.name, tuple(checker.checks), outputs, (*reference.notes, *checker.notes))
    first = result.first
    return replace(result, excerpt=tuple(render_origin(first.origin, sources))) if first else result


def comparable_tensors(executions: Iterable[Execution], labels: Set[str]) -> Iterator[Comparable]:
    """Yield the first tensor of a run to hold each of the labels, and each output."""
    cones: WeakKeyDictionary[Tensor, Cone] = WeakKeyDictionary()
    unseen = set(labels)
    for execution in executions:
        op = execution.operation
        cone = Cone() if op.kind in ("Shape", "Size") else _cone_of(execution, cones)
        for tensor, names in zip(execution.results, fx_values(op), strict=False):
            checked = [name for name in dict.fromkeys(names) if name in unseen]
            unseen.difference_update(checked)
            cones[tensor] = Cone(follows=frozenset(checked)) if checked else cone
            # Each label after the first is another name for a tensor that has been checked.
            own = replace(cone, follows=cone.follows.union(checked))
            for label in (*checked, *map(output_label, tensor.delivers)):
                yield Comparable(label, execution.part, op, tensor, own)


def _cone_of(execution: Execution, cones: WeakKeyDictionary[Tensor, Cone]) -> Cone:
    own = tuple(tensor for tensor in execution.operands if tensor.role is not Role.RESULT)
    parts = [cones[tensor] for tensor in execution.operands if tensor in cones]
    parts.append(Cone((execution.operation,), own, execution.precision))
    return Cone(
        tuple({id(op): op for part in parts for op in part.operations}.values()),
        tuple(dict.fromkeys(leaf for part in parts for leaf in part.leaves)),
        max(part.precision for part in parts),
        frozenset().union(*(part.follows for part in parts)),
    )


class _Checker:
    def __init__(self, reference: Reference, subject: Subject, limits: Limits) -> None:
        self._reference = reference
        self._subject = subject
        self._limits = limits
        self._coarsest: Precision = EXACT
        self._is_sound = True
        self._adopted: list[OpCheck] = []
        self._suspects: dict[str, list[_Suspect]] = {}
        """By label, the ops whose clipping a tensor carries."""
        self._outputs: dict[str, tuple[Array, float]] = {}
        self.checks: list[OpCheck] = []
        self.notes: list[str] = []

    def check_ops(self) -> None:
        labels = self._reference.pair_with(self._subject)
        outputs = {output_label(spec.name): spec.name for spec in self._subject.signature.outputs}
        stream, early = comparable_tensors(self._subject.executions(), labels), dict[str, Comparable]()
        with progress("comparing", len(labels) + len(outputs)) as advance:
            for expected in self._reference.expectations():
                actual = _take(expected.label, stream, early)
                check = self._check(expected.within(actual.tensor.array.shape), actual, expected.label in outputs)
                if expected.label in outputs:
                    own = expected.arrays[Run.OWN]
                    is_free = check.verdict is Verdict.UNSPECIFIED
                    self._outputs[outputs[expected.label]] = own, 0.0 if is_free else check.accumulated_error
                # An output that was checked as an op's result is now equal by construction.
                if expected.label not in outputs or check.local_error:
                    self.checks.append(check)
                advance(1)

    def check_outputs(self) -> tuple[OutputCheck, ...]:
        found, source, outputs = self._subject.outputs(), self._reference.source_outputs(), []
        for name in (spec.name for spec in self._subject.signature.outputs):
            expected, stepwise = self._outputs[name]
            tolerance = self._limits.of_run(self._coarsest, is_integral(expected))
            error = error_of(expected, found[name], tolerance)
            if self._adopted and error > tolerance.limit:
                error = stepwise
            export_error = error_of(source[name], expected, tolerance) if name in source and not self._adopted else 0.0
            outputs.append(OutputCheck(name, error, tolerance.limit, stepwise, export_error))
        if self._adopted:
            first, others = self._adopted[0], len(self._adopted) - 1
            self.notes.append(
                f"{first.details[0]} at {first.origin}{f' and at {others} more' if others else ''}, so the reference "
                "went on from the artifact's value, and outputs are judged with the ops run one at a time"
            )
        return tuple(outputs)

    def _check(self, expected: Expectation, actual: Comparable, is_output: bool) -> OpCheck:
        found, integral = actual.tensor.array, is_integral(expected.arrays[Run.LOCAL])
        suspects = [one for label in sorted(actual.cone.follows) for one in self._suspects.get(label, ())]
        precision = max(expected.precision, actual.cone.precision, *(one.precision for one in suspects))
        self._coarsest = max(self._coarsest, precision)
        tolerance, overall = self._limits.of_op(precision, integral), self._limits.of_run(self._coarsest, integral)
        local = error_of(expected.arrays[Run.LOCAL], found, tolerance)
        accumulated = error_of(expected.arrays[Run.OWN], found, overall)
        is_wrong, has_drifted = local > tolerance.limit, accumulated > overall.limit
        op, origin = actual.operation, _responsible_origin(actual, expected.origin)
        verdict = Verdict.PASSES_ON if has_drifted else Verdict.MATCHES
        check = OpCheck(actual.part, op.op_id, op.name, origin, verdict, local, accumulated, tolerance.limit)
        if is_wrong and precision.is_quantized and not is_output and _is_only_clipped(expected, found, tolerance):
            blamed = _as_fault(check, expected, actual, tolerance)
            self._suspects[expected.label] = suspects or [_Suspect(len(self.checks), blamed, precision)]
            return _apart_from_clipping(check, expected, found, tolerance, overall)
        if is_wrong or expected.is_random:
            excuse = _why_unspecified(expected, found, Run.LOCAL, tolerance, precision)
        else:
            may_amplify = has_drifted and self._is_sound
            excuse = _why_unspecified(expected, found, Run.OWN, overall, self._coarsest) if may_amplify else None
        if excuse:
            check = replace(check, verdict=Verdict.UNSPECIFIED, details=(excuse,))
        elif is_wrong and suspects:
            check = replace(check, verdict=Verdict.PASSES_ON)
            for suspect in suspects:
                self.checks[suspect.position] = suspect.blamed
        elif is_wrong:
            check = _as_fault(check, expected, actual, tolerance)
        if found.shape == expected.arrays[Run.LOCAL].shape and local:
            expected.adopt(Run.LOCAL, found, is_wrong)
        if excuse and (has_drifted or expected.is_random) and found.shape == expected.arrays[Run.OWN].shape:
            expected.adopt(Run.OWN, found, True)
            self._adopted.append(check)
        self._is_sound &= check.verdict in (Verdict.MATCHES, Verdict.UNSPECIFIED)
        return check


def _take(label: str, stream: Iterator[Comparable], early: dict[str, Comparable]) -> Comparable:
    """Advance the subject to a label. Its order is nearly the reference's, so few tensors have to wait in `early`."""
    while label not in early:
        if (actual := next(stream, None)) is None:
            raise ArtifactError(f"the artifact is damaged: no op gives {label}")
        early[actual.label] = actual
    return early.pop(label)


def _responsible_origin(actual: Comparable, last: Origin) -> Origin:
    """Return the origin to report: the op's work, even if it ends in a change of layout, as attention does."""
    op = actual.operation
    if cost(last.torch_op) is Cost.MOVEMENT and cost(working_kind(op)) is not Cost.MOVEMENT:
        return main_origin(op, actual.tensor.name) or last
    return next((one for one in op.origins if _same_node(one, last)), last)


def _same_node(one: Origin, other: Origin) -> bool:
    return (one.fx_node, one.torch_op) == (other.fx_node, other.torch_op)


def _why_unspecified(
    expected: Expectation, found: Array, run: Run, tolerance: Tolerance, precision: Precision
) -> str | None:
    """Return why a result that differs from the reference's in a run is not wrong, or None if it is."""
    wanted = expected.arrays[run]
    if expected.is_random and wanted.ndim == found.ndim:
        return "chance decides the result"
    if wanted.shape != found.shape:
        return None
    if run is Run.LOCAL and expected.is_a_tie(found):
        return "a tie decides the result"
    if expected.is_stepped or is_integral(wanted):
        return "rounding decides the result" if run is Run.OWN else None
    noise = expected.noise(run, precision.epsilon)
    # The ordinary rounding of an op that does not magnify it is for the tolerance to allow, or not.
    if noise is None or error_of(wanted, wanted + noise, tolerance) <= _NOISE_MARGIN * precision.epsilon:
        return None
    is_noise = error_of(wanted, found, tolerance, _NOISE_MARGIN * noise) <= tolerance.limit
    return "rounding decides the result" if is_noise else None


def _is_only_clipped(expected: Expectation, found: Array, tolerance: Tolerance) -> bool:
    wanted = expected.arrays[Run.LOCAL]
    if is_integral(wanted) or expected.is_random or any(one.shape != found.shape for one in expected.arrays.values()):
        return False
    return error_of(_saturated(wanted, found), found, tolerance) <= tolerance.limit


def _apart_from_clipping(
    check: OpCheck, expected: Expectation, found: Array, tolerance: Tolerance, overall: Tolerance
) -> OpCheck:
    """Return the check with the clipping left out, and let the reference's local run go on without it too."""
    local = error_of(_saturated(expected.arrays[Run.LOCAL], found), found, tolerance)
    accumulated = error_of(_saturated(expected.arrays[Run.OWN], found), found, overall)
    expected.adopt(Run.LOCAL, _unclipped(found, expected.arrays[Run.LOCAL]), False)
    verdict = Verdict.PASSES_ON if accumulated > overall.limit else Verdict.MATCHES
    return replace(check, verdict=verdict, local_error=local, accumulated_error=accumulated)


def _saturated(expected: Array, found: Array) -> Array:
    """Return the expected values, clipped to the range of the found ones."""
    return np.clip(expected, found.min(), found.max()).astype(expected.dtype)


def _unclipped(found: Array, expected: Array) -> Array:
    """Return the found values, with the expected ones wherever those lie beyond their range."""
    is_beyond = (expected < found.min()) | (expected > found.max())
    return np.where(is_beyond, expected.astype(found.dtype), found)


def _as_fault(check: OpCheck, expected: Expectation, actual: Comparable, tolerance: Tolerance) -> OpCheck:
    origin = check.origin
    details = [differences.worst_element(expected.arrays[Run.LOCAL], actual.tensor.array, tolerance)]
    culprit = _wrong_stored_value(expected.stored, actual.cone, tolerance)
    if culprit and culprit.origin is None:
        details.append(f"the weight {culprit.name!r} differs")
    elif expected.weights:
        details.append(f"it depends on the weights {', '.join(map(repr, dict.fromkeys(expected.weights)))}")
    if culprit and culprit.origin:
        details.append(f"this expression left no op, and the artifact has a wrong value in its place, read at {origin}")
        origin = culprit.origin
    covers = tuple(one for one in dict.fromkeys(expected.covers) if not _same_node(one, origin))
    return replace(check, origin=origin, verdict=Verdict.MAKES_ERROR, details=tuple(details), covers=covers)


def _wrong_stored_value(expected: Sequence[StoredValue], cone: Cone, tolerance: Tolerance) -> StoredValue | None:
    """Return the first value that the cone's ops should have read, if they read another of its size instead."""
    if _has_rescaled_weights(cone):
        return None
    tolerance = replace(tolerance, is_averaged=False)

    def agree(one: Array, other: Array) -> bool:
        # The artifact may lay a weight out in any way.
        return _alike(one, other) and error_of(_sorted(one), _sorted(other), tolerance) <= tolerance.limit

    strangers = [leaf for leaf in cone.leaves if not any(agree(one.array, leaf.array) for one in expected)]
    for one in expected:
        rivals = (leaf for leaf in strangers if _alike(one.array, leaf.array))
        is_replaced = any(leaf.array.size > 1 or leaf.name == one.name for leaf in rivals)
        if is_replaced and not any(agree(one.array, leaf.array) for leaf in cone.leaves):
            return one
    return None


def _has_rescaled_weights(cone: Cone) -> bool:
    folded = (op for op in cone.operations if "batch" not in op.kind.lower())
    return any("batch_norm" in origin.torch_op for op in folded for origin in op.origins)


def _alike(one: Array, other: Array) -> bool:
    return one.size == other.size and is_integral(one) == is_integral(other)


def _sorted(array: Array) -> Array:
    return np.sort(array if array.dtype.kind in "biuf" else array.astype(np.float32), axis=None)
