"""Exports with `torch.export.export`, for the options that only it has, and puts exact source ranges on its nodes."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.proxy import TracerBase

from tracemark.converter.capture.assignments import tracing_assignments
from tracemark.converter.capture.call_stacks import MODULE_KEY, STACK_KEY, CallStacks, class_name
from tracemark.converter.capture.capture import Capture
from tracemark.converter.capture.examples import Examples, tracing_on
from tracemark.converter.capture.module_state import Attribute, restoring, sparing_real_tensors
from tracemark.converter.capture.size_questions import recording_questions
from tracemark.converter.capture.sizes_as_text import refusing_sizes_as_keys
from tracemark.converter.capture.substitutes import Substituting
from tracemark.converter.capture.torch_patches import noting_contiguous_calls, without_layout_guards
from tracemark.converter.fx.torch_private import InstructionTranslator
from tracemark.debuginfo.locations import SourceLocation, innermost_location

_SIMULATED_KEY = "tracemark.simulated"
_SIMULATORS = ("run_node", "generic_jump.<locals>.inner")
"""The functions in which Dynamo makes a comparison, or takes a branch, for the code that it simulates."""


def capture_with_torch(
    module: torch.nn.Module, examples: Examples, stacks: CallStacks, options: Mapping[str, Any]
) -> Capture:
    changes: list[Attribute] = []
    is_strict, recorder = options.get("strict"), _Recorder(stacks)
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
        program: ExportedProgram = torch.export.export(
            module, examples.args, examples.kwargs, dynamic_shapes=examples.dynamic_shapes, **options
        )
    return Capture(program, questions, changes, was_simulated=bool(is_strict))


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

    def __init__(self, stacks: CallStacks) -> None:
        self._stacks = stacks

    def record(self, tracer: TracerBase, node: Node) -> None:
        custom = node.meta.get("custom") or {}
        if STACK_KEY in custom:
            return
        simulated = self._simulation(tracer)
        if simulated:
            node.meta[_SIMULATED_KEY] = simulated
        running = []
        for frame, described in self._stacks.walk(sys._getframe()):
            if described:
                running.append(described)
            elif not simulated and not running and (replayed := self._stacks.replayed_node(frame)):
                simulated = replayed.meta.get(_SIMULATED_KEY)
                if not simulated and STACK_KEY in replayed.meta.get("custom", {}):
                    node.meta["custom"] = {**replayed.meta["custom"], **custom}
                    return
        if simulated:
            node.meta["custom"] = {**custom, **simulated, STACK_KEY: [*simulated[STACK_KEY], *running]}
        elif running:
            node.meta["custom"] = {**custom, STACK_KEY: running}

    def locate_comparison(self, frame: FrameType) -> SourceLocation | None:
        if self._stacks.asking_frame(frame).f_code.co_qualname not in _SIMULATORS:
            return self._stacks.locate_comparison(frame)
        stack = (self._simulation(InstructionTranslator.current_tx().output.current_tracer) or {})[STACK_KEY]
        return innermost_location(tuple(SourceLocation(*one) for one in stack))

    def _simulation(self, tracer: TracerBase) -> dict[str, Any] | None:
        if (output := getattr(tracer, "output_graph", None)) is None:
            return None
        found: dict[str, Any] = {STACK_KEY: []}
        frame = output.current_tx
        while frame is not None:
            where = frame.current_instruction.positions
            if where and (described := self._stacks.describe(frame.f_code, tuple(where))):
                found[STACK_KEY].append(described)
            is_forward = frame.f_code.co_name == "forward"
            owner = getattr(frame.symbolic_locals.get("self"), "value", None) if is_forward else None
            if id(owner) in self._stacks.paths:
                found.setdefault(MODULE_KEY, (self._stacks.paths[id(owner)], class_name(owner)))
            frame = frame.parent
        return found
