"""Reads each FX node's origin, which is its operator, module and call stack, from whatever its export recorded."""

import linecache
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch.fx import Graph, GraphModule, Node

from tracemark.converter.capture.call_stacks import DIGESTS_KEY, MODULE_KEY, STACK_KEY
from tracemark.converter.capture.source_files import FileNames, SourceEvidence, is_machinery
from tracemark.debuginfo.locations import Origin, Position, SourceLocation, innermost_location

_STRICT_ROOT = re.compile(r"^_export_root\.?")
_TRACE_FRAME = re.compile(
    r'File "(?P<path>[^\n]+)", line (?P<line>\d+), in (?P<function>[^\n]+)'
    r"(?:\n {4}(?P<text>[^\n]*)(?:\n {4}(?P<lead> *)[~^]+ *$)?)?",
    re.MULTILINE,
)


def target_name(target: object) -> str:
    """Return the name of a node's target, as in "aten.add.Tensor", "operator.mul" or "higher_order.cond"."""
    namespace = getattr(target, "namespace", None) or str(getattr(target, "__module__", "")).lstrip("_")
    return f"{namespace}.{getattr(target, '__name__', target)}".lstrip(".")


class OriginReader:
    def __init__(self, root: GraphModule) -> None:
        self._file_name = FileNames(cache(partial(_class_names, root)))
        self._location = cache(self._recorded_location)
        self.sources = SourceEvidence((root.meta.get("custom") or {}).get(DIGESTS_KEY, {}))
        self._parse = cache(self._parse_trace)
        self._target_name = cache(target_name)
        self._origins: dict[Node, Origin] = {}
        self._stack = cache(self._recorded_stack)
        self._nearest_traced = cache(self._spread_traces)
        self._root = self._read("forward", "forward", root.meta)

    def __call__(self, node: Node, enclosing: Origin | None = None) -> Origin:
        """Return a node's origin. Without a trace of its own, it takes the nearest node's, or the enclosing one."""
        origin, around = self._own(node), enclosing or self._root
        if not origin.call_stack and (nearest := self._nearest_traced(node.graph).get(node, around)).call_stack:
            module = nearest.module_path, nearest.module_class
            origin = Origin(origin.torch_op, origin.fx_node, *module, nearest.call_stack, Position.DERIVED)
        if not origin.module_class:
            return replace(origin, module_path=around.module_path, module_class=around.module_class)
        return origin

    def _own(self, node: Node) -> Origin:
        if node not in self._origins:
            torch_op = self._target_name(node.target) if node.op == "call_function" else node.op
            self._origins[node] = self._read(torch_op, node.name, node.meta)
        return self._origins[node]

    def _read(self, torch_op: str, fx_node: str, meta: Mapping[str, Any]) -> Origin:
        custom = meta.get("custom") or {}
        stack, position = self._stack(tuple(map(tuple, custom.get(STACK_KEY, ()))))
        modules = meta.get("nn_module_stack") or {"": ("", "")}
        path, owner = custom.get(MODULE_KEY) or next(reversed(modules.values()))
        path = _STRICT_ROOT.sub("", str(path))
        stack = stack or self._parse(meta.get("stack_trace") or "")
        return Origin(torch_op, fx_node, path, str(owner), stack, position)

    def _spread_traces(self, graph: Graph) -> dict[Node, Origin]:
        """Give each node the origin of the nearest that has a trace: a reader, an operand, or else the next node."""
        nearest = {node: origin for node in graph.nodes if (origin := self._own(node)).call_stack}
        for neighbours in (_readers_and_operands, _adjacent):
            waiting: Iterable[Node] = [node for node in graph.nodes if node not in nearest]
            while waiting:
                reached = {}
                for node in waiting:
                    if source := next((one for one in neighbours(node) if one in nearest), None):
                        reached[node] = nearest[source]
                nearest |= reached
                waiting = {one for node in reached for one in neighbours(node) if one not in nearest}
        return nearest

    def _recorded_stack(self, frames: tuple[tuple[Any, ...], ...]) -> tuple[tuple[SourceLocation, ...], Position]:
        stack = tuple(self._location(*fields) for fields in frames)
        location = innermost_location(stack)
        return stack, Position.EXACT if location and location.end_column else Position.LINE

    def _recorded_location(self, *fields: Any) -> SourceLocation:
        self.sources.mention(fields[0])
        return SourceLocation(*fields)

    def _parse_trace(self, trace: str) -> tuple[SourceLocation, ...]:
        frames = []
        for found in _TRACE_FRAME.finditer(trace):
            if not is_machinery(name := self._file_name(found["path"])):
                line = int(found["line"])
                self.sources.quote(name, found["path"], line, found["text"])
                frames.append(SourceLocation(name, line, _caret_column(found), function=found["function"]))
        return tuple(reversed(frames))


def _readers_and_operands(node: Node) -> list[Node]:
    # The graph's output reads results that have nothing to do with each other.
    return [one for one in (*node.users, *node.all_input_nodes) if one.op != "output"]


def _adjacent(node: Node) -> list[Node]:
    return [one for one in (node.next, node.prev) if one.op != "root"]


def _class_names(root: GraphModule) -> set[str]:
    stacks = (node.meta.get("nn_module_stack") or {} for node in root.graph.nodes)
    return {str(owner) for stack in stacks for _, owner in stack.values()}


def _caret_column(frame: re.Match[str]) -> int:
    """Return the column where a strict export's underline starts. It is under a stripped line, and its end is wrong."""
    if frame["lead"] is None:
        return 0
    source, offset = linecache.getline(frame["path"], int(frame["line"])), len(frame["lead"])
    if source.strip() != frame["text"] or not frame["text"][:offset].isascii():
        return 0
    return len(source) - len(source.lstrip()) + offset + 1
