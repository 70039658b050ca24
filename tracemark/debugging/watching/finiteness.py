"""Finds where the first harmful NaN or infinity of a run arose."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from tracemark.debugging.attribution import main_origin, working_kind
from tracemark.debugging.feeding import Inputs
from tracemark.debugging.probing.probe import open_probe
from tracemark.debugging.probing.subject import OperationFailed
from tracemark.debugging.sources import Sources
from tracemark.debugging.text import Printed, as_text, note_lines, render_origin, with_inner_kernel
from tracemark.debugging.watching.harm import Harm, HarmTracker
from tracemark.debugging.watching.non_finite import Cause, NonFinite
from tracemark.support.arrays import Array
from tracemark.support.files import PathLike

_HOW = {
    Cause.INPUT: "comes in with the input {tensor!r}",
    Cause.STATE: "comes in with the state {tensor!r}",
    Cause.WEIGHT: "is stored in the weight {tensor!r}",
    Cause.CONSTANT: "is a constant",
    Cause.OVERFLOW: "is an overflow",
    Cause.POLE: "is the exact result",
    Cause.UNDEFINED: "is an undefined result",
}


@dataclass(frozen=True, slots=True)
class FiniteCheck(Printed):
    """The result of `check_finite`: where a harmful NaN or infinity arose, if one did."""

    harm: Harm | None
    """The first NaN or infinity to do harm, with the ops run singly. Its `source` has the `origin` and `cause`."""
    not_finite: tuple[str, ...]
    """The names of the outputs and updated states of the fully optimised run that hold a NaN or an infinity."""
    outputs: Mapping[str, Array] = field(repr=False, compare=False)
    """The outputs of the fully optimised run, without the updated states. There are none if it failed."""
    notes: tuple[str, ...] = ()
    """Remarks on the run, such as the error of an op that failed."""
    excerpt: tuple[str, ...] = ()
    """The call stack and source text of the expression where `harm` arose."""

    @property
    def passed(self) -> bool:
        """Whether every output is finite, and no NaN or infinity affected one."""
        return self.harm is None and not self.not_finite

    def to_json(self) -> dict[str, Any]:
        """Return the result, without the outputs, as plain data for `json.dump`."""
        harm = self.harm and _harm_json(self.harm)
        return {"passed": self.passed, "harm": harm, "not_finite": self.not_finite, "notes": self.notes}

    def __str__(self) -> str:
        return as_text([*self._finding(), *note_lines(self.notes)])

    def _finding(self) -> Iterator[str]:
        if self.harm is None and self.not_finite:
            yield f"not finite: {', '.join(self.not_finite)}"
            yield "no op does harm when run alone, so the fault is in the engine's own rewrites of the graph"
        elif self.harm is None:
            yield "no harmful NaN or infinity"
        else:
            source, changer = self.harm.source, self.harm.changed_by
            yield f"first harmful {_headline(source)} {source.origin or source.operation.name}"
            yield from (f"  {line}" for line in self.excerpt)
            elements = f"{source.count} of the {math.prod(source.shape)} elements of {source.tensor}"
            name = with_inner_kernel(source.operation.name, source.operation)
            yield f"  {name} in {source.part}: {elements}, first at {list(source.index)}"
            yield from (f"  operand {index}: {text}" for index, text in enumerate(source.operands))
            lines = sorted({(one.file_name, one.line) for one in source.operation.source_locations})
            if len(lines) > 1:
                yield f"  the op was fused from {', '.join(f'{file}:{line}' for file, line in lines)}"
            if changer and changer.origins:
                yield f"  it spoils the result of {working_kind(changer)} at {main_origin(changer)}"
            yield f"  it reaches {self.harm.reaches or 'an op that fails'}"


def check_finite(
    artifact: PathLike,
    inputs: Inputs = (),
    *,
    entrypoint: str | None = None,
    symbols: PathLike | None = None,
    source_roots: Sequence[PathLike] = (),
    threads: int | None = None,
) -> FiniteCheck:
    """Run an artifact, and find the op that made the first NaN or infinity to reach or spoil an output.

    One that does no harm, such as the `-inf` of an attention mask, is ignored. `inputs` are tensors or arrays, in a
    tuple or a dict, or the path of an `.npz` or `.npy` file. `entrypoint` names the entry point, if there are several.
    `symbols` is the symbol file of a stripped artifact. `source_roots` are more folders to search for source files.
    `threads` limits the threads that one op may use.
    """
    probe = open_probe(artifact, inputs, entrypoint, symbols, threads)
    sources, tracker = Sources(probe.table, source_roots), HarmTracker()
    try:
        with np.errstate(all="ignore"):
            for execution in probe.executions():
                tracker.see(execution)
        outputs, notes = probe.outputs(), []
    except OperationFailed as failure:
        tracker.see(failure.execution)
        if tracker.harm is None:
            raise
        outputs, notes = {}, [str(failure)]
    harm = tracker.harm
    not_finite = tuple(name for name, array in outputs.items() if not np.isfinite(array).all())
    if harm and outputs and not not_finite:
        notes.append(
            "the outputs of the fully optimised run are finite: they are spoiled, or the engine hides the fault by "
            "computing wider than the artifact says"
        )
    origin = harm and harm.source.origin
    excerpt = render_origin(origin, sources) if origin else []
    returned = {spec.name for spec in probe.signature.outputs if spec.updates is None}
    shown = {name: array for name, array in outputs.items() if name in returned}
    return FiniteCheck(harm, not_finite, shown, tuple(notes), tuple(excerpt))


def _headline(source: NonFinite) -> str:
    if math.isfinite(source.value):
        return "inf is an overflow inside a fused kernel at"
    value = str(source.value).replace("nan", "NaN")
    is_made = source.cause in (Cause.OVERFLOW, Cause.POLE, Cause.UNDEFINED)
    return f"{value} {_HOW[source.cause].format(tensor=source.tensor)}{' at' if is_made else ', read at'}"


def _harm_json(harm: Harm) -> dict[str, Any]:
    source, op, origin = harm.source, harm.source.operation, harm.source.origin
    plain = ("cause", "part", "tensor", "shape", "count", "index", "operands")
    return {
        "location": str((origin and origin.source_location) or ""),
        "origin": origin and asdict(origin),
        "op_id": op.op_id,
        "name": op.name,
        "kind": op.kind,
        "value": str(source.value),
        **{key: getattr(source, key) for key in plain},
        "changed_by": harm.changed_by and harm.changed_by.name,
        "reaches": harm.reaches,
    }
