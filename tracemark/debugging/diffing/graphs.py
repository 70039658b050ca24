"""Compares the ops and the weights of two entry points."""

import math
from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from tracemark.debugging.attribution import main_origin
from tracemark.debugging.dataflow import Constant, Dataflow, Node, Operand, Result
from tracemark.debugging.diffing.changes import Action, Change, Drift, Site
from tracemark.debugging.diffing.interfaces import Renaming, type_text
from tracemark.debugging.diffing.pairing import pair_nodes
from tracemark.debugging.sources import Sources

_CHUNK = 1 << 18


class GraphDiff:
    def __init__(
        self, entrypoint: str, old: Dataflow, new: Dataflow, sources: tuple[Sources, Sources], renaming: Renaming
    ) -> None:
        self._entrypoint = entrypoint
        self.old, self.new = old, new
        self._sources = sources
        self._renaming = renaming
        self.successors = pair_nodes(old, new, sources)
        self.predecessors = {after: before for before, after in self.successors.items()}

    def changes(self) -> Iterator[Change]:
        for name, before in self.old.outputs.items():
            after = self.new.outputs.get(output := self._renaming.tensors.get(name, name))
            if after is not None and (detail := self._rewiring(before, after)):
                yield Change(self._entrypoint, "interface", "changed", f"source of output {output}", (detail,))
        for node in self.old.nodes:
            if node not in self.successors:
                yield self._op_change("removed", node, None, _results(node))
        for node in self.new.nodes:
            if (predecessor := self.predecessors.get(node)) is None:
                yield self._op_change("added", None, node, _results(node))
            elif details := tuple(self._differences(predecessor, node)):
                yield self._op_change("changed", predecessor, node, details)
        yield from self._weight_changes()

    def _op_change(self, action: Action, old: Node | None, new: Node | None, details: tuple[str, ...]) -> Change:
        kinds = " -> ".join(dict.fromkeys(node.record.kind for node in (old, new) if node))
        return Change(self._entrypoint, "op", action, kinds, tuple(filter(None, details)), *self._sites(old, new))

    def _differences(self, old: Node, new: Node) -> Iterator[str]:
        if old.record.kind != new.record.kind:
            yield ""
        for name in {**old.attributes, **new.attributes}:
            if old.attributes.get(name) != new.attributes.get(name):
                yield f"{name} {old.attributes.get(name, 'unset')} -> {new.attributes.get(name, 'unset')}"
        for position, (before, after) in enumerate(zip_longest(old.operands, new.operands, fillvalue="")):
            if detail := self._rewiring(before, after):
                yield f"operand {position}: {detail}"
        if len(old.results) != len(new.results):
            yield f"results {len(old.results)} -> {len(new.results)}"
        for ours, theirs in zip(old.results, new.results, strict=False):
            if ours and theirs and not self._renaming.same_shape(ours.shape, theirs.shape):
                yield f"{type_text(ours)} -> {type_text(theirs)}"
            elif ours and theirs and ours.dtype != theirs.dtype:
                yield f"{ours.dtype} -> {theirs.dtype}"

    def _rewiring(self, old: Operand, new: Operand) -> str | None:
        """Say how an operand changed, unless an added or removed op, or the comparison of weights, says it already."""
        match old, new:
            case Result(node, _), _ if node not in self.successors:
                return None
            case _, Result(node, _) if node not in self.predecessors:
                return None
            case Result(), Result() if new == (self.successors[old.node], old.position):
                return None
            case str(), str() if self._renaming.tensors.get(old, old) == new:
                return None
            case Constant(), Constant() if None in (old.literal, new.literal) or old.literal == new.literal:
                return None
        return f"{_operand_text(old)} -> {_operand_text(new)}"

    def _weight_changes(self) -> Iterator[Change]:
        """Compare weights, pairing them by the operand that they are, or by name for added and removed ops."""
        olds, news = _first_readers(self.old), _first_readers(self.new)
        slots = [pair for old, new in self.successors.items() for pair in zip(old.operands, new.operands, strict=False)]
        slots += [(one, self.new.outputs.get(name, "")) for name, one in self.old.outputs.items()]
        pairs = {(old, new) for old, new in slots if isinstance(old, Constant) and isinstance(new, Constant)}
        paired = {one for pair in pairs for one in pair}
        named = {one.name: one for one in news if one.is_named}
        pairs |= {(old, named[old.name]) for old in olds if old.name in named and not {old, named[old.name]} <= paired}
        paired = {one for pair in pairs for one in pair}
        order = {one: position for position, one in enumerate((*olds, *news))}
        lone = [(one, None) for one in olds if one not in paired] + [(None, one) for one in news if one not in paired]
        for old, new in (*sorted(pairs, key=lambda pair: (order[pair[1]], order[pair[0]])), *lone):
            if any(one and one.literal is None for one in (old, new)):
                sites = self._sites(olds[old] if old else None, news[new] if new else None)
                yield from weight_change(self._entrypoint, old, new, *sites)

    def _sites(self, old: Node | None, new: Node | None) -> tuple[Site | None, Site | None]:
        return _site(old, self._sources[0]) if old else None, _site(new, self._sources[1]) if new else None


