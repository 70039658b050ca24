"""Chooses how one call is lowered.

Most lowerings are written for real numbers, and could take a complex tensor for one without failing. So only those in
`_FIT_FOR_COMPLEX` see one. Any other operator has a complex lowering of its own, or goes to torch's decomposition.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from tracemark.converter.fx import schemas
from tracemark.converter.fx.torch_private import OpOverload, operator_name, schema_of, tree_unflatten
from tracemark.converter.importer.aliasing import Reference
from tracemark.converter.importer.lowering import LOWERINGS, Lowering, LoweringBuilder, resolve
from tracemark.converter.importer.origins import target_name
from tracemark.converter.importer.tracing import Trace, trace_call, trace_decomposition
from tracemark.converter.importer.walker import Walker, read
from tracemark.ir import Dim, Value, dims
from tracemark.ir.refusals import Unsupported

_COMPLEX_LOWERINGS: dict[object, Lowering] = {}

_Function = TypeVar("_Function", bound=Lowering)

_FIT_FOR_COMPLEX = (
    "sym_size sym_numel _assert_tensor_metadata clone to _to _unsafe_view type_as convert_element_type copy fill zero",
    "full full_like new_full zeros_like new_zeros ones_like new_ones empty_like new_empty scalar_tensor",
    "cat concat concatenate stack repeat tile repeat_interleave flip rev roll pad constant_pad_nd tril triu diag_embed",
    "reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d unsafe_split unsafe_chunk",
    "embedding gather index index_select masked_select take take_along_dim where masked_fill masked_scatter",
    "index_put index_add index_copy index_fill scatter scatter_add slice_scatter select_scatter diagonal_scatter",
    "add sub rsub mul div true_divide neg eq ne sum mean cumsum linalg_vector_norm norm",
    "logical_not logical_and logical_or logical_xor any all count_nonzero",
    "matmul mm bmm mv dot linear addmm addmv baddbmm addbmm einsum bilinear",
    "conj_physical _conj _conj_physical _neg_view view_as_real angle stft istft",
)
_FIT_NAMES = frozenset(name for names in _FIT_FOR_COMPLEX for name in names.split())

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

    if is_complex := _has_complex(args):
        lowering = _complex_lowering(target, lowering)
    if lowering and not schemas.has_out(target):
        positional, keywords = schemas.lowering_arguments(target, args, kwargs)
        if (results := lowering(b, *positional, **keywords)) is not NotImplemented:
            return results
    if schema_of(target).is_mutable:
        if (twin := schemas.functional_twin(target)) is None:
            raise Unsupported(f"{target_name(target)} writes in place and has no functional form")
        bound = schemas.bind(target, args, kwargs)
        given = [bound[one.name] for one in schemas.parameters(target) if not one.is_out]
        return dispatch(b, twin, *_as_call_arguments(twin, given))
    if traced := trace_decomposition(target, args, kwargs):
        return _inline(b, *traced)
    is_the_users_call = b.node and target is b.node.target and not b.context.active_calls
    culprit = "it" if is_the_users_call else f"it needs {target_name(target)}, which"
    lack = "no lowering for complex tensors" if is_complex else "no lowering"
    raise Unsupported(f"{culprit} has {lack}; rewrite the expression, or add one with Converter.register_lowering")


def lowers_complex(*names: str) -> Callable[[_Function], _Function]:
    """Register the lowering that operators have for complex arguments."""

    def add(lowering: _Function) -> _Function:
        _COMPLEX_LOWERINGS.update(dict.fromkeys(resolve(*names), lowering))
        return lowering

    return add


def _has_complex(arguments: Iterable[Any]) -> bool:
    for one in arguments:
        if isinstance(one, Value):
            if one.dtype.is_complex:
                return True
        elif isinstance(one, complex) or (isinstance(one, list | tuple) and _has_complex(one)):
            return True
    return False


def _complex_lowering(op: OpOverload, ordinary: Lowering | None) -> Lowering | None:
    is_users_own = ordinary is not LOWERINGS.get(op, LOWERINGS.get(op.overloadpacket))
    if is_users_own:
        return ordinary
    name = operator_name(op)
    # An operator's in-place and copying forms are as fit as it is.
    spellings = name, name.removesuffix("_"), name.removesuffix("_copy")
    is_fit = op.is_view or name.startswith(("fft_", "_fft_")) or not _FIT_NAMES.isdisjoint(spellings)
    return _COMPLEX_LOWERINGS.get(op.overloadpacket, ordinary if is_fit else None)


def _as_call_arguments(op: OpOverload, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    pairs = list(zip(schemas.parameters(op), values, strict=False))
    keywords = {one.name: value for one, value in pairs if one.keyword_only}
    return [value for one, value in pairs if not one.keyword_only], keywords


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


def _is_settled(b: LoweringBuilder, left: Dim, relation: str, right: Dim) -> bool:
    if relation == "<=":
        return b.assumes_at_most(left, right)
    return left == right if relation == "==" else dims.differ(left, right)
