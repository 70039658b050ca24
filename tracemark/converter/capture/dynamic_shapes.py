"""Reads `dynamic_shapes`, in each of the forms that people write it, as the dynamic axes of each flattened input."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import AdditionalInputs, Dim, ShapesCollection

from tracemark.converter.fx.torch_private import DimHint, tree_flatten_with_path, tree_leaves
from tracemark.errors import UsageError


class OptionalName(str):
    """A name for an axis that the model's code may fix, as `Dim.AUTO` allows."""


@dataclass(frozen=True, slots=True)
class DynamicAxis:
    """An axis of an example whose size may vary, or an int argument that may."""

    input: int
    """The position among the flattened arguments."""
    axis: int | None
    """The axis, counted from the front, or None for an int."""
    size: int
    """The size in the user's example."""
    dim: Any
    """What `torch.export` is told: a `Dim`, or a hint such as `Dim.DYNAMIC`."""
    name: str | None
    """The user's string, or the name of the `Dim` that this one is or is derived from. One name is one variable."""
    label: str
    """How a message refers to it, as in "axis 0 of x"."""

    @property
    def is_optional(self) -> bool:
        """Whether the user leaves it to the model's code if the size is dynamic at all."""
        return isinstance(self.dim, DimHint) and self.dim.type == Dim.AUTO.type

    @property
    def variable(self) -> int:
        """The example's value of the variable, which differs from the size for a `Dim` such as `2 * half`."""
        return (self.size - self.size_at(0)) // (self.size_at(1) - self.size_at(0))

    def size_at(self, variable: int) -> int:
        return int(self.dim.fn(variable)) if hasattr(self.dim, "root") else variable

    def allows(self, variable: int) -> bool:
        """Return whether a value of the variable is within the bounds that the user gave."""
        root = getattr(self.dim, "root", self.dim)
        return bool((root.min or 0) <= variable and (root.max is None or variable <= root.max))


@dataclass(frozen=True, slots=True)
class _Leaf:
    """A flattened argument, with what the user said of it."""

    path: str
    value: Any
    spec: Any


def read_dynamic_axes(module: torch.nn.Module, call: inspect.BoundArguments, shapes: Any) -> tuple[DynamicAxis, ...]:
    """Return the dynamic axes of a call of `forward`, in the order of its flattened arguments."""
    if isinstance(shapes, ShapesCollection | AdditionalInputs):
        shapes = _collected(module, call, shapes)
    if shapes is None:
        return ()
    if isinstance(shapes, Mapping):
        return _axes_of(call, _by_name(call, shapes))
    if not _is_sequence(shapes):
        raise UsageError(
            "dynamic_shapes must be a tuple with an item for each argument, or a dict by the arguments' names, as in "
            f"({{0: 'batch'}},) or {{'x': {{0: 'batch'}}}}, not {shapes!r}"
        )
    errors = []
    for reading in _by_position(call, shapes):
        try:
            return _axes_of(call, reading)
        except UsageError as error:
            errors.append(error)
    raise errors[0]


def _collected(module: torch.nn.Module, call: inspect.BoundArguments, shapes: Any) -> Any:
    try:
        return shapes.dynamic_shapes(module, call.args, call.kwargs)
    except (ValueError, TypeError) as error:
        raise UsageError(f"the {type(shapes).__name__} does not fit the example: {error}") from error


def _parameter_of_kind(call: inspect.BoundArguments, kind: object) -> str | None:
    return next((name for name in call.arguments if call.signature.parameters[name].kind == kind), None)


