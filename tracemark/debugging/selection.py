"""Picks ops by source line, by module and by kind, for the filters of every command."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache

from tracemark.debuginfo.locations import Origin, Place, is_within
from tracemark.debuginfo.records import OperationRecord
from tracemark.errors import UsageError

_Test = Callable[[OperationRecord], bool]


def select(operations: Iterable[OperationRecord], *queries: str) -> list[OperationRecord]:
    """Return the ops that any query picks, whether it is read as a place in the source, a module or a kind."""
    tests = [test for query in _texts(queries) for test in _tests_for(query)]
    return [op for op in operations if any(test(op) for test in tests)]


def picks_origin(query: str, op: OperationRecord, origin: Origin) -> bool:
    """Return whether the query would pick the op for this origin alone."""
    return bool(select([replace(op, origins=(origin,))], query))


def narrow(
    operations: Iterable[OperationRecord],
    *,
    lines: Sequence[str] = (),
    modules: Sequence[str] = (),
    kinds: Sequence[str] = (),
) -> list[OperationRecord]:
    """Return the ops at any of the lines, in any of the modules and of any of the kinds. No filter passes all."""
    filters = [
        [make(query) for query in _texts(queries)]
        for make, queries in ((_at_place, lines), (_in_module, modules), (_of_kind, kinds))
        if queries
    ]
    return [op for op in operations if all(any(test(op) for test in tests) for tests in filters)]


def _texts(queries: object) -> Sequence[str]:
    listed = [queries] if isinstance(queries, str) else queries
    if not isinstance(listed, Collection) or not all(isinstance(query, str) for query in listed):
        raise UsageError(f"a line, a module or a kind is given as text, not as {queries!r}")
    return list(listed)


def _tests_for(query: str) -> list[_Test]:
    return [_in_module(query), _of_kind(query), *([_at_place(query)] if Place.parse(query) else [])]


def _at_place(query: str) -> _Test:
    # Any frame of a call stack counts, so the line that calls a layer selects all that the layer does.
    if (place := Place.parse(query)) is None:
        raise UsageError(f"{query!r} is not a place in the source, such as model.py:42 or model.py:40-50")
    return lambda op: any(place.covers(frame) for origin in op.origins for frame in origin.call_stack)


def _in_module(pattern: str) -> _Test:
    holds = cache(lambda path: is_within(path, pattern))
    return lambda op: any(holds(origin.module_path) for origin in op.origins)


def _of_kind(pattern: str) -> _Test:
    """Match the node's kind, in any case, or a torch op such as aten.linear. Either may be a glob."""

    def from_torch_op(op: OperationRecord) -> bool:
        return "." in pattern and any(fnmatchcase(f"{one.torch_op}.", f"{pattern}.*") for one in op.origins)

    return lambda op: fnmatchcase(op.kind.lower(), pattern.lower()) or from_torch_op(op)