def weight_change(
    entrypoint: str, old: Constant | None, new: Constant | None, old_site: Site | None, new_site: Site | None
) -> Iterator[Change]:
    """Yield the change between two weights, or none if they hold the same values in the same form."""
    name = " -> ".join(dict.fromkeys(one.name for one in (old, new) if one and one.is_named)) or "(unnamed)"
    types = list(dict.fromkeys(type_text(one.spec) for one in (old, new) if one))
    if old is None or new is None:
        yield Change(entrypoint, "weight", "removed" if old else "added", name, tuple(types), old_site, new_site)
    elif len(types) > 1 or not _same_bytes(old, new):
        details, drift = [" -> ".join(types)] if len(types) > 1 else [], None
        if _is_transpose(old, new):
            details.append("the same values, transposed")
        elif old.weight.shape == new.weight.shape and _is_scaled(old) == _is_scaled(new):
            drift = _drift(old, new)
        yield Change(entrypoint, "weight", "changed", name, tuple(details), old_site, new_site, drift)


def _site(node: Node, sources: Sources) -> Site:
    origin = main_origin(node.record)
    at = origin.source_location if origin else None
    text = sources.line_text(at.file_name, at.line) if at else ""
    module, stack = (origin.module_path, origin.call_stack) if origin else ("", ())
    return Site(node.part, node.record.op_id, node.record.name, module, at, text, stack)


def _results(node: Node) -> tuple[str, ...]:
    return tuple(type_text(spec) for spec in node.results if spec)


def _first_readers(flow: Dataflow) -> dict[Constant, Node | None]:
    """Return the first node to read each weight, or None for one that is only an output."""
    readers: dict[Constant, Node | None] = {}
    for node, operands in (*((node, node.operands) for node in flow.nodes), (None, flow.outputs.values())):
        for operand in operands:
            if isinstance(operand, Constant):
                readers.setdefault(operand, node)
    return readers


def _operand_text(operand: Operand) -> str:
    if isinstance(operand, Constant):
        return operand.literal or operand.name
    if isinstance(operand, str):
        return operand or "none"
    origin = main_origin(operand.node.record)
    which = f"result {operand.position} of " if len(operand.node.results) > 1 else ""
    return which + operand.node.record.kind + (f" at {origin.source_location}" if origin and origin.call_stack else "")


def _is_scaled(weight: Constant) -> bool:
    # Quantised values mean nothing without their scales, so they are not measured against plain ones.
    return weight.spec.dtype.startswith(("int8", "uint8", "float8"))


def _same_bytes(old: Constant, new: Constant) -> bool:
    left, right = (np.frombuffer(one.weight.read(), np.uint8) for one in (old, new))
    return left.size == right.size and all(np.array_equal(left[at], right[at]) for at in _chunks(left.size))


def _is_transpose(old: Constant, new: Constant) -> bool:
    # Targets differ in which way round they store a linear layer's weight.
    before, after, shape = old.values(), new.values(), old.weight.shape
    if before is None or after is None or before.dtype != after.dtype:
        return False
    if len(shape) != 2 or shape != new.weight.shape[::-1]:
        return False
    rows, columns = before.reshape(shape), after.reshape(shape[::-1]).T
    return all(np.array_equal(rows[at], columns[at]) for at in _chunks(shape[0], shape[1]))


def _drift(old: Constant, new: Constant) -> Drift | None:
    """Measure two weights of one shape, a chunk at a time. Return None if either packs several values in a byte."""
    before, after = old.values(), new.values()
    if before is None or after is None:
        return None
    wide = np.complex128 if "c" in (before.dtype.kind, after.dtype.kind) else np.float64
    changed = not_finite = 0
    largest = moved = size = 0.0
    for at in _chunks(before.size):
        left, right = before[at].astype(wide), after[at].astype(wide)
        # Widening would merge large integers.
        unequal = before[at] != after[at] if before.dtype == after.dtype else left != right
        differs = unequal & ~(np.isnan(left) & np.isnan(right))
        finite = np.isfinite(left) & np.isfinite(right)
        changed += int(differs.sum())
        not_finite += int((differs & ~finite).sum())
        with np.errstate(over="ignore"):
            gaps = np.abs(left[finite] - right[finite])
            largest = max(largest, float(gaps.max(initial=0)))
            moved, size = math.hypot(moved, np.linalg.norm(gaps)), math.hypot(size, np.linalg.norm(left[finite]))
    relative = moved / size if size else math.nan
    return Drift(before.size, changed, not_finite, largest, relative if math.isfinite(relative) else None)


def _chunks(length: int, width: int = 1) -> Iterator[slice]:
    step = _CHUNK // max(width, 1) or 1
    return (slice(start, start + step) for start in range(0, length, step))
