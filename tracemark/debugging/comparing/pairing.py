"""Finds which FX node of one export is which of another."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set

from tracemark.debugging.attribution import fx_values, held_fx_nodes
from tracemark.debuginfo.labels import fx_node_of, without_window
from tracemark.debuginfo.locations import Origin, Position
from tracemark.debuginfo.records import OperationRecord

_IDLE_RUN = 4
"""The most nodes in a row that are expected to undo each other, as two transposes do."""


def labels_of(operations: Iterable[OperationRecord]) -> set[str]:
    return {label for op in operations for labels in fx_values(op) for label in labels}


def emitted_fx_nodes(operations: Iterable[OperationRecord]) -> set[str]:
    """Return the FX nodes that are an origin of some op."""
    return {origin.fx_node for op in operations for origin in op.origins}


def origins_by_fx_node(operations: Iterable[OperationRecord]) -> dict[str, Origin]:
    """Return, by FX node, the origins whose exact values the ops' results hold."""
    found: dict[str, Origin] = {}
    for op in operations:
        held = held_fx_nodes(op)
        found |= {origin.fx_node: origin for origin in op.origins if origin.fx_node in held}
    return found


def module_key(origin: Origin) -> Hashable:
    """Return the torch op and the module, which stay the same in another export, even of edited source."""
    return origin.torch_op, origin.module_path


def line_key(origin: Origin) -> Hashable:
    """Return the module key with the file and line. The folders depend on the import path, so they are left out."""
    location = origin.source_location
    return module_key(origin), location and (location.file_name.rpartition("/")[2], location.line)


def same_place(one: Origin, other: Origin) -> bool:
    """Return whether two origins are the same call, down to the column if both exports recorded that."""
    locations = (origin.source_location for origin in (one, other) if origin.position is Position.EXACT)
    columns = {(location.column, location.end_column) for location in locations if location}
    return line_key(one) == line_key(other) and len(columns) < 2


def pair_by_origin(ours: Mapping[str, Origin], theirs: Mapping[str, Origin]) -> dict[str, str]:
    """Return our name for each of their nodes. Those of a module key, or else a line, pair in order if as many."""
    pairs: dict[str, str] = {}
    for key in (line_key, module_key):
        our_groups = _grouped(ours, key)
        for group, names in _grouped(theirs, key).items():
            if len(names) == len(our_groups[group]):
                pairs |= zip(names, our_groups[group], strict=True)
    return pairs


def without_namesakes(
    pairs: Mapping[str, str], operations: Sequence[OperationRecord], reads: Mapping[str, Set[str]]
) -> dict[str, str]:
    """Drop the pairs that have only their name in common, given the nodes that each of theirs reads.

    A node that did nothing left no origin to pair it by. It is the same node if it comes from one that gave its tensor.
    """
    placed = emitted_fx_nodes(operations)
    tensors = (set(map(fx_node_of, labels)) for op in operations for labels in fx_values(op))
    sources = {name: names - {name} for names in tensors for name in names - placed if names & placed}

    def comes_from(name: str, wanted: Set[str], depth: int) -> bool:
        operands = reads.get(name, ()) if depth else ()
        return any(pairs.get(one) in wanted or comes_from(one, wanted, depth - 1) for one in operands)

    return {
        name: ours for name, ours in pairs.items() if ours not in sources or comes_from(name, sources[ours], _IDLE_RUN)
    }


def renamed_labels(labels: Iterable[str], pairs: Mapping[str, str]) -> dict[str, str]:
    """Return our label for each of theirs, given our labels and our name for each of their nodes."""
    theirs = {ours: name for name, ours in pairs.items()}
    known = [(one, theirs[node]) for one in sorted(labels) if (node := fx_node_of(one)) in theirs]
    renamed = {name + one.removeprefix(fx_node_of(one)): one for one, name in known}
    # Their whole value serves for a window of ours.
    return {without_window(label): one for label, one in renamed.items()} | renamed


def _grouped(origins: Mapping[str, Origin], key: Callable[[Origin], Hashable]) -> defaultdict[Hashable, list[str]]:
    groups = defaultdict(list)
    # An export numbers the nodes of an operator in order: add, add_1, ..., add_10.
    for name in sorted(origins, key=lambda name: (len(name), name)):
        groups[key(origins[name])].append(name)
    return groups
