"""Orders tagged ops into runs, turns the runs into parts, and wires the parts into the routes."""

from bisect import bisect_left
from collections import Counter
from dataclasses import replace

from tracemark.debuginfo.labels import without_run
from tracemark.ir import EntryPoint, Module, Op, Output, Rewriter, Symbol, Value
from tracemark.ir.module import claim_unique_name
from tracemark.passes.partitioning.names import as_identifier, replace_steps, tensor_names
from tracemark.passes.partitioning.pieces import Piece
from tracemark.passes.partitioning.sizes import AxisNames
from tracemark.passes.partitioning.tags import Flow, Tag, Tags
from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Condition


def anchor_results(module: Module, rewriter: Rewriter) -> None:
    """Give each result that is an input, or that would be copied, an op of its own for a strategy to place."""
    for entry in module.entry_points.values():
        copied, results = Flow(entry.graph).copied, list(entry.graph.results)
        for index, (output, value) in enumerate(zip(entry.outputs, results, strict=True)):
            # A result that crosses keeps its name, and a part's input with a state's name would pass for that state.
            is_misnamed = output.name in module.states and len(value.users) > 1
            if value.op is None or value.op in copied or is_misnamed:
                b = rewriter.appending(entry.graph, (output.origin,))
                results[index] = b.build("reshape", value, shape=value.shape).result
        entry.graph.set_results(results)


def cut(module: Module, tags: Tags) -> dict[Tag, list[str]]:
    """Replace each graph by its parts, and return the names of those that each tag gave."""
    part_names, tensors = set(module.entry_points), tensor_names(module)
    parts: dict[str, EntryPoint] = {}
    by_tag: dict[Tag, list[str]] = {}
    for entry in module.entry_points.values():
        flow = Flow(entry.graph)
        runs = schedule(flow, {op: tags[op] for op in entry.graph if op in tags})
        wanted = _part_names(entry.name, [tag for tag, _ in runs])
        made = [entry]
        is_whole = wanted == [entry.name]
        # Even a whole graph must lose the inputs that it does not read, before it can stand for another.
        if not is_whole or runs[0][0].shared:
            made = _Cut(entry, flow, [ops for _, ops in runs], tensors).parts(wanted)
            for part in made:
                part.name = part.name if is_whole else claim_unique_name(part.name, part_names)
            replace_steps(module, entry, made)
        for (tag, _), part in zip(runs, made, strict=True):
            parts[part.name] = part
            by_tag.setdefault(tag, []).append(part.name)
    module.entry_points = parts
    return by_tag


def schedule(flow: Flow, tags: Tags) -> list[tuple[Tag, list[Op]]]:
    """Order the ops into runs of one tag, each depending only on earlier runs. With two tags, no order has fewer."""
    tags = dict.fromkeys(flow.placed, Tag()) | tags
    sources = flow.sources_among(tags)
    runs = _as_late_as_possible(sources, tags)
    latest = {op: index for index, (_, ops) in enumerate(runs) for op in ops}
    indices: dict[Tag, list[int]] = {}
    for index, (tag, ops) in enumerate(runs):
        indices.setdefault(tag, []).append(index)
        ops.clear()
    # Work on the graph's inputs alone waits until it is needed, and other work stays near what it reads.
    chosen: dict[Op, int] = {}
    for op, before in sources.items():
        possible = indices[tags[op]]
        chosen[op] = possible[bisect_left(possible, max((chosen[one] for one in before), default=latest[op]))]
        runs[chosen[op]][1].append(op)
    return [(tag, ops) for tag, ops in runs if ops]


def _as_late_as_possible(sources: dict[Op, set[Op]], tags: Tags) -> list[tuple[Tag, list[Op]]]:
    """Build runs from the end, taking a tag that can be finished, or else the one with the most switches before it."""
    urgency: dict[Op, tuple[int, int]] = {}
    for position, (op, before) in enumerate(sources.items()):
        urgency[op] = max((urgency[one][0] + (tags[one] != tags[op]) for one in before), default=0), position
    readers = Counter(one for before in sources.values() for one in before)
    foreign_readers = Counter(tags[one] for op, before in sources.items() for one in before if tags[one] != tags[op])
    ready: dict[Tag, list[Op]] = {}
    for op in sources:
        if not readers[op]:
            ready.setdefault(tags[op], []).append(op)
    runs = []
    while ready:
        tag = max(ready, key=lambda one: (not foreign_readers[one], max(urgency[op] for op in ready[one])))
        for op in ready[tag]:  # which grows along the way
            for source in sources[op]:
                readers[source] -= 1
                foreign_readers[tags[source]] -= tags[source] != tag
                if not readers[source]:
                    ready.setdefault(tags[source], []).append(source)
        runs.append((tag, ready.pop(tag)))
    return runs[::-1]