def _by_name(call: inspect.BoundArguments, shapes: Mapping[Any, Any]) -> dict[str, Any]:
    """Arrange a dict by `forward`'s parameters. It may name what `**kwargs` takes, or hold a lone tensor's axes."""
    if shapes and all(isinstance(key, int) for key in shapes) and len(call.args) + len(call.kwargs) == 1:
        return _by_position(call, [shapes])[0]
    keywords = _parameter_of_kind(call, inspect.Parameter.VAR_KEYWORD)
    named = {name: spec for name, spec in shapes.items() if name in call.arguments}
    for name, spec in shapes.items():
        if keywords and name not in named and name in call.arguments[keywords]:
            named[keywords] = {**(named.get(keywords) or {}), name: spec}
        elif name not in named and not (spec is None and name in call.signature.parameters):
            given = [*(one for one in call.arguments if one != keywords), *call.arguments.get(keywords or "", ())]
            raise UsageError(f"dynamic_shapes names {name!r}, but the example's arguments are {', '.join(given)}")
    return named


def _by_position(call: inspect.BoundArguments, shapes: Sequence[Any]) -> list[dict[str, Any]]:
    """Return the ways to arrange a tuple by `forward`'s parameters, the likelier first.

    `torch.export` wants one item for all that `*args` takes, and one for `**kwargs`. People write one per argument.
    """
    count = len(call.args) + len(call.kwargs)
    if any(spec is not None for spec in shapes[count:]):
        raise UsageError(
            f"dynamic_shapes has {len(shapes)} items, but it takes one for each argument, and the example has {count}"
        )
    rest = iter(shapes)
    spread: dict[str, Any] = {}
    for name, value in call.arguments.items():
        match call.signature.parameters[name].kind:
            case inspect.Parameter.VAR_POSITIONAL:
                spread[name] = [next(rest, None) for _ in value]
            case inspect.Parameter.VAR_KEYWORD:
                spread[name] = {key: next(rest, None) for key in value}
            case _:
                spread[name] = next(rest, None)
    if any(spec is not None for spec in shapes[len(call.arguments) :]):
        return [spread]
    grouped = dict(zip(call.arguments, shapes, strict=False))
    kinds = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    groups = (grouped.get(_parameter_of_kind(call, kind) or "") for kind in kinds)
    return [grouped, spread] if any(map(_holds_containers, groups)) else [spread, grouped]


def _axes_of(call: inspect.BoundArguments, specs: Mapping[str, Any]) -> tuple[DynamicAxis, ...]:
    leaves = (leaf for name, value in call.arguments.items() for leaf in _leaves(name, value, specs.get(name)))
    axes = [axis for index, leaf in enumerate(leaves) for axis in _axes_of_leaf(index, leaf)]
    # A string that is also the name of a Dim stands for that Dim.
    dims = {one.name: getattr(one.dim, "root", one.dim) for one in axes if isinstance(one.dim, Dim)}
    axes = [
        replace(one, dim=dims.get(one.name, one.dim)) if isinstance(one.dim, DimHint) and one.axis is not None else one
        for one in axes
    ]
    _check_sizes(axes)
    return tuple(axes)


def _leaves(path: str, value: Any, spec: Any) -> Iterator[_Leaf]:
    """Pair each leaf of an argument with its part of `spec`, which may leave parts out."""
    if spec is None:
        yield from (_Leaf(path, leaf, None) for leaf in tree_leaves(value))
        return
    children, structure = tree_flatten_with_path(value, is_leaf=lambda one: one is not value)
    if structure.is_leaf():
        yield _Leaf(path, value, spec)
        return
    keys = [getattr(key, "key", getattr(key, "name", index)) for index, ((key,), _) in enumerate(children)]
    if _is_sequence(spec) and all(one is None for one in spec[len(keys) :]):
        spec = dict(zip(keys, spec, strict=False))
    if not isinstance(spec, Mapping) or not spec.keys() <= set(keys):
        raise UsageError(
            f"dynamic_shapes gives {spec!r} for {path}, which is a {type(value).__name__} with the items {keys}; "
            "give the axes of each item, or None for one that is fixed"
        )
    for name, ((key,), child) in zip(keys, children, strict=True):
        yield from _leaves(f"{path}{key}", child, spec.get(name))


