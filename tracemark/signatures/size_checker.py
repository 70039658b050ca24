"""Checks the sizes of one call's tensors against those that an entry point was exported for."""

import ast
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import TypeAlias

from tracemark.errors import ArtifactError, InputError
from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Signature
from tracemark.signatures.size_expressions import Formula

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
_Fact: TypeAlias = tuple[str, int | None, int]
"""A tensor's name, an axis and its size there. With no axis, the number is the tensor's value."""


class SizeChecker:
    def __init__(self, signature: Signature, states: Collection[str] = (), has_engines: bool = False) -> None:
        # An engine's profile can be narrower than the export's range.
        self._made = "built" if has_engines else "exported"
        self._states = states
        self._shapes = {spec.name: spec.shape for spec in signature.inputs}
        self._ranges = {size.name: size for size in signature.sizes}
        self.sizes_by_value = {size.input: size.name for size in signature.sizes if size.input}
        """The named sizes that are the values of 0-d inputs, by input."""
        self._derived = {
            size: _Expression(size)
            for shape in self._shapes.values()
            for size in shape
            if isinstance(size, str) and size not in self._ranges
        }
        self._conditions = [(_Expression(one.expression), one.reason) for one in signature.conditions]

    def check(self, shapes: Shapes, values: Mapping[str, int]) -> dict[str, int]:
        """Return the named sizes, or raise an InputError. What depends on a tensor that is left out is not checked."""
        sizes: dict[str, int] = {}
        sources: dict[str, _Fact] = {}
        # A cache has many tensors that agree on an axis, and the first can stand for them all.
        derived: dict[tuple[int | str, int], _Fact] = {}
        seen = set()
        for name, shape in shapes.items():
            if (pair := (self._shapes[name], shape)) in seen:
                continue
            seen.add(pair)
            for axis, expected in enumerate(self._shapes[name]):
                if (size := shape[axis]) == (expected if isinstance(expected, int) else sizes.get(expected)):
                    continue
                if expected in self._derived:
                    derived.setdefault((expected, size), (name, axis, size))
                elif isinstance(expected, str) and expected not in sizes and size in self._ranges[expected]:
                    sizes[expected], sources[expected] = size, (name, axis, size)
                else:
                    self._require(expected, (name, axis, size), sizes, sources)
        for name, value in values.items():
            self._require(self.sizes_by_value[name], (name, None, value), sizes, sources)
        for (expected, _), fact in derived.items():
            self._require(expected, fact, sizes, sources)
        for condition, reason in self._conditions:
            if sizes.keys() >= condition.name_set and not _holds(condition, sizes):
                told = " and ".join(f"{self._told(sources[name])} ({name})" for name in condition.names)
                raise InputError(f"{told}, but {condition.text} is expected, as {reason}")
        return sizes

    def _require(self, expected: int | str, fact: _Fact, sizes: dict[str, int], sources: dict[str, _Fact]) -> None:
        try:
            problem = self._mismatch(expected, fact, sizes, sources)
        except (ArithmeticError, ValueError):
            problem = f"{expected} has no such value"
        if problem:
            raise InputError(f"{self._told(fact)}, but {problem}")

    def _told(self, fact: _Fact) -> str:
        name, axis, size = fact
        what = f"the value {size}" if axis is None else f"size {size} on axis {axis}"
        return f"{'state' if name in self._states else 'input'} {name!r} has {what}"

    def _mismatch(
        self, expected: int | str, fact: _Fact, sizes: dict[str, int], sources: dict[str, _Fact]
    ) -> str | None:
        """Return what was expected instead of the fact, or else record the named size that it determines."""
        size = fact[2]
        if isinstance(expected, int):
            return f"{expected} is expected"
        derived = self._derived.get(expected)
        names = derived.names if derived else [expected]
        if all(name in sizes for name in names):
            wanted = derived.value(sizes) if derived else sizes[expected]
            told = (self._told(sources[name]) for name in names)
            return None if size == wanted else f"{wanted} ({expected}) is expected, as {' and '.join(told)}"
        if len(names) > 1:
            return None
        name, value = names[0], size
        if derived:
            # torch.export allows only dimensions of the form scale * name + offset.
            offset = derived.value({name: 0})
            value, remainder = divmod(size - offset, derived.value({name: 1}) - offset)
            if remainder:
                return f"a size of the form {expected} is expected"
        sizes[name], sources[name] = value, fact
        if value in self._ranges[name]:
            return None
        allowed = f"the model was {self._made} for {f'{expected} with ' * bool(derived)}{name} {self._ranges[name]}"
        # A range may come from a line of the model, which the reason names.
        failed = (reason for one, reason in self._conditions if _rules_out(one, name, value))
        return f"{allowed}, as {reason}" if (reason := next(failed, None)) else allowed


class _Expression:
    def __init__(self, text: str) -> None:
        try:
            tree = size_expressions.parse(text)
            self.value: Formula = size_expressions.formula(tree)
        except ValueError as error:
            raise ArtifactError(f"the artifact is damaged: {error}") from error
        self.text = text
        self.name_set = frozenset(size_expressions.names_in(tree))
        self.names = sorted(self.name_set)

    @cached_property
    def conjuncts(self) -> list["_Expression"]:
        return [_Expression(ast.unparse(one)) for one in size_expressions.conjuncts(size_expressions.parse(self.text))]


def _rules_out(condition: _Expression, name: str, size: int) -> bool:
    """Return whether a condition fails for this size, whatever the others are."""
    return any(part.names == [name] and not _holds(part, {name: size}) for part in condition.conjuncts)


def _holds(condition: _Expression, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(condition.value(sizes))
    except (ArithmeticError, ValueError):
        return False
