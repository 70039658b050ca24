"""Finds the source line behind an output that fails the check."""

import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from tracemark.converter.capture.source_files import is_machinery, portable_name
from tracemark.converter.checking.trials import EagerEntry
from tracemark.converter.checking.verdicts import Reading
from tracemark.converter.fx.arrays import to_array
from tracemark.converter.fx.torch_private import NonStrictTorchFunctionHandler, compiling_state_context
from tracemark.errors import TracemarkError
from tracemark.ir import Module
from tracemark.support.differences import error_of

if TYPE_CHECKING:
    from tracemark.converter.converter import Converter

_HIDDEN_STATE = (
    "The module's result changes between calls, through state that an export cannot see, "
    "such as a global variable or Python's own random numbers"
)
_FAST_PATH_ADVICE = (
    "nn.TransformerEncoder leaves zeros in padded positions only when it is neither traced nor recording gradients; "
    "build it with enable_nested_tensor=False"
)


@dataclass(frozen=True, slots=True)
class Blame:
    module: Module
    converter: "Converter"
    entries: Mapping[str, EagerEntry]
    save_unchecked: Callable[[Path], None]
    """A function that writes an asset with records, for when the artifact has none or cannot be run."""

    def cause_of(self, reading: Reading, artifact: Path | None, is_simulated: bool) -> str:
        """Name the cause in a few lines, or return "" if every op proves right, so that only rounding has added up."""
        entry = self.module.entry_points[reading.call.entrypoint]
        made = f"{reading.name} is made at {entry.outputs[entry.output_names.index(reading.name)].origin}"
        eager = self.entries.get(entry.name)
        if eager and (cause := _HIDDEN_STATE if reading.call.is_repeat else _cause_in_python(eager, reading)):
            return f"{cause}\n{made}"
        if reading.number or (comparison := self._compared(reading, artifact, is_simulated)) is None:
            return made
        if comparison.faults or (comparison.first and reading.tolerance.is_narrow):
            return str(comparison)
        only_rounding = comparison.checks and any(one.stepwise_error > one.tolerance for one in comparison.outputs)
        if only_rounding and not reading.tolerance.is_narrow:
            return ""
        return f"{comparison}\n{made}" if comparison.diverged else made

    def _compared(self, reading: Reading, artifact: Path | None, is_simulated: bool) -> Any:
        # The debugger is built on the converter, so it can be imported only once that has loaded.
        from tracemark.debugging import compare

        name, inputs = reading.call.entrypoint, {name: to_array(one) for name, one in reading.call.inputs.items()}
        if artifact:
            with suppress(TracemarkError):
                return compare(self.converter, artifact, inputs, entrypoint=name, simulate=is_simulated)
        with tempfile.TemporaryDirectory() as folder, suppress(TracemarkError):
            self.save_unchecked(scratch := Path(folder, "model.tmk"))
            comparison = compare(self.converter, scratch, inputs, entrypoint=name, simulate=is_simulated)
            return comparison if comparison.faults or is_simulated else None
        return None


def _cause_in_python(eager: EagerEntry, reading: Reading) -> str | None:
    """Describe the cause if the module gives another result when it is run again, or takes itself to be traced."""

    def run(*contexts: AbstractContextManager[Any]) -> tuple[bool, list[str]]:
        with eager.as_converted(), torch.no_grad(), ExitStack() as stack, suppress(Exception):
            for context in contexts:
                stack.enter_context(context)
            call, lines = _lines_of(partial(eager.call, list(reading.call.inputs.values())))
            error = error_of(reading.expected, to_array(call.expected[reading.name]), reading.tolerance)
            return error > reading.tolerance.limit, lines
        return False, []

    differs, own_lines = run()
    if differs:
        return _HIDDEN_STATE
    differs, traced_lines = run(compiling_state_context(), NonStrictTorchFunctionHandler())
    if not differs:
        return None
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(own_lines, traced_lines, strict=False))
    shared = [line for line, _ in pairs]
    callers = [line for line in shared if not line.startswith("torch/")]
    place = ", called from ".join(dict.fromkeys([*shared[-1:], *callers[-1:]]))
    advice = f"\n{_FAST_PATH_ADVICE}" * ("torch/nn/modules/transformer.py" in place)
    return f"The module goes another way when it is traced, after {place}{advice}"


def _lines_of(call: Callable[[], Any]) -> tuple[Any, list[str]]:
    """Make the call, and return its result with each line of a `forward` that it runs."""
    lines: list[str] = []
    name_of = cache(portable_name)

    def step(frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code.co_name != "forward" or is_machinery(name := name_of(frame.f_code.co_filename)):
            return None
        if event == "line":
            lines.append(f"{name}:{frame.f_lineno}")
        return step

    debugger = sys.gettrace()
    sys.settrace(step)
    try:
        return call(), lines
    finally:
        sys.settrace(debugger)
