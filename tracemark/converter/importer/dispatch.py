"""Chooses how one call is lowered."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._ops import OpOverload
from torch.utils._pytree import tree_unflatten

from tracemark.converter.complex_dispatch import complex_lowering, has_complex
from tracemark.converter.fx import schemas
from tracemark.converter.importer.aliasing import Reference
from tracemark.converter.importer.lowering import LoweringBuilder
from tracemark.converter.importer.origins import target_name
from tracemark.converter.importer.tracing import Trace, trace_call, trace_decomposition
from tracemark.converter.importer.walker import Walker, read
from tracemark.ir import Dim, Value, dims
from tracemark.ir.refusals import Unsupported

_DEEPEST_DECOMPOSITION = 24


def dispatch(b: LoweringBuilder, target: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Lower one call on values: directly, else through its twin that writes nothing, else through a decomposition."""
    lowering = b.context.find(target)
    if not isinstance(target, OpOverload):
        if lowering:
            return lowering(b, *args, **kwargs)
        if b.node and target is b.node.target:
            raise Unsupported("it has no lowering; rewrite the expression without it")
        return _inline(b, *trace_call(target, args, kwargs))

    if is_complex := has_complex(args):
        lowering = complex_lowering(target, lowering)
    if lowering and not schemas.has_out(target):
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
    is_the_users_call = b.node and target is b.node.target and not b.context.active_calls
    culprit = "it" if is_the_users_call else f"it needs {target_name(target)}, which"
    lack = "no lowering for complex tensors" if is_complex else "no lowering"
    raise Unsupported(f"{culprit} has {lack}; rewrite the expression, or add one with Converter.register_lowering")


def _spread(op: OpOverload, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    pairs = list(zip(schemas.parameters(op), values, strict=False))
    keywords = {one.name: value for one, value in pairs if one.keyword_only}
    return [value for one, value in pairs if not one.keyword_only], keywords


def _is_settled(b: LoweringBuilder, left: Dim, relation: str, right: Dim) -> bool:
    if relation == "<=":
        return b.assumes_at_most(left, right)
    return left == right if relation == "==" else dims.differ(left, right)


def _inline(b: LoweringBuilder, trace: Trace, inputs: Sequence[Any]) -> Any:
    active = b.context.active_calls
    if any(trace is other for other in active) or len(active) > _DEEPEST_DECOMPOSITION:
        raise Unsupported("it has no lowering, and its decomposition leads back to itself")
    for left, relation, right in trace.guards:
        if not _is_settled(b, left, relation, right):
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
