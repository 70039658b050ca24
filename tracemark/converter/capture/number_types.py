"""Has a model's tests of type take a symbolic number for the `int`, `float` or `bool` that it stands for.

Such a test forces no value and leaves no guard, so its wrong side would be traced without a sign. torch's own code
still sees the symbolic types.
"""

import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import nn

from tracemark.converter.capture.source_files import is_machinery, is_users_file, portable_name
from tracemark.converter.capture.tracing.tracer import current_tracer

_PLAIN: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


@contextmanager
def with_plain_types(root: nn.Module) -> Iterator[None]:
    """Answer `isinstance`, `match` and `type` as eager would. Only one thread at a time may be inside."""
    with ExitStack() as stack:
        for kind in _PLAIN:
            stack.enter_context(_posing(kind, _apparent_class))
        for namespace in _namespaces(root):
            if namespace.setdefault("type", _Type) is _Type:
                stack.callback(namespace.pop, "type", None)
        yield


def _apparent_class(number: Any) -> type:
    """Return the `__class__` of a symbolic number, which `isinstance` reads if the real type does not fit."""
    asker = sys._getframe(1)
    if asker.f_code.co_name == "__instancecheck__" and asker.f_back:
        asker = asker.f_back
    kind = type(number)
    return _PLAIN.get(kind, kind) if _is_models(asker.f_code.co_filename) and current_tracer() else kind


@cache
def _is_models(path: str) -> bool:
    name = portable_name(path)
    return not (is_machinery(name) or name.startswith("torch/"))


@contextmanager
def _posing(kind: type, class_of: Callable[[Any], type]) -> Iterator[None]:
    """Give a class the property `__class__`, which an assignment would take for the class's own class."""
    (attributes,) = gc.get_referents(vars(kind))
    attributes["__class__"] = held = property(class_of)
    try:
        # Any assignment has Python forget what it has looked up in the class.
        kind.__doc__ = kind.__doc__
        yield
    finally:
        del attributes["__class__"]
        kind.__doc__ = kind.__doc__
        del held


def _namespaces(root: nn.Module) -> Iterator[dict[str, Any]]:
    """Yield the globals of the user's own files, and of those that define the model's layers."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and (path := vars(module).get("__file__")) and is_users_file(path):
            yield vars(module)
    for layer in {type(one) for one in root.modules()}:
        if inspect.isfunction(forward := inspect.getattr_static(layer, "forward")):
            namespace = getattr(inspect.unwrap(forward), "__globals__", {})
            if _is_models(namespace.get("__file__") or ""):
                yield namespace


class _LikeType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not _Type:
            return super().__call__(*args, **kwargs)
        kind = type(*args, **kwargs)
        return cls if kind is type else _PLAIN.get(kind, kind) if current_tracer() else kind

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type) if cls is _Type else super().__instancecheck__(value)

    def __getitem__(cls, parameters: Any) -> Any:
        return type[parameters]


class _Type(type, metaclass=_LikeType):
    """What the name `type` means in the model's files during a trace. No object can change what the real one gives."""
