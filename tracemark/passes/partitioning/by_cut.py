"""Cuts an entry point at modules and after named values."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TypeAlias

from tracemark.debuginfo.labels import fx_node_of, without_run
from tracemark.debuginfo.locations import Origin, Place, is_within
from tracemark.errors import UsageError
from tracemark.ir import Graph, Module, Op, Rewriter
from tracemark.passes.partitioning.names import as_identifier, check_name, suggestion
from tracemark.passes.partitioning.tags import ALWAYS_COPIED, Flow, Strategy, Tag, Tags

Places: TypeAlias = str | Sequence[str] | Mapping[str, str | Sequence[str]]


@dataclass(frozen=True)
class ByCut(Strategy):
    """A strategy that makes a part of each of `modules`, and of the work that leads up to each of `values`.

    Each takes a string or a list of them. A mapping from names to either names the parts, and may join several places
    in one part.
    """

    modules: Places = ()
    """Paths of submodules, as `named_modules` gives them, or globs."""
    _: KW_ONLY
    values: Places = ()
    """Values to cut after, each as the name of an FX node or as `"file.py:42"`."""

    def __post_init__(self) -> None:
        if not (_by_part(self.modules, "modules") + _by_part(self.values, "values")):
            raise UsageError("ByCut needs modules or values to cut at")

    def _tag(self, module: Module, rewriter: Rewriter) -> Tags:
        paths = {
            path: Tag(name or as_identifier(path)) for name, some in _by_part(self.modules, "modules") for path in some
        }
        for path in paths:
            if not any(ops_from(graph, path) for graph in module.graphs()):
                raise unknown_module(module, path)
        values = _by_part(self.values, "values")
        for value in (value for _, some in values for value in some):
            if not any(_makers(graph, value) for graph in module.graphs()):
                raise _unknown_value(module, value)
        by_entry = {}
        for name, entry in module.entry_points.items():
            flow = Flow(entry.graph)
            by_entry[name] = _tag_values(flow, values, _tag_modules(flow, paths))
        return _with_distinct_names(by_entry)


def ops_from(graph: Graph, path: str) -> list[Op]:
    """Return the ops that came from the `torch.nn.Module` at this path. A merged op counts if any origin does."""
    ops = (op for op in graph if op.kind not in ALWAYS_COPIED)
    return [op for op in ops if any(is_within(origin.module_path, path) for origin in op.origins)]


def unknown_module(module: Module, path: str, where: str = "") -> UsageError:
    paths = {origin.module_path for graph in module.graphs() for op in graph for origin in op.origins} - {""}
    known = {one.rsplit(".", levels)[0] for one in paths for levels in range(one.count(".") + 1)} - {path}
    longer = sorted(one for one in known if one.endswith(f".{path}"))
    tops = sorted(one for one in known if "." not in one)
    advice = f"; did you mean {longer[0]!r}?" if longer else suggestion(path, known)
    listing = f"; the outermost modules are: {', '.join(tops)}" if tops else ""
    return UsageError(f"no op{where} comes from a module {path!r}{advice or listing}")


def _by_part(places: Places, option: str) -> list[tuple[str, list[str]]]:
    """Return each part's name, or "" if it has none, with its places."""

    def listed(some: object) -> list[str]:
        items = [some] if isinstance(some, str) else some
        if not isinstance(items, Sequence) or not all(isinstance(item, str) and item for item in items):
            raise UsageError(f"{option} takes a string, a list of them, or a mapping from names to either: {places!r}")
        return list(items)

    parts = [("", [one]) for one in listed(places)] if not isinstance(places, Mapping) else []
    for name, some in places.items() if isinstance(places, Mapping) else ():
        check_name(name)
        parts.append((name, listed(some)))
    every = [place for _, some in parts for place in some]
    if twice := [place for place in every if every.count(place) > 1]:
        raise UsageError(f"{option} has {twice[0]!r} twice")
    return parts


