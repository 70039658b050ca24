"""Records the Python state of a module, to tell what `forward` changed and to put it back."""

import copy
import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType, ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn

from tracemark.converter.capture.outside_variables import Slots, TensorAttributes, Variables, View, owners_of_variables
from tracemark.converter.fx.torch_private import MODULE_REGISTRIES, OpOverload, fake_tensor, schema_of, script_tensors

_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, torch.dtype, torch.device)
_CODE = (type, FunctionType, MethodType, staticmethod, classmethod)
_LARGEST_ARRAY = 2**20
"""The most elements of a NumPy array that is copied. A larger one is taken to be a constant table."""

_ABSENT = object()


@dataclass(frozen=True, slots=True)
class Attribute:
    """A place that holds a value: an attribute of an object, or an item of a dict."""

    path: str
    holder: MutableMapping[Any, Any] = field(compare=False)
    key: Any = field(compare=False)
    is_weight: bool = field(default=False, compare=False)
    """Whether it is a registered parameter or buffer."""
    value: Any = field(default=None, compare=False)
    """What it held when it was found."""


@dataclass(frozen=True, slots=True)
class _Record:
    container: Any
    contents: Any
    owner: Attribute
    """The attribute that leads to the container."""
    has_attributes: bool
    holds_weights: bool


