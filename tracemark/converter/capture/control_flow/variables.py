"""Tells what a branch or a loop body changed in Python, and undoes it so that another path can start from the same."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

from tracemark.converter.capture.module_state import ModuleState
from tracemark.converter.capture.outside_variables import Variables

UNBOUND: Any = type("Unbound", (), {})()
"""The value of a variable that has none."""


@dataclass(frozen=True, slots=True)
class Place:
    """A variable, or a container such as a list or an object's attributes. Its value is a copy of the contents."""

    identity: int
    name: str = field(compare=False)
    cell: CellType | None = field(default=None, compare=False)


class PythonState:
    """The variables that some blocks of a rewritten function use, and every container that can be reached from them."""

    def __init__(self, *blocks: Callable[..., Any]) -> None:
        functions = list(_functions(blocks))
        cells = ((name, cell) for one in functions for name, cell in _cells(one) if not name.startswith("_tm_"))
        self._variables = {Place(id(cell), name, cell): _contents(cell) for name, cell in cells}
        named = [SimpleNamespace(**{place.name: value}) for place, value in self._variables.items()]
        outside = [Variables(one, with_closure=False) for one in functions]
        self._containers = ModuleState((*named, *outside), is_thorough=True)

    def variable(self, name: str) -> Place | None:
        return next((place for place in self._variables if place.name == name), None)

    def iterator(self) -> str | None:
        """Return the name of an iterator within reach, if there is one. Its steps cannot be undone."""
        names = [place.name for place, value in self._variables.items() if isinstance(value, Iterator)]
        names += [one.path for one, _ in self._containers.attributes(lambda value: isinstance(value, Iterator))]
        return next(iter(names), None)

    def is_shared(self, value: Any) -> bool:
        """Return whether a container was there before, so that other code may hold it too."""
        return self._containers.has(value)

    def before(self, place: Place) -> Any:
        return self._variables[place] if place.cell else self._containers.recorded(place.identity)

    def take_changes(self) -> dict[Place, Any]:
        """Return the value of each place that has changed, and put back the one from before."""
        changes = {place: _contents(place.cell) for place in self._variables if place.cell}
        changes = {place: value for place, value in changes.items() if value is not self._variables[place]}
        self.assign({place: self._variables[place] for place in changes})
        return changes | {Place(key, path): value for key, path, value in self._containers.take_changes()}

    def assign(self, values: Mapping[Place, Any]) -> None:
        for place, value in values.items():
            if place.cell is None:
                self._containers.refill(place.identity, value)
            elif value is not UNBOUND:
                place.cell.cell_contents = value
            else:
                del place.cell.cell_contents


def _functions(blocks: Any) -> Iterator[FunctionType]:
    """Yield the blocks, and the blocks that those of Tracemark's own among them call."""
    for block in blocks:
        if isinstance(block, Calling):
            yield from _functions(block.blocks)
        elif block is not None:
            yield block


@dataclass(frozen=True, slots=True)
class Calling:
    """A function of Tracemark's own, which changes nothing but what the `blocks` that it calls do."""

    function: Callable[..., Any]
    blocks: tuple[Any, ...] = ()

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


def _cells(function: FunctionType) -> Iterator[tuple[str, CellType]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND
