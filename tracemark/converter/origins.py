"""Reads each FX node's origin from whatever its export recorded."""

import linecache
import re
from collections import deque
from dataclasses import replace
from functools import cache

from torch.fx import Node

from tracemark.converter.capture import STACK_KEY
from tracemark.converter.source_files import is_machinery, portable_name
from tracemark.formats.locations import Origin, Position, SourceLocation

_TRACE_FRAME = re.compile(
    r'File "(?P<path>[^\n]+)", line (?P<line>\d+), in (?P<function>[^\n]+)'
    r"(?:\n {4}(?P<text>[^\n]*)(?:\n {4}(?P<lead> *)[~^]+ *$)?)?",
    re.MULTILINE,
)


def target_name(target: object) -> str:
    """As in "aten.add.Tensor", "operator.mul" or "higher_order.cond"."""
    namespace = getattr(target, "namespace", None) or str(getattr(target, "__module__", "")).lstrip("_")
    return f"{namespace}.{getattr(target, '__name__', target)}".lstrip(".")


class OriginReader:
    def __init__(self) -> None:
        self._file_name = cache(portable_name)
        self._location = cache(SourceLocation)
        self._parse = cache(self._parse_trace)
        self._origins: dict[Node, Origin] = {}
        self._untraced: set[Node] = set()

    def __call__(self, node: Node, enclosing: Origin | None = None) -> Origin:
        """A node with no trace of its own is derived from the nearest that has one, or from the op around it."""
        origin = self._own(node)
        if not origin.call_stack and (nearest := self._nearest_traced(node) or enclosing):
            return replace(nearest.derived(), torch_op=origin.torch_op, fx_node=origin.fx_node)
        return origin

    def _own(self, node: Node) -> Origin:
        if node not in self._origins:
            if recorded := (node.meta.get("custom") or {}).get(STACK_KEY):
                stack = tuple(self._location(*fields) for fields in recorded)
            else:
                stack = self._parse(node.meta.get("stack_trace") or "")
            modules = node.meta.get("nn_module_stack") or {"": ("", "")}
            path, owner = next(reversed(modules.values()))
            name = target_name(node.target) if node.op == "call_function" else node.op
            origin = Origin(name, node.name, str(path), str(owner), stack, Position.LINE)
            is_exact = origin.source_location and origin.source_location.end_column
            self._origins[node] = replace(origin, position=Position.EXACT) if is_exact else origin
        return self._origins[node]

    def _nearest_traced(self, node: Node) -> Origin | None:
        seen, frontier = {node}, deque([node])
        while frontier and node not in self._untraced:
            current = frontier.popleft()
            if self._own(current).call_stack:
                return self._own(current)
            for other in (*current.users, *current.all_input_nodes, current.next):
                if other not in seen and other.op != "root":
                    seen.add(other)
                    frontier.append(other)
        self._untraced |= seen
        return None

    def _parse_trace(self, trace: str) -> tuple[SourceLocation, ...]:
        frames = [
            SourceLocation(name, int(found["line"]), _caret_column(found), function=found["function"])
            for found in _TRACE_FRAME.finditer(trace)
            if not is_machinery(name := self._file_name(found["path"]))
        ]
        return tuple(reversed(frames))


def _caret_column(frame: re.Match[str]) -> int:
    """A strict export underlines a stripped copy of the line. Where the underline starts is right; its end is not."""
    if frame["lead"] is None:
        return 0
    source, offset = linecache.getline(frame["path"], int(frame["line"])), len(frame["lead"])
    if source.strip() != frame["text"] or not frame["text"][:offset].isascii():
        return 0
    return len(source) - len(source.lstrip()) + offset + 1