class ModuleState:
    """A shallow copy of each container and outside variable that the module reaches. Tensors are not copied.

    If it `is_thorough`, it also looks at the attributes of tensors, and behind bound methods and partial functions.
    """

    def __init__(self, root: object, is_thorough: bool = False) -> None:
        self._is_thorough = is_thorough
        self._records: dict[int, _Record] = {}
        self.tensors: dict[int, torch.Tensor] = {}
        """Every tensor that was found, by id."""
        self._owners: set[object] = set()
        self._kinds: set[type] = set()
        self._empty: list[tuple[Any, _Record, Any]] = []
        pending = deque([(root, Attribute("", {}, None))])
        while pending:
            pending.extend(self._record(*pending.popleft()))

    def attributes(self, is_wanted: Callable[[Any], bool]) -> Iterator[tuple[Attribute, Any]]:
        """Yield each attribute, item of a dict and outside variable whose recorded value is wanted, with that value."""
        for record in (one for one in self._records.values() if isinstance(one.contents, dict)):
            yield from ((_attribute(record, key), one) for key, one in record.contents.items() if is_wanted(one))

    def changes(self, identify: Callable[[torch.Tensor], Hashable] = id) -> list[Attribute]:
        """Return the attributes that differ from the record, other than weights replaced by other tensors."""
        return list(dict.fromkeys(one for record in self._touched() for one in _changes(record, identify)))

    def watch(self, attribute: Attribute) -> Callable[[], bool]:
        """Return a quick test of whether the attribute is among the `changes`."""
        related = [one for one in self._records.values() if attribute.path.startswith(one.owner.path)]
        return lambda: any(attribute in _changes(one, id) for one in related if not _is_as_recorded(one))

    def holds(self, kinds: tuple[type, ...]) -> bool:
        """Return whether a value of one of those kinds was found, other than a plain number or string."""
        return any(issubclass(kind, kinds) for kind in self._kinds)

    def restore(self, only: Callable[[Attribute], bool] | None = None) -> None:
        """Put back all that has changed, or `only` some attributes."""
        for record in self._touched():
            container, contents = record.container, record.contents
            if not isinstance(contents, dict):
                if any(map(only or bool, _changes(record, id))):
                    _refill(container, contents)
            elif only is None and isinstance(container, dict):
                if list(container) != list(contents) or any(container[key] is not contents[key] for key in contents):
                    _refill(container, contents)
            else:
                for key in _changed_keys(record, id):
                    if only is None or only(_attribute(record, key)) or only(record.owner):
                        container[key] = contents.get(key)
                        if key not in contents:
                            del container[key]

    def has(self, container: object) -> bool:
        return id(container) in self._records

    def recorded(self, identity: int) -> Any:
        """Return the recorded contents of the container that has this id."""
        return self._records[identity].contents

    def take_changes(self) -> list[tuple[int, str, Any]]:
        """Return the id, path and contents of each container that has changed at all, and put it back."""
        places = ((one, next(iter(_changes(one, id)), one.owner)) for one in self._touched())
        taken = [(id(one.container), place.path, _copied(one.container)) for one, place in places]
        for identity, _, _ in taken:
            self.refill(identity, self.recorded(identity))
        return taken

    def refill(self, identity: int, contents: Any) -> None:
        """Give other contents to the container that has this id."""
        container = self._records[identity].container
        if not isinstance(container, View):
            return _refill(container, contents)
        for key in container.keys() - contents.keys():
            del container[key]
        return container.update({key: one for key, one in contents.items() if container.get(key, _ABSENT) is not one})

    def _touched(self) -> list[_Record]:
        for container, parent, key in self._empty:
            if container and id(container) not in self._records:
                contents: Any = {} if isinstance(container, dict) else []
                self._records[id(container)] = _Record(container, contents, _attribute(parent, key), False, False)
        return [one for one in self._records.values() if not _is_as_recorded(one)]

    def _is_set_aside(self, parent: _Record, key: Any, value: Any) -> bool:
        """Return whether a value needs no record yet. Most of a module's containers are its empty tables of hooks."""
        if type(value) in (OrderedDict, set) and not value and not self._is_thorough:
            self._empty.append((value, parent, key))
            return True
        return isinstance(value, _PLAIN)

    def _record(self, value: Any, owner: Attribute) -> Iterator[tuple[Any, Attribute]]:
        """Copy one value if it is a container, and yield what it holds."""
        is_known_kind = type(value) in self._kinds
        if not isinstance(value, _CODE):
            self._kinds.add(type(value))
        for code in () if is_known_kind else (one for one in owners_of_variables(value) if one not in self._owners):
            self._owners.add(code)
            path = code.__name__ if isinstance(code, type) else ""
            yield from self._copy(Variables(code), Attribute(path, {}, None), has_attributes=True)
        if isinstance(value, torch.Tensor):
            if self._is_thorough and id(value) not in self.tensors:
                yield from self._copy(TensorAttributes(value), owner, has_attributes=True)
            self.tensors[id(value)] = value
        elif self._is_thorough and isinstance(value, partial):
            yield (value.func, value.args, value.keywords), owner
        elif self._is_thorough and isinstance(value, MethodType | BuiltinMethodType | MethodWrapperType):
            yield value.__self__, owner
        elif isinstance(value, torch.jit.ScriptModule):
            yield from ((tensor, owner) for tensor in script_tensors(value))
        elif isinstance(value, tuple):
            yield from ((item, owner) for item in value)
        elif isinstance(value, Variables):
            yield from self._copy(value, owner, has_attributes=True)
        elif isinstance(value, dict | list | set | deque):
            yield from self._copy(value, owner)
        # A traced array only passes for one with `isinstance`, and its writes are in the graph.
        elif issubclass(type(value), np.ndarray) and value.size <= _LARGEST_ARRAY:
            self._records[id(value)] = _Record(value, value.copy(), owner, False, False)
        elif _is_part_of_a_model(value):
            for name in MODULE_REGISTRIES if isinstance(value, nn.Module) else ():
                yield from self._copy(vars(value)[name], owner, has_attributes=True, holds_weights=name != "_modules")
            yield from self._copy(vars(value), owner, has_attributes=True)
        if getattr(type(value), "__slots__", None) and id(value) not in self._owners and owners_of_variables(value):
            self._owners.add(id(value))
            yield from self._copy(Slots(value), owner, has_attributes=True)

    def _copy(
        self, container: Any, owner: Attribute, has_attributes: bool = False, holds_weights: bool = False
    ) -> Iterator[tuple[Any, Attribute]]:
        if id(container) in self._records:
            return
        contents = _copied(container)
        record = self._records[id(container)] = _Record(container, contents, owner, has_attributes, holds_weights)
        if isinstance(contents, dict):
            inner = ((key, value) for key, value in contents.items() if not self._is_set_aside(record, key, value))
            if isinstance(container, Variables):
                inner = ((key, value) for key, value in inner if _is_users_data(value))
            yield from ((value, _attribute(record, key)) for key, value in inner)
        else:
            yield from ((item, owner) for item in contents if not isinstance(item, _PLAIN))


