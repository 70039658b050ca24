"""Turns float64 into float32, at the user's request, for a target that lacks float64."""

from dataclasses import replace

import torch

from tracemark.ir import Graph, Module, Rewriter, TensorType
from tracemark.ir.constants import Constant, Recipe
from tracemark.signatures.signature import TensorSpec

_LIMITS = torch.finfo(torch.float32)


def narrow_float64(module: Module, rewriter: Rewriter) -> None:
    """Change every float64 tensor to float32, inputs, outputs and states included.

    Before:
        y = maximum(x, -1e300)  # x is float64
    After:
        y = maximum(x, -3.4028235e+38)  # x is float32
    """
    module.states = {name: _narrowed_constant(initial) for name, initial in module.states.items()}
    for graph in module.graphs():
        _narrow_graph(graph, rewriter)
    for name, route in module.routes.items():
        inputs, outputs = (
            tuple(map(_narrowed_spec, side)) for side in (route.signature.inputs, route.signature.outputs)
        )
        module.routes[name] = replace(route, signature=replace(route.signature, inputs=inputs, outputs=outputs))


def _narrowed_spec(spec: TensorSpec) -> TensorSpec:
    return replace(spec, dtype="float32") if spec.dtype == "float64" else spec


def _narrow_graph(graph: Graph, rewriter: Rewriter) -> None:
    """Change the graph's types in place, since every op stays what it was."""
    for argument in graph.arguments:
        argument.type = _narrowed_type(argument.type)
    for op in graph:
        for region in op.regions:
            _narrow_graph(region, rewriter)
        if any(result.dtype == torch.float64 for result in op.results):
            op.attributes = {name: _narrowed(value) for name, value in op.attributes.items()}
            for result in op.results:
                result.type = _narrowed_type(result.type)
            rewriter.note(op, narrowed="from float64, on request")
            rewriter.changed = True


def _narrowed(attribute: object) -> object:
    match attribute:
        case TensorType():
            return _narrowed_type(attribute)
        case Constant():
            return _narrowed_constant(attribute)
        case tuple():
            return tuple(map(_narrowed, attribute))
    return torch.float32 if attribute is torch.float64 else attribute


def _narrowed_type(type: TensorType) -> TensorType:
    return type.with_dtype(torch.float32) if type.dtype == torch.float64 else type


def _narrowed_constant(constant: Constant) -> Constant:
    if constant.type.dtype != torch.float64:
        return constant
    return Recipe(_narrowed_type(constant.type), "narrow", _rounded, (constant,))


def _rounded(numbers: torch.Tensor) -> torch.Tensor:
    """Round to float32, keeping a finite number finite, as a mask filled with `finfo.min` needs."""
    return torch.where(numbers.isfinite(), numbers.clamp(_LIMITS.min, _LIMITS.max), numbers).float()
