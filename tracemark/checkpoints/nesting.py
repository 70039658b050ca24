"""Lazy mappings of values that are read when they are looked up, flat or nested."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tracemark.checkpoints.entries import Path, Position, dotted
from tracemark.errors import UsageError

_Read = Callable[[], Any]


class LazyValues(Mapping[Any, Any]):
    def __init__(self, reads: Mapping[Any, _Read]) -> None:
        self._reads = reads

    def __getitem__(self, key: Any) -> Any:
        return self._reads[key]()

    def __contains__(self, key: object) -> bool:
        return key in self._reads

    def __iter__(self) -> Iterator[Any]:
        return iter(self._reads)

    def __len__(self) -> int:
        return len(self._reads)

    def __repr__(self) -> str:
        return f"<lazy mapping of {list(self._reads)}>"


def nest(leaves: Iterable[tuple[Path, _Read]], above: Path = ()) -> LazyValues:
    groups: dict[str | int, list[tuple[Path, _Read]]] = {}
    for path, read in leaves:
        groups.setdefault(path[0], []).append((path[1:], read))
    return LazyValues({step: _branch(group, (*above, step)) for step, group in groups.items()})


def _branch(leaves: list[tuple[Path, _Read]], above: Path) -> _Read:
    if not all(path for path, _ in leaves):
        if len(leaves) > 1:
            raise UsageError(f"there is no nested form, since {dotted(above)!r} is both an entry and a group of them")
        return leaves[0][1]
    branch = nest(leaves, above)
    # A list that a selection has left gaps in stays a mapping from positions.
    if all(isinstance(step, Position) for step in branch) and set(branch) == set(range(len(branch))):
        return lambda: [branch[index] for index in range(len(branch))]
    return lambda: branch
