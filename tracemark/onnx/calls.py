"""Reads a model and its example as `torch.onnx.export` does, and finds the argument that each input name is for."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tracemark.converter.capture.examples import fits, prepare_examples
from tracemark.converter.capture.torchscript import as_plain_module
from tracemark.converter.fx.graphs import FirstNames, leaf_paths
from tracemark.converter.fx.torch_private import map_like_dynamic_shapes, tree_flatten, tree_leaves, tree_unflatten
from tracemark.errors import UsageError
from tracemark.onnx.axes import AxisLabels, input_specs

_LEGACY_INPUTS = torch.Tensor | int | float
"""What takes one of the older exporter's input names. In the newer one, only a tensor or a dynamic int does."""


@dataclass(frozen=True, slots=True)
class Call:
    """An example as `Converter.add_pytorch_module` takes it."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any
    input_names: FirstNames
    """The inputs' names, in the order of `forward`'s parameters."""
    order: tuple[str, ...]
    """The same names, in the order that the file is to have."""
    labels: AxisLabels
    """The names of the inputs' dynamic axes, if those came from `dynamic_axes`."""


def as_module(model: Any) -> torch.nn.Module:
    """Return the module to trace for a model."""
    model = as_plain_module(model)
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"model must be a torch.nn.Module or an ExportedProgram, not {type(model).__name__}")
    return model


def read_call(
    module: torch.nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    given_names: Sequence[str],
    labels: AxisLabels,
    dynamic_shapes: Any,
    is_legacy: bool,
) -> Call:
    """Read an example. `is_legacy` asks for the conventions of the older exporter, which `dynamo=False` selects."""
    signature = inspect.signature(module.forward)
    args, kwargs = _split(signature, args, kwargs, is_legacy)
    if is_legacy and len(given_names) > sum(isinstance(one, _LEGACY_INPUTS) for one in tree_leaves((args, kwargs))):
        # The older exporter passes the defaults too, so a script may have a name for each.
        later = list(signature.parameters.values())[len(args) :]
        kwargs = {one.name: one.default for one in later if isinstance(one.default, int | float)} | dict(kwargs or {})
    examples = prepare_examples(module, args, kwargs, dynamic_shapes)
    leaves, structure = tree_flatten(examples.given)
    arguments = signature.bind(*examples.args, **examples.kwargs).arguments
    paths = _paths(signature, arguments)
    # The newer exporter takes keywords in the caller's order, unless it is given dynamic_axes.
    keywords = list(kwargs or ()) if not is_legacy and not labels else []
    places = sorted(range(len(leaves)), key=lambda at: keywords.index(paths[at][0]) if paths[at][0] in keywords else -1)

    dynamic = {one.input for one in examples.axes}
    kinds = _LEGACY_INPUTS if is_legacy else torch.Tensor
    places = [at for at in places if isinstance(leaves[at], kinds) or at in dynamic]
    chosen = dict(zip(places, given_names, strict=False))
    numbers = {at for at in chosen if type(leaves[at]) in (int, float) and not dynamic_shapes}
    places = [at for at in places if isinstance(leaves[at], torch.Tensor) or at in dynamic | numbers]
    names = {at: chosen.get(at) or _unused("_".join(paths[at]), given_names) for at in places}

    specs = input_specs({names[at]: leaves[at] for at in places}, labels, may_be_fixed=is_legacy)
    flat = [specs.get(names.get(at, "")) for at in range(len(leaves))]
    for at in numbers:
        if isinstance(leaves[at], int):
            flat[at] = torch.export.Dim.AUTO
        else:
            leaves[at] = torch.tensor(leaves[at], dtype=torch.float64)
    if not dynamic_shapes and any(flat):
        rest = iter(flat)
        dynamic_shapes = map_like_dynamic_shapes(lambda *_: next(rest), dict(arguments))
    elif isinstance(dynamic_shapes, torch.export.ShapesCollection):
        # It knows tensors by their identity, which a copy of a repeated one lacks.
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    in_order = FirstNames(names[at] for at in sorted(places))
    args, keyword_args = tree_unflatten(leaves, structure)
    return Call(args, keyword_args, dynamic_shapes, in_order, tuple(names.values()), specs)


def _split(signature: inspect.Signature, args: Any, kwargs: Any, is_legacy: bool) -> tuple[tuple[Any, ...], Any]:
    """Return the positional and keyword arguments. A dict at the end of `args` holds keywords, if it can."""
    if isinstance(args, list):
        is_one_argument = fits(signature, [args], kwargs or {}) and (
            is_legacy or not fits(signature, args, kwargs or {})
        )
        args = (args,) if is_one_argument else tuple(args)
    elif not isinstance(args, tuple):
        args = (args,)
    if not kwargs and args and isinstance(last := args[-1], Mapping) and fits(signature, args[:-1], last):
        return args[:-1], dict(last)
    return args, kwargs


def _paths(signature: inspect.Signature, arguments: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """Return, for each flattened argument, its name and the keys inside it."""
    paths = []
    for name, value in arguments.items():
        prefix = () if signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD else (name,)
        paths += [(*prefix, *path) for path in leaf_paths(tree_flatten(value)[1])]
    return paths


def _unused(name: str, taken: Sequence[str]) -> str:
    return _unused(f"{name}_1", taken) if name in taken else name
