"""`torch.export.export`, recording for each node the whole call stack with exact ranges."""

import linecache
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.proxy import TracerBase

from tracemark.converter.input_sizes import SIZE_NAMES_KEY, size_names
from tracemark.converter.source_files import is_machinery, portable_name
from tracemark.errors import ConversionError

STACK_KEY = "tracemark.stack"
"""Under `node.meta["custom"]`, which survives saving: the fields of each SourceLocation, innermost first."""

_Frame = tuple[str, int, int, int, int, str]
_Positions = tuple[int | None, int | None, int | None, int | None]

_patching = threading.RLock()


def export(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **options: Any,
) -> ExportedProgram:
    """Like `torch.export.export`, whose options and errors pass through, with exact source ranges on every node."""
    with _recording(_Recorder(sys._getframe())):
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, **options)
    meta = program.graph_module.meta
    meta["custom"] = {**meta.get("custom", {}), SIZE_NAMES_KEY: size_names(program)}
    return program


def export_or_explain(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> ExportedProgram:
    """`export` on the user's behalf, failing with an error of ours."""
    try:
        return export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        raise ConversionError(f"torch.export cannot trace {type(module).__name__}: {error}") from error


@contextmanager
def _recording(recorder: "_Recorder") -> Iterator[None]:
    # torch has no hook for this: its own traces keep only the frames named `forward`, and no columns.
    with _patching:
        original, thread = TracerBase.create_node, threading.get_ident()

        def create_node(tracer: TracerBase, *args: Any, **kwargs: Any) -> Node:
            node = original(tracer, *args, **kwargs)
            if node.op.startswith("call_") and threading.get_ident() == thread:
                recorder.record(tracer, node)
            return node

        TracerBase.create_node = create_node  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            TracerBase.create_node = original  # type: ignore[method-assign]


class _Recorder:
    def __init__(self, outermost: FrameType) -> None:
        self._outermost = outermost
        self._file_name = cache(self._read_file_name)
        self._frames: dict[tuple[int, int], tuple[CodeType, _Frame | None]] = {}

    def record(self, tracer: TracerBase, node: Node) -> None:
        custom = node.meta.get("custom") or {}
        # A node that replays another, as in the body of a `cond`, has been given that one's stack.
        if STACK_KEY not in custom and (stack := [*self._simulated_frames(tracer), *self._running_frames()]):
            node.meta["custom"] = {**custom, STACK_KEY: stack}

    def _running_frames(self) -> Iterator[_Frame]:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self._outermost:
            code, offset = frame.f_code, frame.f_lasti
            if (id(code), offset) not in self._frames:
                positions = next(islice(code.co_positions(), offset // 2, None))
                # Holding the code keeps its id from being reused.
                self._frames[id(code), offset] = code, self._describe(code, positions)
            if described := self._frames[id(code), offset][1]:
                yield described
            frame = frame.f_back

    def _simulated_frames(self, tracer: TracerBase) -> Iterator[_Frame]:
        """Strict exports and control-flow bodies are not run but interpreted by Dynamo, which keeps its own frames."""
        output = getattr(tracer, "output_graph", None)
        frame = output.current_tx if output is not None else None
        while frame is not None:
            where = frame.current_instruction.positions
            if where and (described := self._describe(frame.f_code, tuple(where))):
                yield described
            frame = frame.parent

    def _describe(self, code: CodeType, positions: _Positions) -> _Frame | None:
        line, end_line, start, end = positions
        name = self._file_name(code.co_filename)
        if not line or is_machinery(name):
            return None
        column, end_column = _column(code.co_filename, line, start), _column(code.co_filename, end_line, end)
        if not (column and end_column):
            column = end_column = 0
        return name, line, column, end_line or 0, end_column, code.co_name

    @staticmethod
    def _read_file_name(path: str) -> str:
        linecache.checkcache(path)
        return portable_name(path)


def _column(path: str, line: int | None, byte_offset: int | None) -> int:
    """Python counts UTF-8 bytes from 0. Without the text there is no telling how many characters that is."""
    text = linecache.getline(path, line).encode() if line else b""
    if byte_offset is None or not text or byte_offset > len(text):
        return 0
    return len(text[:byte_offset].decode(errors="replace")) + 1
