"""Compares what two entry points take and give."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tracemark.debugging.diffing.changes import Action, Change
from tracemark.signatures.signature import Route, Signature, TensorSpec
from tracemark.signatures.size_expressions import FUNCTIONS

_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")


def type_text(spec: TensorSpec) -> str:
    return str(spec).removeprefix(f"{spec.name}: ")


class Renaming:
    """What the new entry point calls the inputs, outputs and sizes of the old, so that a new name is one change."""

    def __init__(self, old: Signature, new: Signature) -> None:
        self.tensors = _renamed(old.inputs, new.inputs) | _renamed(old.outputs, new.outputs)
        self._new_sizes = _size_names(new)
        self._old_sizes = {name: name for name in _size_names(old)}
        shapes = {spec.name: spec.shape for spec in new.inputs}
        for spec in old.inputs:
            for ours, theirs in zip(spec.shape, shapes.get(self.tensors.get(spec.name, spec.name), ()), strict=False):
                if ours in self._old_sizes and ours not in self._new_sizes and theirs in self._new_sizes:
                    self._old_sizes[str(ours)] = str(theirs)

    def same_shape(self, old: Sequence[int | str], new: Sequence[int | str]) -> bool:
        """Return whether shapes agree but for renaming. Sizes that depend on data are only numbered, so all agree."""
        return old == new or _spelled(old, self._old_sizes) == _spelled(new, {name: name for name in self._new_sizes})


def _renamed(old: Sequence[TensorSpec], new: Sequence[TensorSpec]) -> dict[str, str]:
    kept = {spec.name for spec in old} & {spec.name for spec in new}
    pairs = ((ours.name, theirs.name) for ours, theirs in zip(old, new, strict=False))
    return {ours: theirs for ours, theirs in pairs if ours not in kept and theirs not in kept}


def _size_names(signature: Signature) -> set[str]:
    axes = (size for spec in signature.inputs for size in spec.shape if isinstance(size, str))
    return {size.name for size in signature.sizes} | {name for axis in axes for name in _NAME.findall(axis)}


def _spelled(shape: Sequence[int | str], names: Mapping[str, str]) -> list[str]:
    def spell(found: re.Match[str]) -> str:
        return found[0] if found[0] in FUNCTIONS else names.get(found[0], "?")

    return [_NAME.sub(spell, str(size)) for size in shape]


def interface_changes(old: Route, new: Route, renaming: Renaming) -> Iterator[Change]:
    name, before, after = new.signature.name, _items(old), _items(new)
    for side in ("inputs", "outputs"):
        ours, theirs = ([spec.name for spec in getattr(route.signature, side)] for route in (old, new))
        if [one for one in ours if one in theirs] != [one for one in theirs if one in ours]:
            order = f"{', '.join(ours)} -> {', '.join(theirs)}"
            yield Change(name, "interface", "changed", f"order of {side}", (order,))
    outputs = {spec.name: spec for spec in new.signature.outputs}
    for spec in old.signature.outputs:
        if (other := outputs.get(spec.name)) and renaming.same_shape(spec.shape, other.shape):
            before[f"output {spec.name}"] = _described(replace(spec, shape=other.shape))
    yield from item_changes(name, before, after)


def item_changes(entrypoint: str, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[Change]:
    """Yield the changes between two descriptions of an interface, each a text by item."""
    for item in {**old, **new}:
        if old.get(item) != new.get(item):
            detail = " -> ".join(side[item] for side in (old, new) if item in side)
            action: Action = "added" if item not in old else "removed" if item not in new else "changed"
            yield Change(entrypoint, "interface", action, item, (detail,) if detail else ())


def _items(route: Route) -> dict[str, str]:
    signature = route.signature
    items = {f"input {spec.name}": _described(spec) for spec in signature.inputs}
    items |= {f"output {spec.name}": _described(spec) for spec in signature.outputs}
    items |= {f"size {size.name}": str(size) for size in signature.sizes}
    return items | {f"condition {condition.expression}": "" for condition in signature.conditions}


def _described(spec: TensorSpec) -> str:
    return type_text(spec) + (f", updating {spec.updates}" if spec.updates else "")
