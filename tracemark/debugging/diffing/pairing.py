"""Pairs the nodes of two builds by structure. No key holds a node's number, an FX name or a line number."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import TypeAlias

from tracemark.debugging.attribution import cost, main_origin
from tracemark.debugging.dataflow import Constant, Dataflow, Node, Operand, Result
from tracemark.debugging.sources import Sources
from tracemark.debuginfo.locations import SourceLocation


@dataclass(frozen=True, slots=True)
class _Traits:
    node: Node
    module: str
    function: tuple[str, str]
    span: tuple[int, int, int]
    """The expression's columns, and its number of lines."""
    text: str
    """The expression's text, which is empty when the source is not at hand."""
    own: int
    """A hash of the node's kind, its attributes and its operands other than results."""
    upstream: int
    """A hash of the node and all that it is computed from."""
    downstream: int
    """A hash of the node and all that is computed from it."""


_Key: TypeAlias = Callable[[_Traits], Hashable]

# From the surest to the loosest. Each pairs what the earlier ones left, and None pairs with nothing.
_KEYS: tuple[_Key, ...] = (
    lambda one: (one.module, one.function, one.span, one.upstream, one.downstream),
    lambda one: (one.module, one.function, one.span, one.upstream),
    lambda one: (one.module, one.function, one.span, one.downstream),
    lambda one: (one.module, one.function, one.text, one.own) if one.text else None,
    lambda one: (one.module, one.function, one.span, one.own),
    lambda one: (one.module, one.upstream),
    lambda one: (one.module, one.function, one.text, one.node.record.kind) if one.text else None,
    lambda one: (one.module, one.function, one.span, one.node.record.kind),
    lambda one: (one.module, one.function, one.own),
    lambda one: one.upstream,
    lambda one: (one.module, one.function, one.node.record.kind),
    lambda one: (one.module, one.own),
    lambda one: (one.function, one.span, one.node.record.kind),
)
# For an op whose module has a new name, and one that became another of its sort.
_REPLACEMENT_KEYS: tuple[_Key, ...] = (
    lambda one: (one.function, one.node.record.kind),
    lambda one: (one.module, one.function, cost(one.node.record.kind)),
)


def pair_nodes(old: Dataflow, new: Dataflow, sources: tuple[Sources, Sources]) -> dict[Node, Node]:
    """Return the new counterpart of each old node that has one."""
    pairs: dict[Node, Node] = {}
    olds, news = _traits(old, sources[0]), _traits(new, sources[1])
    for key in _KEYS:
        matches = _matches(list(map(key, olds)), list(map(key, news)))
        pairs.update((olds[left].node, news[right].node) for left, right in matches)
        taken = set(pairs.values())
        olds, news = [one for one in olds if one.node not in pairs], [one for one in news if one.node not in taken]
    for key in _REPLACEMENT_KEYS:
        _pair_replacements(olds, news, key, pairs)
    return pairs


def _pair_replacements(olds: Sequence[_Traits], news: Sequence[_Traits], key: _Key, pairs: dict[Node, Node]) -> None:
    """Pair an op with the only one left that has its key and reads the same values."""

    def wired(one: _Traits, counterpart: Callable[[Node], Node | None]) -> Hashable:
        varying = (operand for operand in one.node.operands if not isinstance(operand, Constant))
        reads = tuple(counterpart(operand.node) if isinstance(operand, Result) else operand for operand in varying)
        return key(one), reads

    candidates, taken = defaultdict(list), set(pairs.values())
    for one in news:
        if one.node not in taken:
            candidates[wired(one, lambda node: node)].append(one.node)
    for one in olds:
        if one.node not in pairs and len(found := candidates[wired(one, pairs.get)]) == 1:
            pairs[one.node] = found.pop()


def _matches(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """Yield the positions of equal keys: those in runs that keep their order, and then those that moved."""
    blocks = SequenceMatcher(None, old, new).get_matching_blocks()
    aligned = {left + step: right + step for left, right, size in blocks for step in range(size)}
    yield from ((left, right) for left, right in aligned.items() if old[left] is not None)
    waiting: dict[Hashable, deque[int]] = defaultdict(deque)
    for right in sorted(set(range(len(new))).difference(aligned.values())):
        waiting[new[right]].append(right)
    for left, key in enumerate(old):
        if left not in aligned and key is not None and waiting[key]:
            yield left, waiting[key].popleft()


def _traits(flow: Dataflow, sources: Sources) -> list[_Traits]:
    own: dict[Node, int] = {}
    upstream: dict[Node, int] = {}
    for node in flow.nodes:
        own[node] = hash((node.record.kind, *sorted(node.attributes.items()), *map(_token, node.operands)))
        reads = ((upstream[one.node], one.position) for one in node.operands if isinstance(one, Result))
        upstream[node] = hash((own[node], *reads))

    uses: dict[Node, list[int]] = defaultdict(list)
    for position, output in enumerate(flow.outputs.values()):
        if isinstance(output, Result):
            uses[output.node].append(position)
    traits = []
    for node in reversed(flow.nodes):
        downstream = hash((own[node], *sorted(uses[node])))
        for position, operand in enumerate(node.operands):
            if isinstance(operand, Result):
                uses[operand.node].append(hash((downstream, position)))
        origin = main_origin(node.record)
        at = (origin and origin.source_location) or SourceLocation("", 0)
        function, span = (at.file_name, at.function), (at.column, at.end_column, max(at.end_line - at.line, 0))
        module, text = origin.module_path if origin else "", _expression(at, sources)
        traits.append(_Traits(node, module, function, span, text, own[node], upstream[node], downstream))
    return traits[::-1]


def _token(operand: Operand) -> Hashable:
    if isinstance(operand, Constant):
        return operand.name if operand.is_named else operand.literal or operand.weight.shape
    return None if isinstance(operand, Result) else operand


def _expression(at: SourceLocation, sources: Sources) -> str:
    """Return as much of an expression's text as is on its first line."""
    line = sources[at.file_name].lines.get(at.line, "")
    end = at.end_column - 1 if at.end_column and at.end_line == at.line else None
    return line[max(at.column - 1, 0) : end].strip()