def _part_names(whole: str, tags: list[Tag]) -> list[str]:
    """Name the part for each tag, with a number if it would have the name of another or pass for the whole."""
    stems = [tag.name or whole for tag in tags]
    counts = Counter([*stems, whole] if len(stems) > 1 else stems)
    return [
        f"{stem}_{stems[: index + 1].count(stem)}" if counts[stem] > 1 else stem for index, stem in enumerate(stems)
    ]


def _size_names(condition: Condition) -> set[str]:
    return size_expressions.names_in(size_expressions.parse(condition.expression))


class _Cut:
    """The cutting of one graph."""

    def __init__(self, entry: EntryPoint, flow: Flow, runs: list[list[Op]], taken: set[str]) -> None:
        self._entry, self._taken = entry, taken
        self._results = list(zip(entry.outputs, entry.graph.results, strict=True))
        self._names = {value: output.name for output, value in reversed(self._results)}
        self._names |= {argument: argument.name for argument in entry.graph.arguments}
        self._scalars: dict[Symbol, Value] = {}
        self._pieces: list[Piece] = []
        placed = {op for ops in runs for op in ops}
        axis_names = AxisNames([*entry.input_sizes(), *(size for op in entry.graph.walk() for size in op.binds)])
        for ops in runs:
            piece = Piece(flow, ops, placed, axis_names)
            piece.gather_sizes(self._scalar_of)
            self._pieces.append(piece)
        self._pieces[-1].gather_sizes(self._scalar_of, self._unchecked_sizes())

    def _unchecked_sizes(self) -> set[Symbol]:
        """Return the sizes of conditions that no piece could check, which a runtime of bare parts would miss."""
        sizes = {size.name: size for size in self._entry.input_sizes()}
        groups = ({sizes[name] for name in _size_names(condition)} for condition in self._entry.conditions)
        return set().union(*(group for group in groups if not any(group <= one.solver.known for one in self._pieces)))

    def _scalar_of(self, size: Symbol) -> Value | None:
        giver = next((piece for piece in self._pieces if size in piece.solver.known), None)
        if giver and size not in self._scalars:
            self._scalars[size] = giver.give_size(size)
            self._names[self._scalars[size]] = claim_unique_name(size.name, self._taken)
        return self._scalars.get(size)

    def parts(self, names: list[str]) -> list[EntryPoint]:
        crossing = {value for piece in self._pieces for value in piece.inputs}
        return [self._part(piece, name, crossing) for piece, name in zip(self._pieces, names, strict=True)]

    def _part(self, piece: Piece, name: str, crossing: set[Value]) -> EntryPoint:
        outputs = self._outputs(piece, name, crossing)
        graph = piece.extract(self._names, [value for _, value in outputs])
        inputs = {argument.name for argument in graph.arguments}
        # The route knows what an output updates, even when the part never reads the old value.
        part = EntryPoint(
            name, graph, [one if one.updates in inputs else replace(one, updates=None) for one, _ in outputs]
        )
        known = {size.name for size in part.input_sizes()}
        part.conditions = [condition for condition in self._entry.conditions if _size_names(condition) <= known]
        part.carried_sizes = self._entry.carried_sizes
        return part

    def _outputs(self, piece: Piece, part: str, crossing: set[Value]) -> list[tuple[Output, Value]]:
        made = {value: op.origins[-1] for op in piece.own for value in op.results}
        returned = [(output, value) for output, value in self._results if value in made]
        passed = [value for value in made if value in crossing and value not in self._entry.graph.results]
        unnamed = [value for value in passed if value not in self._names]
        for value in unnamed:
            label = without_run(value.holds[-1]) if value.holds and len(unnamed) > 1 else "output"
            self._names[value] = claim_unique_name(as_identifier(f"{part}_{label}"), self._taken)
        if not returned and not passed:
            # A part that only checks something still needs an output to be a model.
            last, name = piece.own[-1], claim_unique_name(as_identifier(f"{part}_checked"), self._taken)
            return [(Output(name, last.origins[-1]), (last.results or last.operands)[0])]
        return [*returned, *((Output(self._names[value], made[value]), value) for value in passed)]
