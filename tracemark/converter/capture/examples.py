"""Brings example arguments, and what is said of their sizes, into the form that tracing takes."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram, ShapesCollection

from tracemark.converter.fx.torch_private import flatten_dynamic_shapes, tree_leaves, tree_map_only


def prepare_examples(module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any] | None) -> tuple[Any, Any]:
    """Return the examples with keywords in `forward`'s order, which the inputs follow, and no tensor used twice."""
    if any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in tree_leaves((args, kwargs))):
        args, kwargs = tree_map_only(torch.Tensor, _on_cpu, (args, kwargs))
    if kwargs:
        order = {name: index for index, name in enumerate(inspect.signature(module.forward).parameters)}
        kwargs = {name: kwargs[name] for name in sorted(kwargs, key=lambda name: order.get(name, len(order)))}
    plain = (member for one in module.modules() for member in vars(one).values())
    seen = set(map(id, (*module.parameters(), *module.buffers(), *plain)))
    if not _repeats_a_tensor((args, kwargs), seen):
        return args, kwargs

    def distinct(tensor: torch.Tensor) -> torch.Tensor:
        is_repeat = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.detach().clone() if is_repeat else tensor

    return tree_map_only(torch.Tensor, distinct, args), tree_map_only(torch.Tensor, distinct, kwargs)


def has_merged_inputs(program: ExportedProgram) -> bool:
    """Return whether one tensor was given for two inputs, or is also the module's. Tracing takes it for only one."""
    own = (*program.state_dict.values(), *program.constants.values())
    return _repeats_a_tensor(program.example_inputs, map(id, own))


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    # The export of a weightless module runs on the CPU, even if the module and its examples were made as meta.
    return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor


def _repeats_a_tensor(tree: Any, taken: Iterable[int]) -> bool:
    identities = [id(leaf) for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return len(set(identities).difference(taken)) < len(identities)


def flat_dynamic_shapes(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> list[Any]:
    """Return what `dynamic_shapes` says of each flattened input, or nothing if it names no axes itself."""
    if isinstance(dynamic_shapes, ShapesCollection):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    if not dynamic_shapes or not isinstance(dynamic_shapes, dict | list | tuple):
        return []
    named: Any = inspect.signature(module.forward).bind(*args, **(kwargs or {})).arguments
    given: Any = named if isinstance(dynamic_shapes, dict) else type(dynamic_shapes)(named.values())
    return flatten_dynamic_shapes(given, dynamic_shapes)
