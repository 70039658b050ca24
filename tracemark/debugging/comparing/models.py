"""Turns the `model` argument of `compare` into an exported program, and runs the module behind it."""

import copy
import inspect
import os
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from tracemark.converter.capture.examples import prepare_examples
from tracemark.converter.capture.export import export
from tracemark.converter.capture.meta_weights import program_tensors
from tracemark.converter.converter import Converter
from tracemark.converter.fx.arrays import is_number_list, to_array, to_tensor
from tracemark.converter.fx.graphs import user_inputs, without_transforms
from tracemark.converter.fx.torch_private import IntWrapper, tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from tracemark.converter.program import Program
from tracemark.converter.weights import Weights, bind_weights, checked_weights
from tracemark.debugging.feeding import Arguments
from tracemark.errors import ConversionError, ExecutionError, InputError, UsageError
from tracemark.model_loading import load_model
from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Signature, TensorSpec
from tracemark.support.arrays import Array


@dataclass(frozen=True, slots=True)
class EagerModel:
    program: ExportedProgram
    tensors: Mapping[str, torch.Tensor]
    """The program's parameters, buffers and constants, or the checkpoint's in their place."""
    module: torch.nn.Module | None
    arguments: Arguments
    """The inputs, without the constants that the export baked in."""
    convert: Callable[..., Program]
    """A function that converts the model again, given a `precision`."""


def resolve_model(
    model: Any, weights: Weights | None, signature: Signature, arguments: Arguments, trust_code: bool = False
) -> EagerModel:
    """Load or export a model that is given in any form that `compare` takes, and bind its weights."""
    module, converter, shared = None, None, weights
    if isinstance(model, str | os.PathLike):
        model, module = load_model(os.fspath(model), trust_code, weights)
    if isinstance(model, Converter):
        name = _entry_point(model, signature.name)
        converter = model if name == signature.name else None
        head = None if name in model._requests else model._heads[name]
        weights = model._weights.get(head.base if head else name, weights)
        model = head.export_whole() if head else model._requests[name].program
    if isinstance(model, torch.nn.Module):
        module, (args, kwargs) = model, _as_call(model, signature, arguments)
        model, arguments = _exported_alike(module, signature, args, kwargs), (tree_leaves((args, kwargs)), {})
    if not isinstance(model, ExportedProgram):
        raise UsageError(
            f"the model is a module, an ExportedProgram, a Converter, a path or a factory, not {type(model).__name__}"
        )
    inputs, leaves = user_inputs(model), tree_leaves(arguments[0])
    if len(leaves) == len(inputs):
        arguments = [leaf for leaf, one in zip(leaves, inputs, strict=True) if not one.is_baked_in], arguments[1]
    tensors = {name: one for name, one in program_tensors(model).items() if isinstance(one, torch.Tensor)}
    (bound,) = bind_weights({signature.name: model}, {}, checked_weights(weights)).values()
    # Tied weights are one constant, and must stay one tensor.
    read = {id(constant): constant.tensor() for constant in {id(one): one for one in bound.values()}.values()}
    tensors |= {name: read[id(constant)] for name, constant in bound.items()}
    source = converter or Converter().add_exported_program(model, entrypoint_name=signature.name)
    convert = partial(source.convert, weights=shared if converter else weights)
    return EagerModel(without_transforms(model), tensors, None if bound else module, arguments, convert)


def module_outputs(model: EagerModel, inputs: Mapping[Any, Any], written: Set[int]) -> list[Array]:
    """Run a copy of the module, which shares only the parameters whose ids are not in `written`."""
    assert model.module is not None
    shared = {id(one): one for one in model.module.parameters() if id(one) not in written}
    leaves = tree_map_only(torch.Tensor, torch.clone, [inputs[one.node] for one in user_inputs(model.program)])
    args, kwargs = tree_unflatten(leaves, model.program.call_spec.in_spec)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            results = copy.deepcopy(model.module, shared)(*args, **kwargs)
    except Exception as error:
        raise ExecutionError(f"the module itself cannot be copied and run: {type(error).__name__}: {error}") from error
    return [to_array(leaf) for leaf in tree_leaves(results) if leaf is not None]


def _entry_point(converter: Converter, name: str) -> str:
    names = list({**converter._requests, **converter._heads})
    if name not in names and len(converter._requests) != 1:
        raise UsageError(f"the model has no entry point named {name!r}; it has {', '.join(names) or 'none'}")
    return name if name in names else names[0]


def _as_call(module: torch.nn.Module, signature: Signature, arguments: Arguments) -> tuple[Any, Any]:
    """Return the inputs as arguments of `forward`. They may go by the artifact's names, where those differ."""
    (args, kwargs), names = tree_map_only(np.ndarray, to_tensor, arguments), [spec.name for spec in signature.inputs]
    if set(kwargs) <= set(names) and not set(kwargs) <= inspect.signature(module.forward).parameters.keys():
        args, kwargs = [*args, *(kwargs[name] for name in names if name in kwargs)], {}
    try:
        call = inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"the inputs do not fit {type(module).__name__}.forward: {error}") from error
    for spec in (spec for spec in signature.inputs if is_number_list(call.arguments.get(spec.name))):
        call.arguments[spec.name] = torch.tensor(call.arguments[spec.name], dtype=getattr(torch, spec.dtype))
    kwargs = {name: call.arguments.get(name, one) for name, one in kwargs.items()}
    examples = prepare_examples(module, call.args[: len(args)], kwargs)
    return examples.args, examples.kwargs


def _exported_alike(module: torch.nn.Module, signature: Signature, args: Any, kwargs: Any) -> ExportedProgram:
    """Export at the artifact's example sizes and with its dynamic axes, so that the nodes get the same names."""
    leaves, structure = tree_flatten((args, kwargs))
    sizes = {size.name: size.example for size in signature.sizes if size.example is not None}
    numbers = {size.input: size.name for size in signature.sizes if size.input}
    specs, shapes, examples = list(signature.inputs), ShapesCollection(), []
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor) and specs and leaf.ndim == len(specs[0].shape):
            spec = specs.pop(0)
            leaf = leaf.new_zeros(_example_shape(spec, sizes, leaf.shape))
            shapes[leaf] = {axis: Dim.AUTO for axis, size in enumerate(spec.shape) if isinstance(size, str)}
        elif type(leaf) is int and specs and specs[0].name in numbers:
            leaf = IntWrapper(sizes.get(numbers[specs.pop(0).name], leaf))
            shapes[leaf] = Dim.AUTO
        examples.append(leaf)
    args, kwargs = tree_unflatten(examples, structure)
    try:
        dynamic_shapes = shapes.dynamic_shapes(module, args, kwargs)
        args, kwargs = tree_map_only(IntWrapper, lambda wrapper: wrapper.val, (args, kwargs))
        return export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        raise ConversionError(
            f"torch.export cannot trace {type(module).__name__} on these inputs; "
            f"pass the ExportedProgram that was converted instead: {error}"
        ) from error


def _example_shape(spec: TensorSpec, sizes: Mapping[str, int], given: Sequence[int]) -> list[int]:
    def example(size: int | str, otherwise: int) -> int:
        tree = size_expressions.parse(str(size))
        return size_expressions.formula(tree)(sizes) if size_expressions.names_in(tree) <= sizes.keys() else otherwise

    return list(map(example, spec.shape, given))
