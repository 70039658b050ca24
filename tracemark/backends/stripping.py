"""Takes out of a build all that names the model's files, functions and modules."""

import hashlib
from dataclasses import replace

import onnx

from tracemark.backends.build import Build, Part
from tracemark.backends.graph_walking import rename_tensors
from tracemark.formats.debug_table import DebugTable, encode_debug_table
from tracemark.formats.symbol_files import BUILD_ID_DIGITS
from tracemark.signatures.signature import Condition, Signature

_PLAIN_REASON = "the export relies on it"


def without_names(build: Build) -> tuple[Build, DebugTable]:
    """The bare build, and a table of all that it lost. Nodes and their tensors are only numbered to begin with."""
    names = _NameHider(build)
    routes = tuple(replace(route, signature=names.signature(route.signature)) for route in build.routes)
    parts = {name: names.part(part) for name, part in build.parts.items()}
    table = replace(build.table, hidden={**build.table.hidden, **names.hidden})
    return Build(routes, parts, build.states, DebugTable()), table


def split_symbols(build: Build) -> tuple[Build, DebugTable]:
    """Like `without_names`, with the two tied by an id that depends on every byte of both."""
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
        weights = {aliases[name]: weight for name, weight in part.weights.items()}
        return Part(self.signature(part.signature), proto, weights)

    def _alias(self, name: str) -> str:
        alias = f"weight_{len(self.hidden)}"
        while alias in self._taken:
            alias += "_"
        self.hidden[alias] = name
        return alias
