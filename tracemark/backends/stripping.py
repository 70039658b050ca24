"""Removes from a build all that names the model's files, functions and modules."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count

import onnx

from tracemark.backends.build import Build, Part, all_nodes, rename_tensors
from tracemark.backends.renaming import renamed, renamed_part, renamed_record, tensor_names
from tracemark.debuginfo.node_names import without_private_remark
from tracemark.formats.debug_table import BUILD_ID_DIGITS, DebugTable, encode_debug_table
from tracemark.signatures.signature import Condition, Signature, Step

_PLAIN_REASON = "the export relies on it"


def without_names(build: Build) -> tuple[Build, DebugTable]:
    """Return the build without its records, weight names and conditions' reasons, and a table of all that it lost."""
    # Nodes and their tensors are only numbered to begin with, except that the name of a check holds its message.
    names = _NameHider(build)
    routes = tuple(replace(route, signature=names.signature(route.signature)) for route in build.routes)
    parts = {name: names.part(part) for name, part in build.parts.items()}
    records = tuple(
        replace(record, operations=tuple(replace(op, name=without_private_remark(op.name)) for op in record.operations))
        for record in build.table.records
    )
    table = replace(build.table, records=records, hidden={**build.table.hidden, **names.hidden})
    return replace(build, routes=routes, parts=parts, table=DebugTable()), table


def split_symbols(build: Build) -> tuple[Build, DebugTable]:
    """Strip the build as `without_names` does, and tie the two results by an id that depends on every byte of both."""
    bare, symbols = without_names(build)
    digest = hashlib.sha256(encode_debug_table(symbols))
    for part in bare.parts.values():
        digest.update(part.proto.SerializeToString())
        for weight in part.weights.values():
            digest.update(weight.read())
    for state in bare.states:
        digest.update(state.initial())
    build_id = digest.hexdigest()[:BUILD_ID_DIGITS]
    return replace(bare, table=DebugTable(build_id=build_id)), replace(symbols, build_id=build_id)


def with_numbered_parts(build: Build) -> Build:
    """Replace the names of parts, and of the tensors between them, by numbers, since they can spell module paths.

    This suits only an asset: in a bundle or an ONNX file, those names are the interface. The records are renamed too,
    and the table's `hidden` keeps the old names. An entry point that is a single part keeps its name.
    """
    steps = [step for route in build.routes for step in route.steps]
    public = {name for route in build.routes for name in _io_names(route.signature)}
    public |= {state.spec.name for state in build.states}
    passed = [name for step in steps for name in (*step.inputs, *step.outputs)]
    passed += [name for part in build.parts.values() for name in _io_names(part.signature)]
    inner = [name for name in dict.fromkeys(passed) if name not in public]
    entry_points = {route.signature.name for route in build.routes}
    parts = _numbered("part", [name for name in build.parts if name not in entry_points], entry_points)
    if not inner and not parts:
        return build
    tensors = _numbered("tensor", inner, public.union(*map(tensor_names, build.parts.values())))

    def renumbered(step: Step) -> Step:
        return Step(parts.get(step.part, step.part), renamed(step.inputs, tensors), renamed(step.outputs, tensors))

    # A name that crosses between two parts may by chance be that of a tensor inside a third.
    ends = {
        name: {end: tensors[end] for end in _io_names(part.signature) if end in tensors}
        for name, part in build.parts.items()
    }
    numbered = [renamed_part(part, parts.get(name, name), ends[name]) for name, part in build.parts.items()]
    records = tuple(
        renamed_record(record, parts.get(record.identifier, record.identifier), ends[record.identifier])
        for record in build.table.records
    )
    hidden = {new: old for names in (parts, tensors) for old, new in names.items()}
    return replace(
        build,
        routes=tuple(replace(route, steps=tuple(map(renumbered, route.steps))) for route in build.routes),
        parts={part.signature.name: part for part in numbered},
        table=replace(build.table, records=records, hidden=hidden if records else {}),
    )


class _NameHider:
    def __init__(self, build: Build) -> None:
        self.hidden: dict[str, str] = {}
        signatures = [part.signature for part in build.parts.values()]
        self._taken = {spec.name for one in signatures for spec in (*one.inputs, *one.outputs)}

    def signature(self, signature: Signature) -> Signature:
        for condition in signature.conditions:
            if self.hidden.setdefault(condition.expression, condition.reason) != condition.reason:
                self.hidden[f"{signature.name}: {condition.expression}"] = condition.reason
        conditions = tuple(Condition(condition.expression, _PLAIN_REASON) for condition in signature.conditions)
        return replace(signature, conditions=conditions)

    def part(self, part: Part) -> Part:
        proto = onnx.ModelProto()
        proto.CopyFrom(part.proto)
        aliases = {name: self._alias(name) for name in (*(one.name for one in proto.graph.initializer), *part.weights)}
        rename_tensors(proto, aliases)
        for node in all_nodes(proto):
            node.name = without_private_remark(node.name)
        weights = {aliases[name]: weight for name, weight in part.weights.items()}
        return Part(self.signature(part.signature), proto, weights)

    def _alias(self, name: str) -> str:
        alias = f"weight_{len(self.hidden)}"
        while alias in self._taken:
            alias += "_"
        self.hidden[alias] = name
        return alias


def _numbered(stem: str, names: Iterable[str], taken: set[str]) -> dict[str, str]:
    free = (name for number in count() if (name := f"{stem}_{number}") not in taken)
    return dict(zip(names, free, strict=False))


def _io_names(signature: Signature) -> Iterator[str]:
    return (spec.name for spec in (*signature.inputs, *signature.outputs))
