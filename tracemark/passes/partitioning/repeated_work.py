"""Finds the work that several parts of one entry point have in common, because they come from rounds of one loop."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import TypeAlias

from tracemark.ir import EntryPoint, Module, Op
from tracemark.ir.constants import Constant
from tracemark.ir.matching import REARRANGING
from tracemark.passes.partitioning.by_capability import fallback_reasons
from tracemark.passes.partitioning.matching import settings_of
from tracemark.passes.partitioning.tags import Flow, Tag, Tags
from tracemark.passes.partitioning.weights import StoredWeights

_Parts: TypeAlias = frozenset[str]


def site_of(op: Op) -> Hashable:
    """Return a key that an op shares with those that the same expression gave in other calls of its module."""
    origin = op.origins[-1]
    return origin.torch_op, origin.module_path, origin.source_location


def can_repeat(part: EntryPoint) -> bool:
    """Return False if the part finds a size in its data. One name could not stand for that size in several runs."""
    return set(part.input_sizes()).issuperset(size for op in part.graph for size in op.binds)


def has_no_weights(op: Op) -> bool:
    """Return whether the op treats all its operands as data, whether they are constants or not."""
    return op.definition.elementwise or op.kind in (*REARRANGING, "concat")


def repeated_work(module: Module) -> Tags:
    """Tag the layers that several parts of one route run, and the work around them, by the parts that have them.

    This is a guess from where the ops come from. It only says where to cut: parts are merged once proved equal.
    """
    routes = [{step.part for step in route.steps} for route in module.routes.values()]
    if all(len(route) < 2 for route in routes):
        return {}
    parts = module.entry_points.items()
    flows = {name: Flow(part.graph) for name, part in parts if can_repeat(part) and not fallback_reasons(part)}
    census = _Census(flows, StoredWeights(module))
    layers = {op: census.holders(op) for op in census.layers}
    layers = {op: group for op, group in layers.items() if any(len(group & route) > 1 for route in routes)}
    numbers = {group: number for number, group in enumerate(dict.fromkeys(layers.values()), 1)}
    tags: Tags = {}
    for flow in flows.values() if layers else ():
        for op, around in _enclosing(flow, layers):
            # One expression can serve several groups of layers, as a shared activation does.
            inside = [group for group in around if op not in census.layers and group <= census.holders(op, 1)]
            if (group := min(inside, key=numbers.__getitem__, default=census.holders(op))) in numbers:
                tags[op] = Tag(number=numbers[group])
    return tags


class _Census:
    """A count, part by part, of the ops that have one source, one kind and one weight."""

    def __init__(self, flows: Mapping[str, Flow], weights: StoredWeights) -> None:
        self.layers: dict[Op, Constant] = {}
        """The largest weight of each op that has any. Its other constants may change from round to round."""
        self._places: dict[Op, tuple[Hashable, int]] = {}
        self._holders: dict[tuple[Hashable, int], set[str]] = {}
        for name, flow in flows.items():
            counts: Counter[Hashable] = Counter()
            for op in (op for op in flow.placed if op.definition.is_pure):
                matrices = [one.constant for one in weights.read_by([op]) if one.constant.type.rank > 1]
                if matrices and not has_no_weights(op):
                    self.layers[op] = max(matrices, key=lambda one: (one.nbytes, one.name))
                key = site_of(op), settings_of(op), self.layers.get(op)
                counts[key] += 1
                self._places[op] = key, counts[key]
                self._holders.setdefault(self._places[op], set()).add(name)

    def holders(self, op: Op, count: int | None = None) -> _Parts:
        """Return the parts that have `count` ops like this one. The default is as many as its own has so far."""
        key, own = self._places.get(op, (None, 0))
        return frozenset(self._holders.get((key, count or own), ()))


def _enclosing(flow: Flow, groups: Mapping[Op, _Parts]) -> Iterator[tuple[Op, set[_Parts]]]:
    """Yield each op with the groups that have both a layer which it depends on, and one which depends on it."""
    before: dict[Op, set[_Parts]] = {}
    after: dict[Op, set[_Parts]] = {op: {groups[op]} if op in groups else set() for op in flow.sources}
    for op, sources in flow.sources.items():
        before[op] = after[op].union(*(before[source] for source in sources))
    for op, sources in reversed(flow.sources.items()):
        for source in sources:
            after[source] |= after[op]
        yield op, before[op] & after[op]
