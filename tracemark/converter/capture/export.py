"""Wraps `torch.export.export`, to put exact source ranges on every node and record what tracing would lose."""

import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice, takewhile
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch
from torch.export import AdditionalInputs, ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.proxy import TracerBase

from tracemark.converter.capture.assignments import tracing_assignments
from tracemark.converter.capture.dry_run import DryRunner
from tracemark.converter.capture.examples import Examples, prepare_examples, tracing_on
from tracemark.converter.capture.frozen_state import (
    SET_UP_KEY,
    check_attributes,
    check_streams,
    copy_set_up_tensors,
    random_states,
)
from tracemark.converter.capture.meta_weights import export_with_stand_ins
from tracemark.converter.capture.module_state import Attribute, restoring, sparing_real_tensors
from tracemark.converter.capture.saved_programs import describe_wrong_object
from tracemark.converter.capture.size_questions import conditions_from, recording_questions, sizes_asked_about
from tracemark.converter.capture.sizes_as_text import refusing_sizes_as_keys
from tracemark.converter.capture.source_files import FileNames, RunningTexts, is_machinery
from tracemark.converter.capture.substitutes import Substituting
from tracemark.converter.capture.torch_patches import (
    noting_contiguous_calls,
    recurrent_shape_rules,
    without_layout_guards,
)
from tracemark.converter.capture.widening import trace_widened
from tracemark.converter.fx.torch_private import (
    TRACING,
    InstructionTranslator,
    node_indices_by_line,
)
from tracemark.converter.shapes.carried_sizes import ASKED_KEY
from tracemark.converter.shapes.conditions import CONDITIONS_KEY
from tracemark.converter.shapes.input_sizes import MINIMUMS_KEY, SIZE_NAMES_KEY, given_minimums, size_names
from tracemark.debuginfo.locations import SourceLocation, innermost_location
from tracemark.errors import UsageError

STACK_KEY = "tracemark.stack"
"""Under `node.meta["custom"]`, which survives saving: the fields of each SourceLocation, innermost first."""
MODULE_KEY = "tracemark.module"
"""In the same place, if torch's own record of the node's module is missing: that module's path and class."""
DIGESTS_KEY = "tracemark.digests"
"""Under the program's own `meta["custom"]`: the digest of each source file, by name."""

_SIMULATED_KEY = "tracemark.simulated"

_Frame = tuple[str, int, int, int, int, str]
_Positions = tuple[int | None, int | None, int | None, int | None]

_RELAYS = (
    *("__bool__", "__torch_function__", "handle_torch_function"),
    *("_tensor_min_max", "<lambda>", "sym_max", "sym_min"),
)
"""The functions of torch through which a model's `if n:`, `min` and `max` reach a comparison of sizes."""
_SIMULATORS = ("run_node", "generic_jump.<locals>.inner")
"""The functions in which Dynamo makes a comparison, or takes a branch, for the code that it simulates."""


