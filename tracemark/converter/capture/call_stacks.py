"""Reads the model's call stack while it is traced, with the exact source range that each frame is at."""

import inspect
import linecache
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from types import CodeType, FrameType
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.jit import ScriptModule

from tracemark.converter.capture.source_files import FileNames, Line, RunningTexts, is_machinery
from tracemark.converter.fx.torch_private import MODULE_CALL, node_indices_by_line, script_class_name, script_object
from tracemark.debuginfo.locations import SourceLocation, innermost_location

STACK_KEY = "tracemark.stack"
"""Under `node.meta["custom"]`, which survives saving: the fields of each SourceLocation, innermost first."""
MODULE_KEY = "tracemark.module"
"""In the same place, if torch's own record of the node's module is missing: that module's path and class."""
WITHOUT_AUTOCAST_KEY = "tracemark.without_autocast"
"""In the same place: the node was made inside `torch.autocast(enabled=False)`."""
DIGESTS_KEY = "tracemark.digests"
"""Under the program's own `meta["custom"]`: the digest of each source file, by name."""

BLOCK_MARK = "_tm_block"
"""A parameter that only the blocks of a rewritten function have. They and the function count as one frame."""

STAND_IN_MARK = "_tm_stand_in"
"""A parameter of the functions that stand for a line of TorchScript. They were not compiled from that line's file."""

Frame = tuple[str, int, int, int, int, str]
_Positions = tuple[int | None, int | None, int | None, int | None]

_RELAYS = (
    *("__bool__", "__torch_function__", "handle_torch_function"),
    *("_tensor_min_max", "_extreme", "_extreme_of_two", "<lambda>", "sym_max", "sym_min", "truth"),
)
"""The functions through which a model's `if n:`, `min` and `max` reach a comparison of sizes."""
_REPLAYED = ("custom", "stack_trace", "nn_module_stack")


def is_block(code: CodeType) -> bool:
    return BLOCK_MARK in code.co_varnames


def position_of(frame: FrameType) -> _Positions:
    """Return the lines and the byte columns of the expression that a frame is at."""
    return next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))


def as_module_call(self: object, call: Callable[[], Any]) -> Any:
    """Make a call that counts as one of the module `self`, for a caller that does not go through `Module.__call__`."""
    return call()


