"""Finds the variables outside a module that the user's own code in it can reach.

They are the globals that its functions name, the variables of their closures, and the attributes of its classes.
`forward` can keep state in any of them, just as in an attribute. Those of installed libraries are left out, since other
threads share them.
"""

import dis
import sys
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import suppress
from functools import cache
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from tracemark.converter.capture.source_files import is_users_file
from tracemark.converter.fx.torch_private import FAKE_TENSOR_ATTRIBUTES


class View(MutableMapping[str, Any]):
    """Some named values as a dict that writes through."""

    _names: Iterable[str]

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in self._names if name in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Variables(View):
    """The variables that one function can reach, or the attributes of one class."""

    def __init__(self, owner: FunctionType | type, with_closure: bool = True) -> None:
        self._owner = owner
        self._cells: dict[str, CellType] = {}
        if isinstance(owner, FunctionType) and with_closure:
            self._cells = dict(zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True))
        names = vars(owner) if isinstance(owner, type) else (*self._cells, *_global_names(owner.__code__))
        self._names = [name for name in names if not name.startswith(("__", "_abc_"))]

    def __getitem__(self, name: str) -> Any:
        if name not in self._cells:
            return (vars(self._owner) if isinstance(self._owner, type) else self._owner.__globals__)[name]
        with suppress(ValueError):
            return self._cells[name].cell_contents
        raise KeyError(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = value
        elif isinstance(self._owner, type):
            setattr(self._owner, name, value)
        else:
            self._owner.__globals__[name] = value

    def __delitem__(self, name: str) -> None:
        if name in self._cells:
            del self._cells[name].cell_contents
        elif isinstance(self._owner, type):
            delattr(self._owner, name)
        else:
            del self._owner.__globals__[name]


class Slots(View):
    """The attributes of an object whose class has `__slots__`."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        members = (one for kind in type(owner).__mro__ for one in vars(kind).items())
        self._names = self._slots = {
            name: member for name, member in members if isinstance(member, MemberDescriptorType)
        }

    def __getitem__(self, name: str) -> Any:
        with suppress(AttributeError):
            return self._slots[name].__get__(self._owner)
        raise KeyError(name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._slots[name].__set__(self._owner, value)

    def __delitem__(self, name: str) -> None:
        self._slots[name].__delete__(self._owner)


class TensorAttributes(View):
    """The attributes that a model has put on a tensor."""

    def __init__(self, tensor: object) -> None:
        self._names = self._attributes = vars(tensor)

    def __getitem__(self, name: str) -> Any:
        if name.startswith("_") or name in FAKE_TENSOR_ATTRIBUTES:
            raise KeyError(name)
        return self._attributes[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._attributes[name] = value

    def __delitem__(self, name: str) -> None:
        del self._attributes[name]


def owners_of_variables(value: Any) -> list[FunctionType | type]:
    """Return the user's own function that a value is or wraps, or else the user's own classes of the value."""
    function = value.__func__ if isinstance(value, MethodType | staticmethod | classmethod) else value
    if isinstance(function, FunctionType):
        return [function] * is_users_file(function.__code__.co_filename)
    return [kind for kind in (value if isinstance(value, type) else type(value)).__mro__ if _is_users_class(kind)]


def _is_users_class(kind: type) -> bool:
    """Judge by the first method, since a class does not know its file, or else by its module."""
    # Some methods are a library's, such as the `__replace__` that every dataclass has from Python 3.13.
    methods = (one for one in vars(kind).values() if isinstance(one, FunctionType))
    if method := next((one for one in methods if one.__module__ == kind.__module__), None):
        return is_users_file(method.__code__.co_filename)
    path = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return is_users_file(path) if path else kind.__module__ == "__main__"


@cache
def _global_names(code: CodeType) -> tuple[str, ...]:
    own = (one.argval for one in dis.get_instructions(code) if one.opname.endswith("_GLOBAL"))
    nested = (name for inner in code.co_consts if isinstance(inner, CodeType) for name in _global_names(inner))
    return tuple(dict.fromkeys((*own, *nested)))
