"""Example inputs that would mislead tracing."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map_only


def prepared(module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any] | None) -> tuple[Any, Any]:
    """The examples with keywords in `forward`'s order, which the inputs follow, and no tensor given twice."""
    if any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in tree_leaves((args, kwargs))):
        args, kwargs = tree_map_only(torch.Tensor, _on_cpu, (args, kwargs))
    if kwargs:
        order = {name: index for index, name in enumerate(inspect.signature(module.forward).parameters)}
        kwargs = {name: kwargs[name] for name in sorted(kwargs, key=lambda name: order.get(name, len(order)))}
    if not _repeats_a_tensor((args, kwargs)):
        return args, kwargs
    seen: set[int] = set()

    def distinct(tensor: torch.Tensor) -> torch.Tensor:
        is_repeat = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.detach().clone() if is_repeat else tensor

    return tree_map_only(torch.Tensor, distinct, args), tree_map_only(torch.Tensor, distinct, kwargs)


def has_merged_inputs(program: ExportedProgram) -> bool:
    """Tracing takes one tensor given for two inputs to be one input, and reads only the last."""
    return _repeats_a_tensor(program.example_inputs)


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """The export of a weightless module runs on the CPU, even if the module and its examples were made as meta."""
    return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor


def _repeats_a_tensor(tree: Any) -> bool:
    identities = [id(leaf) for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return len(set(identities)) < len(identities)
