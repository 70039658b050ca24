"""Lists ops by source line, by module, one by one, or beside a source file."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from tracemark.debugging.attribution import main_origin
from tracemark.debugging.sources import SourceText
from tracemark.debugging.text import columns, counted, fold_repeats, operation_notes, place_text, tally
from tracemark.debuginfo.records import OperationRecord

_MOST_PLACES = 3
_SHOWN_ELSEWHERE = ("passes", "precision", "partition")


def by_line(operations: Sequence[OperationRecord]) -> Iterator[str]:
    """List the kinds of op that each line became, in source order. A fused op is under each of its lines."""
    lines = _operations_by_line(operations)
    yield from columns((place_text(*line), _kinds(ops)) for line, ops in sorted(lines.items()))


def by_module(operations: Sequence[OperationRecord]) -> Iterator[str]:
    """List modules as a tree, each with the count of all its ops and the kinds of its own. Shared ops are in each."""
    own: dict[str, dict[int, OperationRecord]] = defaultdict(dict)
    classes: dict[str, str] = {}
    for position, op in enumerate(operations):
        for origin in op.origins:
            own[origin.module_path][position] = op
            classes.setdefault(origin.module_path, origin.module_class.rpartition(".")[2])
        if not op.origins:
            own[""][position] = op
    children: dict[str, dict[str, None]] = defaultdict(dict)
    for path in own:
        while path:
            children[path.rpartition(".")[0]][path] = None
            path = path.rpartition(".")[0]

    def subtree(path: str) -> tuple[set[int], list[str]]:
        # By the median, since an op that layers share runs before all of them.
        found = ((child.rpartition(".")[2], subtree(child)) for child in children[path])
        below = dict(sorted(found, key=lambda child: median(child[1][0])))
        held = set(own.get(path, ())).union(*(ops for ops, _ in below.values()))
        kinds = f": {_kinds(sorted(own[path].values(), key=lambda op: op.kind))}" if path in own else ""
        lines = [f"{f' ({classes[path]})' if classes.get(path) else ''}  {counted(len(held), 'op')}{kinds}"]
        for name, (head, *rest) in fold_repeats({name: text for name, (_, text) in below.items()}).items():
            lines += [f"  {name}{head}", *(f"  {line}" for line in rest)]
        return held, lines

    head, *rest = subtree("")[1]
    yield from (f"(root){head}", *rest)


def by_op(operations: Sequence[OperationRecord]) -> Iterator[str]:
    def row(op: OperationRecord) -> tuple[str, ...]:
        origin = main_origin(op)
        others = f" and {counted(len(op.origins) - 1, 'more origin')}" if len(op.origins) > 1 else ""
        notes = "".join(f"; {key}: {text}" for key, text in operation_notes(op).items() if key not in _SHOWN_ELSEWHERE)
        precision = str(op.metadata("precision") or "")
        return str(op.op_id), op.name, op.kind, precision, f"{origin or '(no trace)'}{others}{notes}"

    yield from columns(map(row, operations))


def annotated(name: str, source: SourceText, operations: Sequence[OperationRecord]) -> Iterator[str]:
    """List a source file, with the ops under each line that became some. A line that calls others counts theirs."""
    direct = {line: ops for (file, line), ops in _operations_by_line(operations).items() if file == name}
    reached: dict[int, dict[int, OperationRecord]] = defaultdict(dict)
    for op in operations:
        for frame in (frame for origin in op.origins for frame in origin.call_stack if frame.file_name == name):
            reached[frame.line][id(op)] = op
    yield f"{name}: {source.caveat}" if source.caveat else name
    numbers = sorted({*source.lines, *reached})
    digits = len(str(max(numbers, default=0)))
    for number in numbers:
        text = source.lines.get(number, "").expandtabs(4)
        yield f"{number:{digits}} | {text}".rstrip()
        ops = direct.get(number, [])
        called = len(reached.get(number, ())) - len(ops)
        if notes := [*tally(op.kind for op in ops), *([f"{counted(called, 'op')} in what it calls"] if called else [])]:
            yield f"{'':{digits}} = {text[: len(text) - len(text.lstrip())]}{', '.join(notes)}"


def precision_notes(operations: Sequence[OperationRecord]) -> Iterator[str]:
    """List each precision and reason once, with the lines that it is about."""
    noted = defaultdict(list)
    for op in operations:
        if precision := op.metadata("precision"):
            noted[f"{precision}, as {op.metadata('precision_reason')}"].append(op)
    for note, ops in sorted(noted.items(), key=lambda item: -len(item[1])):
        places = [place_text(*line) for line in _operations_by_line(ops)]
        more = f" and {counted(len(places) - _MOST_PLACES, 'more line')}" if len(places) > _MOST_PLACES else ""
        yield f"{note}: {counted(len(ops), 'op')} at {', '.join(places[:_MOST_PLACES])}{more}"


def _operations_by_line(operations: Iterable[OperationRecord]) -> dict[tuple[str, int], list[OperationRecord]]:
    lines = defaultdict(list)
    for op in operations:
        for line in dict.fromkeys((at.file_name, at.line) for at in op.source_locations) or [("", 0)]:
            lines[line].append(op)
    return lines


def _kinds(operations: Iterable[OperationRecord]) -> str:
    return ", ".join(tally(op.kind for op in operations))