def _axes_of_leaf(index: int, leaf: _Leaf) -> Iterator[DynamicAxis]:
    sizes: dict[int | None, tuple[int, Any]]
    if leaf.spec is None:
        return
    if isinstance(leaf.value, torch.Tensor):
        sizes = {axis: (leaf.value.shape[axis], dim) for axis, dim in sorted(_by_axis(leaf).items())}
    elif type(leaf.value) is int and not isinstance(leaf.spec, Dim):
        sizes = {None: (leaf.value, leaf.spec)}
    elif type(leaf.value) is int:
        raise UsageError(f"{leaf.path} is an int, which cannot have a named Dim; give it a string or Dim.DYNAMIC")
    else:
        raise UsageError(
            f"dynamic_shapes gives {leaf.spec!r} for {leaf.path}, which is a {type(leaf.value).__name__}; "
            "only tensors and ints can vary, so give None for it"
        )
    for axis, (size, dim) in sizes.items():
        label = leaf.path if axis is None else f"axis {axis} of {leaf.path}"
        if isinstance(dim, str) and dim:
            yield DynamicAxis(
                index, axis, size, Dim.AUTO if isinstance(dim, OptionalName) else Dim.DYNAMIC, str(dim), label
            )
        elif isinstance(dim, Dim):
            yield DynamicAxis(index, axis, size, dim, getattr(dim, "root", dim).__name__, label)
        elif isinstance(dim, DimHint):
            if dim.type != Dim.STATIC.type:
                yield DynamicAxis(index, axis, size, dim, None, label)
        elif type(dim) is int:
            if dim != size:
                raise UsageError(f"dynamic_shapes fixes {label} at {dim}, but it is {size} in the example")
        elif dim is not None:
            raise UsageError(f"dynamic_shapes gives {dim!r} for {label}; give a name, a Dim, or None to fix it")


def _by_axis(leaf: _Leaf) -> dict[int, Any]:
    rank, spec = leaf.value.ndim, leaf.spec
    if _is_sequence(spec) and len(spec) == rank:
        return dict(enumerate(spec))
    if not isinstance(spec, Mapping):
        raise UsageError(
            f"dynamic_shapes gives {spec!r} for {leaf.path}, whose shape is {tuple(leaf.value.shape)}; "
            "give a dict such as {0: 'batch'}, or a tuple with an item for every axis"
        )
    for axis in spec:
        if type(axis) is not int or not -rank <= axis < rank:
            raise UsageError(
                f"dynamic_shapes names the axis {axis!r} of {leaf.path}, whose shape is {tuple(leaf.value.shape)}"
            )
        if axis + rank in spec:
            raise UsageError(f"dynamic_shapes names axis {axis + rank} of {leaf.path} twice, also as {axis}")
    return {axis % rank: dim for axis, dim in spec.items()}


def _check_sizes(axes: Sequence[DynamicAxis]) -> None:
    """Check that the example is one of the inputs that the axes describe."""
    firsts: dict[str, DynamicAxis] = {}
    for one in axes:
        first = firsts.setdefault(one.name, one) if one.name else one
        if one.size_at(one.variable) != one.size:
            raise UsageError(f"{one.label} is {one.size} in the example, which is not of the form {one.dim}")
        if one.axis is not None and not one.allows(one.variable):
            root = getattr(one.dim, "root", one.dim)
            raise UsageError(f"{one.label} is {one.size} in the example, which is outside the range of {root}")
        if one.variable != first.variable:
            raise UsageError(
                f"{first.label} and {one.label} both go by {one.name!r}, but are {first.size} and {one.size} in the "
                "example; give axes that can differ different names"
            )


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _holds_containers(spec: Any) -> bool:
    items = spec.values() if isinstance(spec, Mapping) else spec if _is_sequence(spec) else ()
    return any(isinstance(item, Mapping | list | tuple) for item in items)
