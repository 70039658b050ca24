"""Proves that two graphs compute the same thing, from structure and weights, not names."""

import hashlib
from collections import ChainMap
from collections.abc import Collection, Hashable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

from tracemark.ir import Dim, Graph, Op, Symbol, SymDim, Value, dims
from tracemark.ir.attributes import dims_in, key_of, map_dims
from tracemark.ir.constants import Constant, Stored
from tracemark.passes.partitioning.tags import Flow

_DIGESTS: WeakKeyDictionary[Constant, bytes] = WeakKeyDictionary()


def settings_of(op: Op) -> Hashable:
    """Return a key for the op's kind, attributes and types, ignoring size names, its weight and a check's wording."""
    attributes = {name: _without_size_names(one) for name, one in op.attributes.items() if name != "message"}
    types = tuple(_without_size_names(result.type) for result in op.results)
    return op.kind, None if op.kind == "constant" else key_of(attributes), types


class Structures:
    """A numbering of ops in which two get one number when they differ at most in which inputs and sizes they read."""

    def __init__(self, graphs: Collection[Graph], states: Collection[str]) -> None:
        self._states = states
        constants = (op["value"] for graph in graphs for op in graph.walk() if op.kind == "constant")
        self._computed_types = {constant.type for constant in constants if not isinstance(constant, Stored)}
        self._keys: dict[Hashable, int] = {}
        self.numbers: dict[Op, int] = {}
        for graph in graphs:
            self._graph(graph)

    def _graph(self, graph: Graph) -> Hashable:
        for op in graph:
            regions = tuple(map(self._graph, op.regions))
            contents = self._contents(op) if op.kind == "constant" else None
            key = settings_of(op), contents, tuple(map(self.value, op.operands)), regions
            self.numbers[op] = self._keys.setdefault(key if op.definition.is_pure else op, len(self._keys))
        return tuple(map(self.value, (*graph.arguments, *graph.results))), tuple(self.numbers[op] for op in graph)

    def value(self, value: Value) -> Hashable:
        if value.op:
            return self.numbers[value.op], value.op.results.index(value)
        return _without_size_names(value.type), value.name if value.name in self._states else None

    def _contents(self, op: Op) -> Hashable:
        """Return a key for a constant's bytes, which a recipe may share with a constant that it does not equal."""
        constant: Constant = op["value"]
        if constant.type not in self._computed_types:
            return constant
        if constant not in _DIGESTS:
            _DIGESTS[constant] = hashlib.sha256(constant.data()).digest()
        return _DIGESTS[constant]


class Match:
    """A one-to-one pairing of the ops, inputs and sizes of one graph with another's. Constants need no pairing."""

    def __init__(self, structures: Structures, ours: Flow, theirs: Flow) -> None:
        self._structures, self._ours, self._theirs = structures, ours, theirs
        self._forth: ChainMap[Any, Any] = ChainMap()
        self._back: ChainMap[Any, Any] = ChainMap()
        candidates: dict[int, list[Op]] = {}
        for op in theirs.graph:
            candidates.setdefault(structures.numbers[op], []).append(op)
        depth: dict[Op, int] = {}
        for op, sources in ours.sources.items():
            depth[op] = 1 + max((depth[one] for one in sources), default=0)
        # The longest computation that the two have in common decides which input is which.
        for op in sorted(depth, key=depth.__getitem__, reverse=True):
            if op.kind != "constant":
                self._pair_with_any(op, candidates.get(structures.numbers[op], ()))
        for argument in ours.graph.arguments:
            alike = (one for one in theirs.graph.arguments if structures.value(one) == structures.value(argument))
            self._pair_with_any(argument, alike)
        pairs = self._forth.items()
        self.ops: dict[Op, Op] = {a: b for a, b in pairs if isinstance(a, Op)}
        self.arguments = {one: self._forth[one] for one in ours.graph.arguments if one in self._forth}
        self.sizes: dict[Symbol, Symbol] = {a: b for a, b in pairs if isinstance(a, Symbol)}

    def _pair_with_any(self, ours: Op | Value, candidates: Iterable[Op | Value]) -> None:
        for theirs in candidates:
            if ours in self._forth:
                return
            self._forth, self._back = self._forth.new_child(), self._back.new_child()
            holds = self._unify(ours, theirs)
            for trial in (self._forth, self._back) if holds else ():
                trial.maps[1].update(trial.maps[0])
            self._forth, self._back = self._forth.parents, self._back.parents

    def _unify(self, ours: Op | Value, theirs: Op | Value) -> bool:
        pending: list[tuple[Any, Any]] = [(ours, theirs)]
        compound: dict[tuple[SymDim, SymDim], None] = {}
        while pending or (pending := self._guessed_sizes(compound)):
            a, b = pending.pop()
            if isinstance(a, SymDim):
                left, right = dims.solve(a), dims.solve(b)
                if left and right and left[1:] == right[1:]:
                    pending.append((left[0], right[0]))
                else:
                    compound[a, b] = None
            elif a in self._forth or b in self._back:
                if self._forth.get(a) != b:
                    return False
            elif (implied := self._implied(a, b)) is None:
                return False
            elif not (isinstance(a, Op) and a.kind == "constant"):
                self._forth[a], self._back[b] = b, a
                pending += implied
        # Both ways, since a narrower range on one side can simplify a difference away.
        return all(_translated(a, self._forth) == b and _translated(b, self._back) == a for a, b in compound)

    def _guessed_sizes(self, compound: Iterable[tuple[SymDim, SymDim]]) -> list[tuple[Any, Any]]:
        """Guess a pair among sizes that occur only inside expressions. A wrong guess fails when those are compared."""
        for a, b in compound:
            ours = sorted((size for size in a.symbols if size not in self._forth), key=str)
            theirs = sorted((size for size in b.symbols if size not in self._back), key=str)
            if ours and theirs:
                return [(ours[0], theirs[0])]
        return []

    def _implied(self, a: Any, b: Any) -> list[tuple[Any, Any]] | None:
        """Return what else must pair if these two do, or None if they cannot."""
        if isinstance(a, Symbol):
            binders = self._ours.binders.get(a), self._theirs.binders.get(b)
            return [binders] if all(binders) else None if any(binders) else []
        if isinstance(a, Value):
            return list(zip(dims_in(a.type), dims_in(b.type), strict=True))
        if self._structures.numbers[a] != self._structures.numbers[b]:
            return None
        return list(zip(_constituents(a), _constituents(b), strict=True))


def _without_size_names(value: Any) -> Any:
    return map_dims(value, lambda size: -1)


def _constituents(op: Op) -> list[Op | Value | SymDim]:
    values = [*op.operands, *(value for region in op.regions for value in (*region.arguments, *region.results))]
    return [*(value.op or value for value in values), *(one for region in op.regions for one in region), *op.dims()]


def _translated(dim: SymDim, pairs: ChainMap[Any, Any]) -> Dim | None:
    if not all(size in pairs for size in dim.symbols):
        return None
    return dims.substitute(dim, {size: pairs[size].dim for size in dim.symbols})
