"""Exports a module whose weights are on the meta device.

Traced as it is, such a module would bake that device into the graph, and could not be mixed with its real buffers. So
for the export alone its weights are CPU tensors that nothing touches, which take addresses but no memory. The program
gets the meta tensors back, so that what the stand-ins held can never pass for weights.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from tracemark.checkpoints.weightless_modules import with_weights
from tracemark.converter.fx.graphs import without_transforms
from tracemark.converter.fx.torch_private import own_buffers, own_parameters, storage_id
from tracemark.errors import ConversionError
from tracemark.ir.constants import memory_key

_TIES_KEY = "tracemark.ties"
"""Under the program's `meta["custom"]`: the first name of each meta tensor that has several. Saving loses identity."""

META_ADVICE = (
    "build the module under tracemark.checkpoints.weightless(), not torch.device('meta'), "
    "and compute what depends on parameters in forward"
)


def export_with_stand_ins(module: nn.Module, export: Callable[[], ExportedProgram]) -> ExportedProgram:
    """Call `export` while untouched CPU tensors stand in for the module's meta tensors."""
    stand_ins: dict[Hashable, torch.Tensor] = {}
    originals: dict[Hashable, torch.Tensor] = {}
    with with_weights(), ExitStack() as undo:
        _check_buffers_apart(module)
        for holder, name, tensor in list(_meta_tensors(module, own_parameters, own_buffers)):
            if (view := _view_key(tensor)) not in stand_ins:
                empty = torch.empty_like(tensor, device="cpu")
                is_parameter = isinstance(tensor, nn.Parameter)
                stand_ins[view] = nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
                originals[memory_key(empty)] = tensor
            undo.callback(holder.__setitem__, name, tensor)
            holder[name] = stand_ins[view]
        try:
            program = without_transforms(export()) if stand_ins else export()
        except Exception as error:
            if "meta" in str(error) and (names := [name for _, name, _ in _meta_tensors(module, vars)]):
                raise ConversionError(f"the attribute {names[0]!r} is on the meta device; {META_ADVICE}") from error
            raise
    if originals:
        _restore(program, originals)
    return program


def program_tensors(program: ExportedProgram) -> dict[str, Any]:
    """Return the program's parameters, buffers and constants by name. Tied ones have one `memory_key`."""
    tensors = {**program.constants, **program.state_dict}
    for name, first in program.graph_module.meta.get("custom", {}).get(_TIES_KEY, {}).items():
        if name in tensors and first in tensors and tensors[name].is_meta:
            tensors[name] = tensors[first]
    return tensors


def _restore(program: ExportedProgram, originals: dict[Hashable, torch.Tensor]) -> None:
    first_names: dict[Hashable, str] = {}
    ties = {}
    for tensors in (program.state_dict, program.constants):
        for name, tensor in tensors.items():
            is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and tensor.numel()
            if is_dense and (key := memory_key(tensor)) in originals:
                tensors[name] = originals[key]
                if first_names.setdefault(key, name) != name:
                    ties[name] = first_names[key]
    meta = program.graph_module.meta
    meta["custom"] = {**meta.get("custom", {}), _TIES_KEY: ties}


def _meta_tensors(root: nn.Module, *holders: Callable[[nn.Module], Any]) -> Iterator[tuple[Any, str, torch.Tensor]]:
    for holder in (holder_of(module) for module in root.modules() for holder_of in holders):
        for name, one in holder.items():
            if isinstance(one, torch.Tensor) and one.is_meta:
                yield holder, name, one


def _view_key(tensor: torch.Tensor) -> Hashable:
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return storage_id(tensor), layout, tensor.dtype, isinstance(tensor, nn.Parameter)


def _check_buffers_apart(module: nn.Module) -> None:
    """Refuse a meta buffer that is a view of another. Stand-ins share no memory, so writes would not show in both."""
    views: dict[int, Hashable] = {}
    for _, name, tensor in _meta_tensors(module, own_buffers):
        if views.setdefault(storage_id(tensor), _view_key(tensor)) != _view_key(tensor):
            raise ConversionError(f"the buffer {name!r} is on the meta device and a view of another; {META_ADVICE}")