@contextmanager
def restoring(module: nn.Module) -> Iterator[ModuleState]:
    """Undo, on leaving, what was done to the module's attributes. Writes into its tensors are not undone."""
    state = ModuleState(module)
    try:
        yield state
    finally:
        state.restore()


@contextmanager
def sparing_real_tensors() -> Iterator[None]:
    """Keep tracing from really running `add_(1)` and the like on a plain tensor attribute, as it would to fold it.

    This changes torch for the whole process, so only one thread at a time may be inside.
    """
    is_folded = fake_tensor.should_allow_numbers_as_tensors

    def is_folded_harmlessly(op: OpOverload) -> bool:
        return is_folded(op) and not schema_of(op).is_mutable

    with mock.patch.object(fake_tensor, "should_allow_numbers_as_tensors", is_folded_harmlessly):
        yield


def _is_users_data(value: Any) -> bool:
    """Return whether to look inside an outside variable. A library's object, such as a connection, is left alone."""
    is_plain_container = type(value).__module__ in ("builtins", "collections", "types")
    return (
        is_plain_container
        or isinstance(value, torch.Tensor | nn.Module | np.ndarray)
        or bool(owners_of_variables(value))
    )


def _is_part_of_a_model(value: Any) -> bool:
    # Loggers, threads, hooks' handles and their like belong to the process, which must not be wound back.
    if isinstance(value, nn.Module):
        return True
    package = type(value).__module__.partition(".")[0]
    is_library = (
        isinstance(value, ModuleType) or package in sys.stdlib_module_names or package in ("torch", "tracemark")
    )
    return isinstance(value, SimpleNamespace) or (not is_library and type(getattr(value, "__dict__", None)) is dict)


def _attribute(record: _Record, key: Any) -> Attribute:
    path = f"{record.owner.path}.{key}".lstrip(".") if record.has_attributes else f"{record.owner.path}[{key!r}]"
    return Attribute(path, record.container, key, record.holds_weights, record.container.get(key))


def _changes(record: _Record, identify: Callable[[torch.Tensor], Hashable]) -> list[Attribute]:
    container, contents = record.container, record.contents
    if isinstance(container, np.ndarray):
        return [record.owner] * (container.tobytes() != contents.tobytes())
    if not isinstance(contents, dict):
        return [record.owner] * (not _same(list(container), contents, identify))
    if not record.has_attributes and container.keys() != contents.keys():
        return [record.owner]
    return [_attribute(record, key) for key in _changed_keys(record, identify)]


def _changed_keys(record: _Record, identify: Callable[[torch.Tensor], Hashable]) -> list[Any]:
    def has_changed(key: Any) -> bool:
        values = record.container.get(key, _ABSENT), record.contents.get(key, _ABSENT)
        is_new_weight = record.holds_weights and all(isinstance(one, torch.Tensor) for one in values)
        return not is_new_weight and not _same(*values, identify)

    return list(filter(has_changed, {**record.contents, **record.container}))


def _same(new: Any, old: Any, identify: Callable[[torch.Tensor], Hashable]) -> bool:
    if new is old:
        return True
    if isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor):
        return identify(new) == identify(old)
    if isinstance(new, list | tuple) and type(new) is type(old):
        return len(new) == len(old) and all(_same(*pair, identify) for pair in zip(new, old, strict=True))
    return type(new) is type(old) and isinstance(new, _PLAIN) and bool(new == old)


def _copied(container: Any) -> Any:
    if isinstance(container, dict | View):
        return dict(container)
    if isinstance(container, np.ndarray):
        return copy.copy(container)
    # A list's own items are wanted, whatever a subclass makes of them.
    return list.copy(container) if isinstance(container, list) else list(container)


def _is_as_recorded(record: _Record) -> bool:
    # Most containers are a module's empty tables of hooks.
    if type(record.contents) is dict and not record.contents:
        return not record.container
    now, then = _copied(record.container), record.contents
    if isinstance(now, np.ndarray):
        return bool(now.tobytes() == then.tobytes())
    if isinstance(now, dict):
        return list(now) == list(then) and all(map(operator.is_, now.values(), then.values()))
    return len(now) == len(then) and all(map(operator.is_, now, then))


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = contents
        return
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)