def export(
    module: torch.nn.Module,
    args: tuple[Any, ...] | list[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **options: Any,
) -> ExportedProgram:
    """Export a module as `torch.export.export` does, and record the exact source range of every op.

    `args` and `kwargs` are example arguments of `forward`, and `dynamic_shapes` says which of their sizes may vary.
    Other `options`, such as `strict`, go to `torch.export.export`, whose errors pass through. The result is an ordinary
    `ExportedProgram`, for `Converter.add_exported_program` or `torch.export.save`.

    The program also records the sizes at which the module's Python would take another branch, so that the converted
    model can refuse them. A module whose later calls depend on attributes that `forward` changes is refused with a
    `ConversionError`. The module is left as it was.
    """
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise UsageError(f"expected a torch.nn.Module, not {type(module).__name__}{describe_wrong_object(module)}")
    examples = prepare_examples(module, args, kwargs, dynamic_shapes)
    with TRACING, recurrent_shape_rules():
        recorder = _Recorder(module, sys._getframe())
        trace = partial(_trace, recorder, module, options)
        program = export_with_stand_ins(module, partial(trace_widened, module, examples, trace))
    if isinstance(dynamic_shapes, AdditionalInputs):
        dynamic_shapes.verify(program)
    copy_set_up_tensors(program)
    return program


def _trace(
    recorder: "_Recorder", module: torch.nn.Module, options: dict[str, Any], examples: Examples
) -> ExportedProgram:
    changes: list[Attribute] = []
    is_strict, before = options.get("strict"), random_states()
    with (
        tracing_on(module, examples),
        nullcontext() if is_strict else tracing_assignments(module),
        restoring(module) as state,
        sparing_real_tensors(),
        # torch puts some attributes back before it returns, so they are looked at as the graph ends.
        _recording(recorder, on_output=lambda: changes.extend(state.changes())),
        recording_questions(recorder.locate_comparison) as questions,
        without_layout_guards(),
        noting_contiguous_calls(),
        refusing_sizes_as_keys(),
        nullcontext() if is_strict else Substituting(),
    ):
        program = torch.export.export(
            module, examples.args, examples.kwargs, dynamic_shapes=examples.dynamic_shapes, **options
        )
    meta = program.graph_module.meta
    custom = meta["custom"] = {**meta.get("custom", {}), **recorder.definition_of(module)}
    custom[SIZE_NAMES_KEY] = examples.size_names(program) | size_names(program)
    custom[DIGESTS_KEY] = recorder.texts.digests()
    custom[MINIMUMS_KEY] = given_minimums(program, examples.flat_shapes)
    runner = DryRunner(module, program)
    check_streams(runner, drew_random_numbers=random_states() != before)
    # A strict export only simulates the module, so what that would change has not been seen.
    if changes or is_strict:
        custom[SET_UP_KEY] = check_attributes(runner, changes)
    custom[ASKED_KEY], custom[CONDITIONS_KEY] = sizes_asked_about(questions), conditions_from(questions, runner)
    return program


@contextmanager
def _recording(recorder: "_Recorder", on_output: Callable[[], None]) -> Iterator[None]:
    # torch has no hook for this: its own traces keep only the frames named `forward`, and no columns.
    original, thread = TracerBase.create_node, threading.get_ident()

    def create_node(tracer: TracerBase, *args: Any, **kwargs: Any) -> Node:
        node = original(tracer, *args, **kwargs)
        if threading.get_ident() == thread:
            if node.op.startswith("call_"):
                recorder.record(tracer, node)
            elif node.op == "output":
                on_output()
        return node

    with mock.patch.object(TracerBase, "create_node", create_node):
        yield


class _Recorder:
    """Writes the model's call stack into each node as it is traced.

    Strict exports and control-flow bodies are not run but simulated by Dynamo, whose graph is then run. So a node's
    frames are those that Dynamo simulated for it, if any, inside those that are really running.
    """

    def __init__(self, root: torch.nn.Module, outermost: FrameType) -> None:
        self._outermost = outermost
        self._paths = {id(module): path for path, module in root.named_modules()}
        self._nodes: dict[tuple[Graph, str], dict[int, Node]] = {}
        self._file_name = FileNames()
        self.texts = RunningTexts()
        self._frames: dict[tuple[int, int], tuple[CodeType, _Frame | None]] = {}

    def record(self, tracer: TracerBase, node: Node) -> None:
        custom = node.meta.get("custom") or {}
        if STACK_KEY in custom:
            return
        simulated = self._simulation(tracer)
        if simulated:
            node.meta[_SIMULATED_KEY] = simulated
        running = []
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self._outermost:
            if described := self._running_frame(frame):
                running.append(described)
            elif not simulated and not running and (replayed := self._replayed_node(frame)):
                simulated = replayed.meta.get(_SIMULATED_KEY)
                if not simulated and STACK_KEY in replayed.meta.get("custom", {}):
                    node.meta["custom"] = {**replayed.meta["custom"], **custom}
                    return
            frame = frame.f_back
        if simulated:
            node.meta["custom"] = {**custom, **simulated, STACK_KEY: [*simulated[STACK_KEY], *running]}
        elif running:
            node.meta["custom"] = {**custom, STACK_KEY: running}

    def locate_comparison(self, frame: FrameType) -> SourceLocation | None:
        """Locate the model's expression for which this frame compares sizes, unless torch does so for its own ends."""
        while frame.f_code.co_name in _RELAYS and frame.f_back and not self._running_frame(frame):
            frame = frame.f_back
        stack: Iterable[_Frame | None] = ()
        if self._running_frame(frame):
            callers = (one for one, _ in traceback.walk_stack(frame))
            stack = map(self._running_frame, takewhile(lambda one: one is not self._outermost, callers))
        elif frame.f_code.co_qualname in _SIMULATORS:
            stack = (self._simulation(InstructionTranslator.current_tx().output.current_tracer) or {})[STACK_KEY]
        return innermost_location(tuple(SourceLocation(*one) for one in stack if one))

    def definition_of(self, module: torch.nn.Module) -> dict[str, Any]:
        """Record the line that defines `forward`, to stand for ops that no expression made."""
        code = getattr(inspect.unwrap(module.forward), "__code__", None)
        frame = code and self._describe(code, (code.co_firstlineno, None, None, None))
        return {STACK_KEY: [frame] if frame else [], MODULE_KEY: ("", _class_name(module))}

    def _running_frame(self, frame: FrameType) -> _Frame | None:
        code = frame.f_code
        if (known := self._frames.get((id(code), frame.f_lasti))) is None:
            # The tracer calls the model through a lambda that it builds with `eval`, and Dynamo builds its guards so.
            is_wrapper = (code.co_name, code.co_names) == ("<lambda>", ("fn",))
            is_shim = code.co_filename == "<string>" and (is_wrapper or code.co_qualname.startswith("___make_guard"))
            positions = next(islice(code.co_positions(), frame.f_lasti // 2, None))
            # Holding the code keeps its id from being reused.
            known = self._frames[id(code), frame.f_lasti] = code, None if is_shim else self._describe(code, positions)
        return known[1]

    def _replayed_node(self, frame: FrameType) -> Node | None:
        """Return the node that a GraphModule's generated code is in the middle of."""
        module: Any = frame.f_locals.get("self") if frame.f_code.co_filename.startswith("<eval_with_key>") else None
        if not isinstance(module, GraphModule) or not (indices := node_indices_by_line(module)):
            return None
        # A graph gets new code when it changes.
        if (key := (module.graph, frame.f_code.co_filename)) not in self._nodes:
            self._nodes[key] = dict(enumerate(module.graph.nodes))
        return self._nodes[key].get(indices.get(frame.f_lineno - frame.f_code.co_firstlineno, -1))

    def _simulation(self, tracer: TracerBase) -> dict[str, Any] | None:
        if (output := getattr(tracer, "output_graph", None)) is None:
            return None
        found: dict[str, Any] = {STACK_KEY: []}
        frame = output.current_tx
        while frame is not None:
            where = frame.current_instruction.positions
            if where and (described := self._describe(frame.f_code, tuple(where))):
                found[STACK_KEY].append(described)
            is_forward = frame.f_code.co_name == "forward"
            owner = getattr(frame.symbolic_locals.get("self"), "value", None) if is_forward else None
            if id(owner) in self._paths:
                found.setdefault(MODULE_KEY, (self._paths[id(owner)], _class_name(owner)))
            frame = frame.parent
        return found

    def _describe(self, code: CodeType, positions: _Positions) -> _Frame | None:
        line, end_line, start, end = positions
        name = self._file_name(code.co_filename)
        if not line or is_machinery(name):
            return None
        lines = self.texts.lines_of(code, name)
        column, end_column = _column(lines, line, start), _column(lines, end_line, end)
        if not (column and end_column):
            column = end_column = 0
        return name, line, column, end_line or 0, end_column, code.co_name


def _column(lines: Sequence[str], line: int | None, byte_offset: int | None) -> int:
    """Convert Python's offset in UTF-8 bytes to a column counted from 1. Without the line's text, return 0."""
    text = lines[line - 1].encode() if line and line <= len(lines) else b""
    if byte_offset is None or not text or byte_offset > len(text):
        return 0
    return len(text[:byte_offset].decode(errors="replace")) + 1


def _class_name(module: object) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"
