"""The table of substitutes for a library's plain Python functions, whose calls torch does not report to a mode."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any, TypeVar

_SUBSTITUTES: dict[tuple[str, str], Callable[..., Any]] = {}

_Function = TypeVar("_Function", bound=Callable[..., Any])


def replaces(module: str, name: str) -> Callable[[_Function], _Function]:
    """Register a substitute for the function of that name in a module, which need not be installed.

    Other threads call the substitute too while a model is traced, so it must also be right for real tensors.
    """

    def add(substitute: _Function) -> _Function:
        _SUBSTITUTES[module, name] = substitute
        return substitute

    return add


@contextmanager
def replacing_library_functions() -> Iterator[None]:
    """Have each function that has a substitute call that, in the modules that have been imported."""
    with ExitStack() as stack:
        for (module, name), substitute in _SUBSTITUTES.items():
            function = getattr(sys.modules.get(module), name, None)
            # A function with a closure is someone's wrapper, which may compute anything.
            if isinstance(function, FunctionType) and not function.__closure__:
                stack.enter_context(redirected(function, substitute))
        yield


@contextmanager
def redirected(function: FunctionType, substitute: Callable[..., Any]) -> Iterator[None]:
    """Change the function itself and not its module, since a model may hold it under any name."""
    code, defaults = function.__code__, function.__kwdefaults__
    function.__kwdefaults__ = {**(defaults or {}), "_substitute": substitute}
    function.__code__ = _redirect.__code__
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults


def _redirect(*args: Any, _substitute: Callable[..., Any], **kwargs: Any) -> Any:
    return _substitute(*args, **kwargs)
