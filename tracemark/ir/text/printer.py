"""Prints a module in the form that docs/internals/ir.md describes."""

import keyword
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from itertools import count
from typing import Any

import torch

from tracemark.debuginfo.locations import Origin, SourceLocation
from tracemark.ir.attributes import symbols_in
from tracemark.ir.constants import Constant
from tracemark.ir.graph import Graph, Notes, Op, Value
from tracemark.ir.module import EntryPoint, Module
from tracemark.ir.types import dtype_name
from tracemark.signatures.signature import Route

_MOST_INLINE_ELEMENTS = 16
_INDENT = "    "


def print_module(module: Module, origins: bool = True) -> str:
    """Return the module as text. Without `origins`, the text shows the computation alone."""
    return _Printer(module, origins).text()


def weights_by_label(module: Module) -> dict[str, Constant]:
    """Return the constants that the text refers to but does not hold, as `parse_module` takes them."""
    used = [op["value"] for op in module.walk() if op.kind == "constant"]
    labelled: dict[str, Constant] = {}
    for constant in dict.fromkeys([*module.states.values(), *used]):
        if constant.numel > _MOST_INLINE_ELEMENTS:
            label = constant.name or "constant"
            labelled[f"{label}#{len(labelled)}" if label in labelled else label] = constant
    return labelled


class _Printer:
    def __init__(self, module: Module, show_origins: bool) -> None:
        self.module = module
        self.show_origins = show_origins
        self.labels = {constant: label for label, constant in weights_by_label(module).items()}
        self.origins: dict[Origin, str] = {}
        self.frames: dict[SourceLocation, str] = {}
        self.notes: dict[Notes, str] = {}
        self.names: dict[Value, str] = {}
        self.values, self.regions = count(), count()

    def text(self) -> str:
        states = [f"state({name!r}, {self.attribute(initial)})" for name, initial in self.module.states.items()]
        routes = [list(_route_lines(route)) for route in self.module.routes.values()]
        blocks = [states, *routes, *(list(self.entry_point(entry)) for entry in self.module.entry_points.values())]
        origins = [f"{label} = {self.origin_call(origin)}" for origin, label in self.origins.items()]
        frames = [f"{label} = frame{astuple(frame)!r}" for frame, label in self.frames.items()]
        notes = [f"{label} = {list(pairs)!r}" for pairs, label in self.notes.items()]
        return "\n\n".join("\n".join(block) for block in (*blocks, notes, origins, frames) if block) + "\n"

    def origin_call(self, origin: Origin) -> str:
        stack = ", ".join(self.frames.setdefault(frame, f"f{len(self.frames)}") for frame in origin.call_stack)
        texts = origin.torch_op, origin.fx_node, origin.module_path, origin.module_class
        return f"origin({', '.join(map(repr, texts))}, [{stack}], {origin.position.value!r})"

    def annotation(self, origins: Iterable[Origin], passes: Iterable[str] = (), notes: Notes = ()) -> str:
        if not self.show_origins:
            return ""
        labels = [self.origins.setdefault(origin, f"o{len(self.origins)}") for origin in origins]
        noted = [self.notes.setdefault(notes, f"notes{len(self.notes)}")] if notes else []
        return f" @ [{', '.join([*labels, *map(repr, passes), *noted])}]"

    def entry_point(self, entry: EntryPoint) -> Iterator[str]:
        self.values, self.regions = count(), count()
        if not _is_plain(entry.name):
            yield f"@named({entry.name!r})"
        bound = [symbol for op in entry.graph.walk() for symbol in op.binds]
        for size in dict.fromkeys([*(s for one in entry.graph.arguments for s in symbols_in(one.type)), *bound]):
            example = "" if size.example is None else f", {size.example}"
            yield f"@size({size.name!r}, {size.lower}, {size.upper}{example})"
        for condition in entry.conditions:
            yield f"@condition({condition.expression!r}, {condition.reason!r})"
        yield from self.body(entry.name if _is_plain(entry.name) else "entry", entry.graph)
        outputs = [
            f"{output.name!r}: "
            + (f"updates({output.updates!r}, {self.names[value]})" if output.updates else self.names[value])
            + self.annotation([output.origin])
            for output, value in zip(entry.outputs, entry.graph.results, strict=True)
        ]
        yield f"{_INDENT}return {{{', '.join(outputs)}}}"

    def body(self, name: str, graph: Graph) -> Iterator[str]:
        yield f"def {name}({', '.join(map(self.argument, graph.arguments))}):"
        for op in graph:
            yield from (_INDENT + line for line in self.op(op))

    def argument(self, value: Value) -> str:
        self.names[value] = value.name if _is_plain(value.name) else f"a{next(self.values)}"
        renamed = value.name not in ("", self.names[value])
        return f"{self.names[value]}: " + (f"({value.type}, {value.name!r})" if renamed else str(value.type))

    def op(self, op: Op) -> Iterator[str]:
        arguments = [self.names[operand] for operand in op.operands]
        arguments += [f"{name}={self.attribute(value)}" for name, value in op.attributes.items()]
        if op.regions:
            names = [f"r{next(self.regions)}" for _ in op.regions]
            for name, region in zip(names, op.regions, strict=True):
                yield from self.body(name, region)
                yield f"{_INDENT}return [{', '.join(self.names[result] for result in region.results)}]"
            arguments.append(f"regions=[{', '.join(names)}]")
        self.names.update((result, f"t{next(self.values)}") for result in op.results)
        targets = ", ".join(self.names[result] for result in op.results)
        call = f"{op.kind}({', '.join(arguments)}){self.annotation(op.origins, op.passes, op.notes)}"
        remarks = [str(result.type) for result in op.results if op.kind != "constant"]
        if self.show_origins and op.kind != "constant" and (location := op.origins[-1].source_location):
            remarks.append(repr(str(location))[1:-1])
        yield (f"{targets} = {call}" if targets else call) + (f"  # {'  '.join(remarks)}" if remarks else "")

    def attribute(self, value: Any) -> str:
        match value:
            case Constant() if value in self.labels:
                return f"weight({value.type}, {self.labels[value]!r})"
            case Constant():
                return f"tensor({value.type}, {self.attribute(tuple(value.tensor().reshape(-1).tolist()))})"
            case tuple():
                return f"[{', '.join(map(self.attribute, value))}]"
            case torch.dtype():
                return dtype_name(value)
            case complex():
                return f"complex({self.attribute(value.real)}, {self.attribute(value.imag)})"
            case float() if math.isnan(value):
                return "nan"
        return repr(value)


def _is_plain(name: str) -> bool:
    return (
        name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and not re.fullmatch(r"[trofa]\d+", name)
    )


def _route_lines(route: Route) -> Iterator[str]:
    signature = route.signature
    facts: dict[str, tuple[Any, ...]] = {
        "takes": signature.inputs,
        "size_range": signature.sizes,
        "condition": signature.conditions,
        "step": route.steps,
        "gives": signature.outputs,
    }
    yield "route("
    yield f"    {signature.name!r},"
    for function, some in facts.items():
        for fact in some:
            fields = [list(field) if isinstance(field, tuple) else field for field in astuple(fact)]
            yield f"    {function}({', '.join(map(repr, fields[:-1] if fields[-1] is None else fields))}),"
    yield ")"
