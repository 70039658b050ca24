"""Lowers a function that a user wrote with torch, which is held to less than the built-in ones are."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils._pytree import tree_leaves

from tracemark.converter.lowering import LoweringBuilder
from tracemark.ir import Value


@dataclass(frozen=True, slots=True)
class _InOneImport:
    """Traces are cached by function. This one's last only for an import, since it may read variables that change."""

    function: Callable[..., Any]
    identity: object

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def call_users_function(
    b: LoweringBuilder,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    writable: Sequence[Any] = (),
) -> Any:
    """Lower one call. The model sees what it writes to the `writable` arguments, and to no others."""
    results = b.call(_InOneImport(function, b.context.identity), *args, **kwargs)
    for value in tree_leaves((args, kwargs)):
        if isinstance(value, Value) and value not in tree_leaves(writable):
            b.updates.pop(value, None)
    return results
