"""Walks an FX graph and lowers it node by node."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node, map_arg
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_unflatten

from tracemark.converter import schemas
from tracemark.converter.aliasing import Reference, reference_to
from tracemark.converter.complex_dispatch import complex_lowering, has_complex
from tracemark.converter.lowering import LoweringBuilder
from tracemark.converter.origins import target_name
from tracemark.converter.refusals import Unsupported
from tracemark.converter.tracing import Trace, trace_call, trace_decomposition
from tracemark.ir import Value, dims

_DEEPEST_DECOMPOSITION = 24
_REGION_WRAPPERS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
"""Operators that only set a mode around a subgraph, each with the position of that subgraph among its arguments."""


@dataclass(frozen=True, slots=True)
class Subgraph:
    """The body of a control-flow operator."""

    walker: "Walker"
    module: GraphModule

    def __call__(self, b: LoweringBuilder, *arguments: Any) -> list[Any]:
        references = [Reference(one) if isinstance(one, Value) else one for one in arguments]
        results = read(b, self.walker.run(b, self.module, references))
        if any(isinstance(one, Reference) and one.was_written for one in references):
            raise Unsupported("its body writes in place to a tensor from outside; return the new value instead")
        return list(results) if isinstance(results, list | tuple) else [results]


def read(b: LoweringBuilder, tree: Any) -> Any:
    """The tree with each reference replaced by its present value."""
    return map_aggregate(tree, lambda leaf: leaf.read(b) if isinstance(leaf, Reference) else leaf)


class Walker:
    """Lowers a graph under the builder's origins. A subclass sets them for each node, and checks what comes of it."""

    def __init__(self) -> None:
        self._autocast = False

    def run(self, b: LoweringBuilder, module: GraphModule, inputs: Sequence[Any]) -> Any:
        """Inputs and results hold references where the graph has tensors."""
        environment: dict[Node, Any] = dict(
            zip(module.graph.find_nodes(op="placeholder", sort=False), inputs, strict=True)
        )
        enclosing = b.origins, b.node
        for node in module.graph.nodes:
            if node.op == "get_attr":
                attribute = operator.attrgetter(str(node.target))(module)
                is_tensor = isinstance(attribute, torch.Tensor)
                environment[node] = Reference(b.constant(attribute)) if is_tensor else Subgraph(self, attribute)
            elif node.op not in ("placeholder", "output"):
                b.node = node
                environment[node] = self.visit(b, node, environment)
                b.origins, b.node = enclosing if enclosing[0] else (b.origins, None)
        return map_arg(module.graph.output_node().args[0], environment.__getitem__)

    def visit(self, b: LoweringBuilder, node: Node, environment: Mapping[Node, Any]) -> Any:
        target: Any = node.target
        arguments: Any = map_arg((node.args, node.kwargs), environment.__getitem__)
        args, kwargs = arguments
        if target is operator.getitem:
            return args[0][args[1]]
        if getattr(target, "__name__", "") in _REGION_WRAPPERS:
            return self._inline_region(b, target.__name__, args)
        if (
            isinstance(target, OpOverload)
            and schemas.written_parameters(target)
            and not schemas.writes_on_the_side(target)
        ):
            return self._write_in_place(b, target, args, kwargs)

        tensors = [
            (one, ref, ref.read(b)) for one in node.all_input_nodes if isinstance(ref := environment[one], Reference)
        ]
        args, kwargs = read(b, (args, kwargs))
        if self._autocast:
            args = _autocast(b, node, args)
        results = self.checked(b, node, dispatch(b, target, args, kwargs))
        for _, reference, value in tensors if b.updates else ():
            if value in b.updates:
                reference.write(b, b.updates.pop(value))
        if isinstance(results, list | tuple):
            return [
                reference_to(one, node, index, tensors) if isinstance(one, Value) else one
                for index, one in enumerate(results)
            ]
        return reference_to(results, node, 0, tensors) if isinstance(results, Value) else results

    def checked(self, b: LoweringBuilder, node: Node, results: Any) -> Any:
        return results

    def _inline_region(self, b: LoweringBuilder, wrapper: str, args: Sequence[Any]) -> Any:
        subgraph, *operands = args[_REGION_WRAPPERS[wrapper] :]
        outside = self._autocast
        if wrapper == "wrap_with_autocast":
            self._autocast = bool(args[2])
        try:
            return self.run(b, subgraph.module, operands)
        finally:
            self._autocast = outside

    def _write_in_place(
        self, b: LoweringBuilder, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        bound = schemas.bind(op, args, kwargs)
        written = [bound[name] for name in schemas.written_parameters(op)]
        results = dispatch(b, op, *read(b, (args, kwargs)))
        if results is None:
            # A lowering written with torch did the writes itself.
            results = map_aggregate(
                read(b, written if len(written) > 1 else written[0]), lambda old: b.updates.pop(old, old)
            )
        for references, values in zip(written, results if len(written) > 1 else [results], strict=True):
            pairs = (
                zip(references, values, strict=True) if isinstance(references, list | tuple) else [(references, values)]
            )
            for reference, value in pairs:
                old = reference.read(b)
                # Only `out=` can change a shape, and torch warns unless the old tensor was empty.
                keeps_shape = not old.type.conflicts_with(value.type.with_dtype(old.dtype))
                reference.write(b, b.cast(b.reshape(value, old.shape) if keeps_shape else value, old.dtype))
        return written if len(written) > 1 else written[0]


def _autocast(b: LoweringBuilder, node: Node, args: Any) -> Any:
    """The graph shows an op before autocast has cast its arguments, which it does to the dtype of the result."""
    op, result = node.target, node.meta.get("val")
    if not isinstance(op, OpOverload) or not isinstance(result, torch.Tensor) or not result.is_floating_point():
        return args
    key = "AutocastCPU" if result.device.type == "cpu" else "AutocastCUDA"
    if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) and not schemas.is_composite(op):
        return args

    def cast(one: Any) -> Any:
        is_eligible = isinstance(one, Value) and one.dtype.is_floating_point and one.dtype != torch.float64
        return b.cast(one, result.dtype) if is_eligible else one

    return map_aggregate(args, cast)