def _tag_modules(flow: Flow, paths: Mapping[str, Tag]) -> Tags:
    def tag_of(origin: Origin) -> Tag:
        innermost = max((path for path in paths if is_within(origin.module_path, path)), key=len, default=None)
        return Tag() if innermost is None else paths[innermost]

    # A module that works on sizes or weights alone has nothing but ops that would otherwise be copied.
    found = [ops_from(flow.graph, path) for path in paths]
    pinned = {op for ops in found if flow.copied.issuperset(ops) for op in ops}
    ops = [op for op in flow.graph if op in pinned or op not in flow.copied]
    choices = [list(dict.fromkeys(map(tag_of, reversed(op.origins)))) for op in ops]
    computing = flow.computing()
    # A check, or an input that is only handed back, is not worth a part outside the modules.
    loose = [
        tags == [Tag()] and (op not in computing or _only_returns(op)) for op, tags in zip(ops, choices, strict=True)
    ]
    certain: dict[Tag, list[int]] = {}
    for position, tags in enumerate(choices):
        if len(tags) == 1 and not loose[position]:
            certain.setdefault(tags[0], []).append(position)

    def distance(position: int, tag: Tag) -> int:
        if tag not in certain:
            return -1 if tag.name else len(ops)
        index = bisect_left(certain[tag], position)
        return min(abs(position - near) for near in certain[tag][max(index - 1, 0) : index + 1])

    # An op that was merged across a boundary joins the side that it stands nearest to.
    return {
        op: min([*tags, *certain] if loose[position] else tags, key=lambda tag: distance(position, tag))
        for position, (op, tags) in enumerate(zip(ops, choices, strict=True))
    }


def _only_returns(op: Op) -> bool:
    return op.kind == "reshape" and op.operands[0].type == op.result.type


def _tag_values(flow: Flow, values: list[tuple[str, list[str]]], tags: Tags) -> Tags:
    """Tag for each value the ops before it that no module and no earlier value has taken."""
    makers = [(name, {op for value in some for op in _makers(flow.graph, value)}) for name, some in values]
    cones = [(name, ops, flow.upstream(ops)) for name, ops in makers]
    for number, (name, ops, cone) in enumerate(sorted(cones, key=lambda one: len(one[2])), 1):
        pinned = ops if flow.copied.issuperset(ops) else set()
        free = [op for op in cone if (op in pinned or op not in flow.copied) and tags.get(op, Tag()) == Tag()]
        tags |= dict.fromkeys(free, Tag(name, number))
        # Inside a module's part, the cut splits that part.
        split = {tags[op] for op in ops if op in tags and not tags[op].number}
        tags |= {op: Tag(name or tags[op].name, number) for op in cone if tags.get(op) in split}
    return tags


def _makers(graph: Graph, value: str) -> list[Op]:
    ops = [op for op in graph if op.kind not in ALWAYS_COPIED]
    named = [op for op in ops if any(value in (held, fx_node_of(held)) for held in _labels(op))]
    if named or not (place := Place.parse(value)):
        return named
    return [op for op in ops if any(map(place.covers, op.origins[-1].call_stack))]


def _labels(op: Op) -> list[str]:
    return [without_run(label) for result in op.results for label in result.holds]


def _unknown_value(module: Module, value: str) -> UsageError:
    for op in module.walk():
        if any(origin.fx_node == value for origin in op.origins):
            return UsageError(
                f"there is no place to cut after {value!r}: it is a weight, is in a branch or a loop, "
                f"or was merged into the {op.kind} at {op.origins[-1]}"
            )
    known = (held for graph in module.graphs() for op in graph for held in _labels(op))
    return UsageError(f"{value!r} is no FX node and no file:line that computes a value{suggestion(value, known)}")


def _with_distinct_names(by_entry: Mapping[str, Tags]) -> Tags:
    """Join the tags of all graphs. Where several have a part of one name, prefix each with its graph's name."""
    names = [name for tags in by_entry.values() for name in {tag.name for tag in tags.values()}]
    return {
        op: replace(tag, name=f"{entry}_{tag.name}") if tag.name and names.count(tag.name) > 1 else tag
        for entry, tags in by_entry.items()
        for op, tag in tags.items()
    }
