"""The table of substitutes, which stand in for torch functions that cannot be traced as they are.

A lowering comes too late for a function that fixes a dynamic size while it is traced, or that takes something a graph
cannot hold, such as packed weights. Its substitute computes the same result with other torch functions.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self, TypeVar

from torch.overrides import TorchFunctionMode

from tracemark.converter.capture.substitutes.libraries import replacing_library_functions

_SUBSTITUTES: dict[object, Callable[..., Any]] = {}

_Function = TypeVar("_Function", bound=Callable[..., Any])


def substitutes(*functions: object) -> Callable[[_Function], _Function]:
    """Register a substitute for each function. It takes the call's arguments, and may return NotImplemented."""

    def add(substitute: _Function) -> _Function:
        _SUBSTITUTES.update(dict.fromkeys(functions, substitute))
        return substitute

    return add


class Substituting(TorchFunctionMode):
    """Calls the substitute of each function that has one."""

    def __init__(self) -> None:
        super().__init__()
        self._entries: list[ExitStack] = []

    def __enter__(self) -> Self:
        self._entries.append(ExitStack())
        self._entries[-1].enter_context(replacing_library_functions())
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        with self._entries.pop():
            super().__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (substitute := _SUBSTITUTES.get(func)) and (result := substitute(*args, **kwargs)) is not NotImplemented:
            return result
        return func(*args, **kwargs)