def dispatch(b: LoweringBuilder, target: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Lower one call on values: directly, else through its twin that writes nothing, else through a decomposition."""
    lowering = b.context.find(target)
    if not isinstance(target, OpOverload):
        if lowering:
            return lowering(b, *args, **kwargs)
        if b.node and target is b.node.target:
            raise Unsupported("it has no lowering")
        return _inline(b, *trace_call(target, args, kwargs))

    if is_complex := has_complex(args):
        lowering = complex_lowering(target, lowering)
    has_out = any(one.is_out for one in schemas.parameters(target))
    if lowering and not has_out:
        positional, keywords = schemas.lowering_arguments(target, args, kwargs)
        if (results := lowering(b, *positional, **keywords)) is not NotImplemented:
            return results
    if target._schema.is_mutable:
        if (twin := schemas.functional_twin(target)) is None:
            raise Unsupported(f"{target_name(target)} writes in place and has no functional form")
        bound = schemas.bind(target, args, kwargs)
        given = [bound[one.name] for one in schemas.parameters(target) if not one.is_out]
        return dispatch(b, twin, *_spread(twin, given))
    if traced := trace_decomposition(target, args, kwargs):
        return _inline(b, *traced)
    culprit = (
        "it"
        if b.node and target is b.node.target and not b.context.active_calls
        else f"it needs {target_name(target)}, which"
    )
    lack = "no lowering for complex tensors" if is_complex else "no lowering"
    raise Unsupported(f"{culprit} has {lack}; rewrite the expression, or add one with Converter.register_lowering")


def _spread(op: OpOverload, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    pairs = list(zip(schemas.parameters(op), values, strict=False))
    return [value for one, value in pairs if not one.keyword_only], {
        one.name: value for one, value in pairs if one.keyword_only
    }


def _inline(b: LoweringBuilder, trace: Trace, inputs: Sequence[Any]) -> Any:
    active = b.context.active_calls
    if any(trace is other for other in active) or len(active) > _DEEPEST_DECOMPOSITION:
        raise Unsupported("it has no lowering, and its decomposition leads back to itself")
    for left, relation, right in trace.guards:
        if not (
            dims.differ(left, right)
            if relation == "!="
            else left == right or (relation == "<=" and b.assumes_at_most(left, right))
        ):
            b.check_sizes(left, relation, right)
    references = [Reference(one) if isinstance(one, Value) else one for one in inputs]
    active.append(trace)
    try:
        results = Walker().run(b, trace.module, references)
    finally:
        active.pop()
    for value, reference in zip(inputs, references, strict=True):
        if isinstance(reference, Reference) and reference.was_written:
            b.updates[value] = reference.read(b)
    return tree_unflatten(read(b, results), trace.results)