class CallStacks:
    """Describes the frames of one model, which are those inside the `outermost` that are not machinery."""

    def __init__(self, root: torch.nn.Module, outermost: FrameType) -> None:
        self.texts = RunningTexts()
        self.paths = {id(module): path for path, module in root.named_modules()}
        self.scripted = {hash(script_object(one)): one for one in root.modules() if isinstance(one, ScriptModule)}
        """The TorchScript modules, by the hash of the C++ object that is all that their graphs know of them."""
        self.originals: dict[int, CodeType] = {}
        """By the id of some rewritten code: the code that it stands for, which is what a file's text compiles to."""
        self._root, self._outermost = root, outermost
        self._file_name = FileNames()
        self._frames: dict[tuple[int, int], tuple[CodeType, Frame | None]] = {}
        self._nodes: dict[tuple[Graph, str], dict[int, Node]] = {}
        self._calls: dict[FrameType, tuple[str, tuple[str, str]] | None] = {}
        self._call_counts: dict[str, int] = {}
        self._traces: dict[tuple[Frame, ...], str] = {}

    def meta(self) -> dict[str, Any]:
        """Return the `meta` of a node that the model makes now: its source ranges and its modules."""
        stack, frames, replayed = [], [], None
        modules: list[Any] = []
        for frame, described in self.walk():
            if described:
                stack.append(described)
                frames.append(frame)
            elif frame.f_code is MODULE_CALL or frame.f_code is as_module_call.__code__:
                modules += filter(None, [self._module_called(frame)])
            elif not stack and not replayed:
                replayed = self.replayed_node(frame)
        meta: dict[str, Any] = {
            "nn_module_stack": dict(reversed(modules)) or {"L__self__": ("", class_name(self._root))}
        }
        if stack:
            meta |= {"custom": {STACK_KEY: stack}, "stack_trace": self._trace(tuple(stack), frames)}
        if replayed and (replayed.meta.get("stack_trace") or STACK_KEY in replayed.meta.get("custom", {})):
            meta = {"nn_module_stack": meta["nn_module_stack"]}
            meta |= {key: replayed.meta[key] for key in _REPLAYED if key in replayed.meta}
        return meta

    def walk(self, start: FrameType | None = None) -> Iterator[tuple[FrameType, Frame | None]]:
        """Yield the frames from the innermost outwards, each with its description if it is the model's."""
        frame: FrameType | None = start or sys._getframe(1)
        is_in_block = False
        while frame is not None and frame is not self._outermost:
            described = self.running_frame(frame)
            yield frame, None if is_in_block else described
            is_in_block = is_block(frame.f_code) if described else is_in_block
            frame = frame.f_back

    def model_frame(self) -> FrameType | None:
        return next((frame for frame, described in self.walk() if described), None)

    def lines(self) -> list[Line]:
        """Return the lines that the model is at, innermost first."""
        return [(frame.f_code.co_filename, described[1]) for frame, described in self.walk() if described]

    def location(self, start: FrameType | None = None) -> SourceLocation | None:
        return innermost_location(tuple(SourceLocation(*one) for _, one in self.walk(start) if one))

    def is_in_torch(self) -> bool:
        """Return whether the model is running one of torch's own layers."""
        return next((one[0].startswith("torch/") for _, one in self.walk() if one), False)

    def asking_frame(self, frame: FrameType) -> FrameType:
        """Return the frame on whose behalf another compares sizes or reads them."""
        while frame.f_code.co_name in _RELAYS and frame.f_back and not self.running_frame(frame):
            frame = frame.f_back
        return frame

    def locate_comparison(self, frame: FrameType) -> SourceLocation | None:
        """Locate the model's expression for which this frame compares sizes, unless torch does so for its own ends."""
        frame = self.asking_frame(frame)
        return self.location(frame) if self.running_frame(frame) else None

    def source_of(self, code: CodeType) -> Sequence[str]:
        """Return the lines of the file that some code was compiled from, or none if they are not at hand."""
        if STAND_IN_MARK in code.co_varnames:
            return []
        return self.texts.lines_of(self.originals.get(id(code), code), self._file_name(code.co_filename))

    def forget_calls(self) -> None:
        self._calls.clear()
        self._call_counts.clear()

    def definition_of(self, module: torch.nn.Module) -> dict[str, Any]:
        """Record the line that defines `forward`, to stand for ops that no expression made."""
        code = getattr(inspect.unwrap(module.forward), "__code__", None)
        frame = code and self.describe(code, (code.co_firstlineno, None, None, None))
        return {STACK_KEY: [frame] if frame else [], MODULE_KEY: ("", class_name(module))}

    def running_frame(self, frame: FrameType) -> Frame | None:
        code = frame.f_code
        if (known := self._frames.get((id(code), frame.f_lasti))) is None:
            # The tracer calls the model through a lambda that it builds with `eval`, and Dynamo builds its guards so.
            is_wrapper = (code.co_name, code.co_names) == ("<lambda>", ("fn",))
            is_shim = code.co_filename == "<string>" and (is_wrapper or code.co_qualname.startswith("___make_guard"))
            described = None if is_shim else self.describe(code, position_of(frame))
            # Holding the code keeps its id from being reused.
            known = self._frames[id(code), frame.f_lasti] = code, described
        return known[1]

    def replayed_node(self, frame: FrameType) -> Node | None:
        """Return the node that a GraphModule's generated code is in the middle of."""
        module: Any = frame.f_locals.get("self") if frame.f_code.co_filename.startswith("<eval_with_key>") else None
        if not isinstance(module, GraphModule) or not (indices := node_indices_by_line(module)):
            return None
        # A graph gets new code when it changes.
        if (key := (module.graph, frame.f_code.co_filename)) not in self._nodes:
            self._nodes[key] = dict(enumerate(module.graph.nodes))
        return self._nodes[key].get(indices.get(frame.f_lineno - frame.f_code.co_firstlineno, -1))

    def describe(self, code: CodeType, positions: _Positions) -> Frame | None:
        line, end_line, start, end = positions
        name = self._file_name(code.co_filename)
        if not line or is_machinery(name):
            return None
        lines = self.source_of(code)
        column, end_column = _column(lines, line, start), _column(lines, end_line, end)
        if not (column and end_column):
            column = end_column = 0
        return name, line, column, end_line or 0, end_column, code.co_name

    def _module_called(self, frame: FrameType) -> tuple[str, tuple[str, str]] | None:
        """Return the entry of torch's `nn_module_stack` for a module's call. Its later calls are numbered."""
        if frame not in self._calls:
            module = frame.f_locals["self"]
            if (path := self.paths.get(id(module))) is None:
                self._calls[frame] = None
            else:
                earlier = self._call_counts[path] = self._call_counts.get(path, -1) + 1
                self._calls[frame] = f"L__self__{path}" + f"@{earlier}" * bool(earlier), (path, class_name(module))
        return self._calls[frame]

    def _trace(self, stack: tuple[Frame, ...], frames: Sequence[FrameType]) -> str:
        """Return a stack as the text that torch's own tools show."""
        if stack not in self._traces:
            places = [(frame.f_code.co_filename, one[1], one[5]) for frame, one in zip(frames, stack, strict=True)]
            self._traces[stack] = "\n".join(
                f'File "{path}", line {line}, in {function}\n    {linecache.getline(path, line).strip()}'
                for path, line, function in reversed(places)
            )
        return self._traces[stack]


def _column(lines: Sequence[str], line: int | None, byte_offset: int | None) -> int:
    """Convert Python's offset in UTF-8 bytes to a column counted from 1. Without the line's text, return 0."""
    text = lines[line - 1].encode() if line and line <= len(lines) else b""
    if byte_offset is None or not text or byte_offset > len(text):
        return 0
    return len(text[:byte_offset].decode(errors="replace")) + 1


def class_name(module: object) -> str:
    if isinstance(module, ScriptModule):
        return script_class_name(module)
    return f"{type(module).__module__}.{type(module).__qualname__}"
