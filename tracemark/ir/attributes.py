"""Helpers for the attributes of ops: numbers, strings, dtypes, dimensions, types, constants, and tuples of them."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeAlias

from tracemark.ir.dims import Dim, Symbol, SymDim
from tracemark.ir.types import TensorType

Attributes: TypeAlias = Mapping[str, Any]


def frozen(value: Any) -> Any:
    return tuple(map(frozen, value)) if isinstance(value, list | tuple | range) else value


def key_of(attributes: Attributes) -> Hashable:
    """Return a key that is equal exactly when the attributes are, telling 0.0 from -0.0."""
    return tuple(
        (name, repr(value) if isinstance(value, float) else value) for name, value in sorted(attributes.items())
    )


def map_dims(value: Any, change: Callable[[SymDim], Dim]) -> Any:
    if isinstance(value, SymDim):
        return change(value)
    if isinstance(value, tuple):
        return tuple(map_dims(item, change) for item in value)
    if isinstance(value, TensorType):
        return value.with_shape(map_dims(value.shape, change))
    return value


def symbols_in(value: Any) -> Iterator[Symbol]:
    for dim in dims_in(value):
        yield from dim.symbols


def dims_in(*values: Any) -> list[SymDim]:
    found: list[SymDim] = []
    for value in values:
        if type(value) is SymDim:
            found.append(value)
        elif type(value) is TensorType:
            found += dims_in(*value.shape)
        elif isinstance(value, tuple):
            found += dims_in(*value)
    return found
