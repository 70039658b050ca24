"""Defines what an op means. Each kind of op is one class in `ops/`, registered with `@define`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tracemark.errors import IRError


@dataclass(frozen=True, slots=True)
class OpDef:
    """The rules and traits of one kind of op.

    Every rule takes the operands by position and the attributes by keyword, and returns one result or a tuple.
    `infer` maps types to types. A primitive has `evaluate`, which maps torch tensors to torch tensors. A composite has
    `decompose`, which takes a builder first and maps values to values.

    Two attribute names are reserved. `binds` lists the sizes that become known when the op runs, and is not passed to
    `evaluate`. `regions` is passed to the rules of an op that has regions: graphs to `infer`, callables to `evaluate`.
    """

    kind: str
    infer: Callable[..., Any]
    evaluate: Callable[..., Any] | None = None
    decompose: Callable[..., Any] | None = None
    elementwise: bool = False
    """Each result element depends only on the operands' elements at its own broadcast position."""
    has_effect: bool = False
    """The op must run even when nothing reads it."""
    random: bool = False
    """Two runs give different results, so the op is neither folded nor merged."""
    opaque: bool = False
    """The compiler cannot compute the op and knows nothing of it, so it is neither folded nor merged."""
    unfolded: bool = False
    """The op stays even when its operands are constants, since storing its result would defeat it."""

    @property
    def is_pure(self) -> bool:
        """Whether the operands and attributes are known to determine the results."""
        return not (self.random or self.opaque)


DEFINITIONS: dict[str, OpDef] = {}

_Rules = TypeVar("_Rules", bound=type)


def register(definition: OpDef) -> None:
    if definition.kind in DEFINITIONS or (definition.evaluate is None) == (definition.decompose is None):
        raise IRError(f"{definition.kind} must be defined once, with either evaluate or decompose")
    DEFINITIONS[definition.kind] = definition


def define(kind: str, **traits: bool) -> Callable[[_Rules], _Rules]:
    """Return a decorator that registers a class's `infer`, and its `evaluate` or `decompose`, as the op `kind`."""

    def add(rules: _Rules) -> _Rules:
        register(OpDef(kind, *(getattr(rules, name, None) for name in ("infer", "evaluate", "decompose")), **traits))  # type: ignore[arg-type]
        return rules

    return add


def lookup(kind: str) -> OpDef:
    if kind not in DEFINITIONS:
        raise IRError(f"there is no op named {kind!r}")
    return DEFINITIONS[kind]


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)
