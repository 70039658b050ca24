"""The table of substitutes, which stand in for torch functions that cannot be traced as they are.

A lowering comes too late for a function that fixes a dynamic size while it is traced, or that takes something a graph
cannot hold, such as packed weights. Its substitute computes the same result with other torch functions.

Most functions are seen by a `TorchFunctionMode`. The others, such as NumPy's, are *patched* while that mode is on.
"""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from types import FunctionType, ModuleType
from typing import Any, NoReturn, Self, TypeVar
from unittest import mock

from torch.overrides import TorchFunctionMode

from tracemark.converter.capture.source_files import located_error, portable_name

_NOT_THE_MODEL = ("tracemark/", "torch/", "numpy/")

_SUBSTITUTES: dict[object, list[Callable[..., Any]]] = {}
_PATCHES: dict[tuple[object, str], list[Callable[..., Any]]] = {}

_Function = TypeVar("_Function", bound=Callable[..., Any])


def substitutes(*functions: object) -> Callable[[_Function], _Function]:
    """Register a substitute for each function. It takes the call's arguments, and may return NotImplemented.

    Of several substitutes for one function, the latest is asked first.
    """

    def add(substitute: _Function) -> _Function:
        for function in functions:
            _SUBSTITUTES.setdefault(function, []).insert(0, substitute)
        return substitute

    return add


def has_substitute(function: object) -> bool:
    return function in _SUBSTITUTES


def patches(owner: object, *names: str) -> Callable[[_Function], _Function]:
    """Register a substitute for functions of a module or a class that a `TorchFunctionMode` does not see.

    A library's module that need not be installed is given by its name, and is patched only if it has been imported.
    """

    def add(substitute: _Function) -> _Function:
        for name in names:
            _PATCHES.setdefault((owner, name), []).append(substitute)
        return substitute

    return add


def refuse(reason: str) -> NoReturn:
    """Refuse the model at the line that is running."""
    running = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    lines = [line for line in running if not portable_name(line[0]).startswith(_NOT_THE_MODEL)]
    raise located_error(reason, lines[0] if lines else None)


class Substituting(TorchFunctionMode):
    """Calls the substitute of each function that has one. Only one thread at a time may be inside."""

    def __init__(self) -> None:
        super().__init__()
        self._entered: list[ExitStack] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for (owner, name), candidates in _PATCHES.items():
                stack.enter_context(_patched(owner, name, candidates))
            super().__enter__()  # type: ignore[no-untyped-call]
            self._entered.append(stack.pop_all())
        return self

    def __exit__(self, *error: Any) -> None:
        with self._entered.pop():
            super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for substitute in _SUBSTITUTES.get(func, ()):
            if (result := substitute(*args, **kwargs)) is not NotImplemented:
                return result
        return func(*args, **kwargs)


def _patched(owner: object, name: str, candidates: list[Callable[..., Any]]) -> AbstractContextManager[Any]:
    """Send this thread's calls of a function to its substitutes first."""
    holder = sys.modules.get(owner) if isinstance(owner, str) else owner
    function: Any = getattr(holder, name, None)
    thread = threading.get_ident()
    # A model may have imported the function by name, so where it can be done, the function itself is changed.
    in_place = isinstance(holder, ModuleType) and isinstance(function, FunctionType) and not function.__closure__
    if isinstance(owner, str) and not in_place:
        # The library is not in use, or the function is someone's wrapper, which may compute anything.
        return nullcontext()
    original = _copy_of(function) if in_place else function

    def redirect(*args: Any, **kwargs: Any) -> Any:
        for substitute in candidates if threading.get_ident() == thread else ():
            if (result := substitute(*args, **kwargs)) is not NotImplemented:
                return result
        return original(*args, **kwargs) if original else NotImplemented

    if in_place:
        return _redirected(function, redirect)
    return mock.patch.object(owner, name, wraps(function)(redirect) if function else redirect, create=True)


@contextmanager
def _redirected(function: FunctionType, substitute: Callable[..., Any]) -> Iterator[None]:
    code, defaults = function.__code__, function.__kwdefaults__
    function.__kwdefaults__ = {**(defaults or {}), "_substitute": substitute}
    function.__code__ = _redirect.__code__
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults


def _redirect(*args: Any, _substitute: Callable[..., Any], **kwargs: Any) -> Any:
    return _substitute(*args, **kwargs)


def _copy_of(function: FunctionType) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
