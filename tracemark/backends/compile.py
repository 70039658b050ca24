"""Compiles a module for a target.

A back end is a `Target` and a writer. `compile_for` joins them: it gives the `Build` that every writer takes.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import count

from tracemark.backends.build import Build
from tracemark.backends.onnx.model import emit_part
from tracemark.backends.stripping import without_names
from tracemark.debuginfo.records import DebugInfoRecord, frames_in
from tracemark.debuginfo.source_files import SourceFile
from tracemark.errors import UsageError, warn
from tracemark.formats.artifact import HALF_PRECISIONS, TARGET, State
from tracemark.formats.debug_table import DebugTable
from tracemark.ir import Module
from tracemark.ir.module import tensor_spec
from tracemark.passes.manager import PassManager
from tracemark.passes.pipeline import CHECK_CONDITIONS, CHECK_SHAPES, lowering_passes
from tracemark.passes.precision.notes import MEANT_FOR
from tracemark.passes.target import Target

_DEBUG_LEVELS = ("none", "locations", "source")


def compile_for(module: Module, target: Target, debug: str = "locations", manager: PassManager | None = None) -> Build:
    """Lower a copy of the module to the ops that the target runs, and emit it as ONNX graphs with debug records.

    `debug` is "none", "locations" or "source". A `manager` gets the passes' timings.
    """
    if debug not in _DEBUG_LEVELS:
        raise UsageError(f"the debug level {debug!r} is unknown; choose one of: {', '.join(_DEBUG_LEVELS)}")
    lowered, passes = module.clone(), lowering_passes(target)
    if target.checks_sizes:
        passes = [CHECK_CONDITIONS, *passes, CHECK_SHAPES]
    if lowered.entry_points:
        (manager or PassManager()).run(lowered, passes)
    return _emit(lowered, target, debug)


def _emit(module: Module, target: Target, debug: str) -> Build:
    entries, numbers = module.entry_points, count() if target.numbers_across_parts else None
    emitted = {name: emit_part(entry, target, module.sources, numbers) for name, entry in entries.items()}
    for name, (part, _) in emitted.items():
        part.proto.metadata_props.add(key=TARGET, value=target.name)
        notes = {note for op in entries[name].graph.walk() for note in op.notes}
        if halves := sorted(text for key, text in notes if key == MEANT_FOR):
            part.proto.metadata_props.add(key=HALF_PRECISIONS, value=" and ".join(halves))
    records = [record for _, record in emitted.values()]
    build = Build(
        tuple(module.all_routes().values()),
        {name: part for name, (part, _) in emitted.items()},
        tuple(State(tensor_spec(name, initial.type), initial.data) for name, initial in module.states.items()),
        DebugTable() if debug == "none" else _debug_table(module, records, embed=debug == "source"),
        provider=target.provider,
    )
    return without_names(build)[0] if debug == "none" else build


def _debug_table(module: Module, makers: Sequence[Callable[[], DebugInfoRecord]], embed: bool) -> DebugTable:
    records = tuple(make() for make in makers)
    return DebugTable(records, _sources(records, module.sources, embed), precision_plan=module.precision_plan)


def _sources(records: Sequence[DebugInfoRecord], known: Mapping[str, SourceFile], embed: bool) -> dict[str, SourceFile]:
    """Return the source files that the records name. With `embed`, each holds the lines that they point at."""
    numbers: dict[str, set[int]] = {}
    for frame in frames_in(records):
        numbers.setdefault(frame.file_name, set()).update(range(frame.line, max(frame.line, frame.end_line) + 1))
    files = {name: known.get(name, SourceFile("")) for name in sorted(numbers)}
    if embed and (missing := [name for name, file in files.items() if not file.lines]):
        warn(f"the text that was exported is not at hand, and so is not embedded, for {', '.join(missing)}")
    return {
        name: SourceFile(file.sha256, {n: file.lines[n] for n in sorted(numbers[name]) if embed and n in file.lines})
        for name, file in files.items()
    }
