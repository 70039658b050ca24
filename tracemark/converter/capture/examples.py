"""Brings example arguments, and what is said of their sizes, into the form that tracing takes."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self
from unittest import mock

import torch
from torch.export import ExportedProgram

from tracemark.converter.capture.dynamic_shapes import DynamicAxis, read_dynamic_axes
from tracemark.converter.fx.graphs import user_inputs
from tracemark.converter.fx.torch_private import (
    export_stages,
    map_like_dynamic_shapes,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)
from tracemark.errors import UsageError


@dataclass(frozen=True, slots=True)
class Examples:
    """A call of `forward` to trace. Keywords are in `forward`'s order, and no tensor occurs twice."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    given: tuple[tuple[Any, ...], dict[str, Any]]
    """The same arguments at the user's own sizes, which `resized` leaves alone."""
    axes: tuple[DynamicAxis, ...]
    """Every dynamic axis, with its `Dim` and its name."""
    signature: inspect.Signature

    @property
    def flat_shapes(self) -> list[Any]:
        """For each flattened argument: a dict from its dynamic axes to their `Dim` objects, an int's hint, or None."""
        flat: list[Any] = [None] * len(tree_leaves(self.given))
        for one in self.axes:
            flat[one.input] = one.dim if one.axis is None else {**(flat[one.input] or {}), one.axis: one.dim}
        return flat

    @property
    def dynamic_shapes(self) -> Any:
        """The complete form that `torch.export.export` takes, which has `Dim.DYNAMIC` in place of each string."""
        arguments, flat = self.signature.bind(*self.args, **self.kwargs).arguments, iter(self.flat_shapes)
        return map_like_dynamic_shapes(lambda *_: next(flat), dict(arguments)) if self.axes else None

    def resized(self, sizes: Sequence[int]) -> Self:
        """Return the examples with a size for each of `axes`. A tensor grows by repeating its contents."""
        leaves, structure = tree_flatten(self.given)
        for one, size in zip(self.axes, sizes, strict=True):
            if size != one.size:
                leaves[one.input] = size if one.axis is None else _resized(leaves[one.input], one.axis, size)
        args, kwargs = tree_unflatten(leaves, structure)
        return replace(self, args=args, kwargs=kwargs)

    def sizes_in(self, leaves: Sequence[Any]) -> list[Any]:
        """Return the size that each of `axes` has in some flattened arguments."""
        return [leaves[one.input] if one.axis is None else leaves[one.input].shape[one.axis] for one in self.axes]

    def traced_sizes(self, program: ExportedProgram) -> list[Any]:
        """Return the size that each of `axes` has in a program: a `SymInt`, or an int if it became fixed."""
        return self.sizes_in([one.node.meta.get("val") for one in user_inputs(program)])

    def size_names(self, program: ExportedProgram) -> dict[str, str]:
        """Return the names that the user gave the program's symbols. The first of several names wins."""
        names: dict[str, str] = {}
        for one, size in zip(self.axes, self.traced_sizes(program), strict=True):
            is_derived = hasattr(one.dim, "root")
            if one.name and not is_derived and isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                names.setdefault(str(size.node.expr), one.name)
        return names


def prepare_examples(
    module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None
) -> Examples:
    """Read a user's example arguments and `dynamic_shapes`, or raise a `UsageError` that says what does not fit."""
    signature = inspect.signature(module.forward)
    args, kwargs = _as_arguments(signature, args, kwargs)
    try:
        call = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"the example does not fit {type(module).__name__}.forward: {error}") from error
    axes = read_dynamic_axes(module, call, dynamic_shapes)
    args, kwargs = _distinct(module, _off_meta((args, kwargs)))
    return Examples(args, kwargs, (args, kwargs), axes, signature)


@contextmanager
def tracing_on(module: torch.nn.Module, examples: Examples) -> Iterator[None]:
    """Make `torch.export` equate the axes that have one string for a name, and take shapes for `**kwargs`."""
    names = [one.name for one in examples.axes]
    pairs = [(names.index(name), index) for index, name in enumerate(names) if name and name in names[:index]]
    pairs = [pair for pair in pairs if not all(isinstance(examples.axes[one].dim, torch.export.Dim) for one in pair)]
    make_constraints = export_stages.make_constraints  # type: ignore[attr-defined]

    def equate(_: torch.nn.Module, args: Any, kwargs: Any) -> None:
        sizes = examples.sizes_in(tree_leaves((args, kwargs)))
        for first, other in pairs:
            torch._check(sizes[first] == sizes[other])

    def with_each_argument_once(mode: Any, graph: Any, arguments: Any, shapes: Any, lifted: int) -> Any:
        # torch lists what `**kwargs` takes both under that name and beside it, and then finds that the shapes differ.
        return make_constraints(mode, graph, {name: arguments[name] for name in shapes or ()}, shapes, lifted)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(export_stages, "make_constraints", with_each_argument_once))
        if pairs:
            stack.enter_context(module.register_forward_pre_hook(equate, prepend=True, with_kwargs=True))
        yield


def has_merged_inputs(program: ExportedProgram) -> bool:
    """Return whether one tensor was given for two inputs, or is also the module's. Tracing takes it for only one."""
    own = (*program.state_dict.values(), *program.constants.values())
    return _repeats_a_tensor(program.example_inputs, map(id, own))


def _as_arguments(signature: inspect.Signature, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"kwargs must be a dict of example inputs by name, not {type(kwargs).__name__}")
    if not isinstance(args, tuple | list | torch.Tensor):
        advice = "; pass inputs by name as kwargs, with () for args" if isinstance(args, Mapping) else ""
        raise UsageError(f"args must be a tuple of example inputs or one tensor, not {type(args).__name__}{advice}")
    order = {name: index for index, name in enumerate(signature.parameters)}
    kwargs = dict(sorted((kwargs or {}).items(), key=lambda item: order.get(item[0], len(order))))
    # A list holds the arguments, unless `forward` can take it only as one.
    is_one_list = isinstance(args, list) and not fits(signature, args, kwargs) and fits(signature, [args], kwargs)
    return (args,) if is_one_list or isinstance(args, torch.Tensor) else tuple(args), kwargs


def fits(signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether a function can be called with these arguments."""
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _off_meta(tree: Any) -> Any:
    # The export of a weightless module runs on the CPU, even if the module and its examples were made as meta.
    if not any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in tree_leaves(tree)):
        return tree
    return tree_map_only(torch.Tensor, lambda one: torch.zeros_like(one, device="cpu") if one.is_meta else one, tree)


def _distinct(module: torch.nn.Module, tree: Any) -> Any:
    """Copy each tensor that has occurred before, or that is the module's own."""
    plain = (member for one in module.modules() for member in vars(one).values())
    seen = set(map(id, (*module.parameters(), *module.buffers(), *plain)))

    def distinct(tensor: torch.Tensor) -> torch.Tensor:
        is_repeat = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.detach().clone() if is_repeat else tensor

    return tree_map_only(torch.Tensor, distinct, tree) if _repeats_a_tensor(tree, seen) else tree


def _repeats_a_tensor(tree: Any, taken: Iterable[int]) -> bool:
    identities = [id(leaf) for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return len(set(identities).difference(taken)) < len(identities)


def _resized(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    shape = (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
    order = range(tensor.ndim) if tensor.is_contiguous() else tensor.dim_order()
    resized = torch.empty_permuted(shape, tuple(order), dtype=tensor.dtype, device=tensor.device).zero_()
    if tensor.numel():
        resized.copy_(tensor.detach().index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis]))
    return resized.requires_grad_(tensor.requires_grad)
