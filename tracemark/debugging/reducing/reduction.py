"""Holds the result of `reduce`, and gives it as text and as JSON."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from tracemark.debugging.attribution import main_origin
from tracemark.debugging.sources import Sources
from tracemark.debugging.text import Printed, as_text, counted, operation_json, render_origin
from tracemark.debuginfo.locations import Origin
from tracemark.debuginfo.records import OperationRecord

SCRIPT = "reproduce.py"

_FAULTS = {
    "nan": "a NaN or an infinity on {}",
    "run": "a failed run on {}",
    "mismatch": "a wrong result on {}",
    "build": "a failed build on {}",
    "test": "a failure of {}",
}
_MOST_SHOWN = 5


@dataclass(frozen=True, slots=True)
class Reduction(Printed):
    """The result of `reduce`: the ops that are left, and what the folder holds of the model's own values."""

    folder: str
    """The path of the folder that was written."""
    fault: str
    """The kind of fault: `"nan"`, `"run"`, `"mismatch"`, `"build"` or `"test"`."""
    engine: str
    """The engine with its version, or the test."""
    symptom: str
    """The error or the wrong value that the folder's model gives."""
    part: str
    """The name of the graph that the ops are from."""
    operations: tuple[OperationRecord, ...]
    """The record of each op that is left, including those inside control flow."""
    original_ops: int
    """The number of ops that the entry point had."""
    real_inputs: tuple[str, ...]
    """The tensors in the folder that were computed from the real inputs, since random ones do not show the fault."""
    real_weights: tuple[str, ...]
    """The same for the weights, and the tensors that were computed from them alone."""
    excerpts: Mapping[Origin, Sequence[str]] = field(repr=False, compare=False)
    """The call stack and source text of the main origin of each op."""

    def to_json(self) -> dict[str, Any]:
        """Return the result as plain data for `json.dump`."""
        plain = {one.name: getattr(self, one.name) for one in fields(self) if one.name != "excerpts"}
        return plain | {"operations": list(map(operation_json, self.operations))}

    def __str__(self) -> str:
        script = os.path.join(self.folder, SCRIPT)
        return as_text([*self._finding(_MOST_SHOWN), f"wrote {self.folder}; to see the fault, run python {script}"])

    def _finding(self, most_shown: int | None = None) -> Iterator[str]:
        fault = _FAULTS[self.fault].format(self.engine)
        yield f"reduced {counted(self.original_ops, 'op')} to {len(self.operations):,}, with {fault}"
        yield f"  {self.symptom}"
        names: dict[Origin | None, list[str]] = {}
        for op in self.operations:
            names.setdefault(main_origin(op), []).append(op.name)
        for origin, group in list(names.items())[:most_shown]:
            yield f"{', '.join(group)} in {self.part}" + (f", from {origin}" if origin else "")
            yield from (f"  {line}".rstrip() for line in (self.excerpts[origin] if origin else ()))
        if most_shown and len(names) > most_shown:
            yield f"and {counted(len(names) - most_shown, 'more expression')}"
        yield from self._privacy()

    def _privacy(self) -> Iterator[str]:
        if not self.real_inputs and not self.real_weights:
            yield "the folder holds no real weights or inputs"
            return
        yield "THE FOLDER HOLDS REAL VALUES, because random ones do not show the fault"
        if self.real_weights:
            yield f"  your weights, or tensors computed from them: {', '.join(self.real_weights)}"
        if self.real_inputs:
            yield f"  your inputs, or tensors computed from them and the weights: {', '.join(self.real_inputs)}"


def source_lines(operations: Sequence[OperationRecord], sources: Sources) -> dict[Origin, Sequence[str]]:
    return {origin: render_origin(origin, sources) for origin in dict.fromkeys(map(main_origin, operations)) if origin}


def readme(result: Reduction) -> str:
    """Return the text for the folder, which shows every op."""
    advice = f"To see the fault, run python {SCRIPT}, which exits with 0 once it is gone."
    if result.fault == "test":
        advice += " It runs the test, which this folder does not hold, in the directory that you are in."
    return as_text([*result._finding(), "", advice, ""])
