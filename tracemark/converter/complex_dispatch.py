"""Chooses the lowering of a call that has complex arguments.

Most lowerings are written for real numbers, and could take a complex tensor for one without failing. So only those
named here see one. Any other operator has a complex lowering of its own, or goes to torch's decomposition.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch._ops import OpOverload

from tracemark.converter.importer.lowering import LOWERINGS, Lowering
from tracemark.ir import Value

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


def lowers_complex(*packets: object) -> Callable[[_Function], _Function]:
    """Register the lowering that operators have for complex arguments."""

    def add(lowering: _Function) -> _Function:
        _COMPLEX_LOWERINGS.update(dict.fromkeys(packets, lowering))
        return lowering

    return add


def has_complex(arguments: Iterable[Any]) -> bool:
    for one in arguments:
        if isinstance(one, Value):
            if one.dtype.is_complex:
                return True
        elif isinstance(one, complex) or (isinstance(one, list | tuple) and has_complex(one)):
            return True
    return False


def complex_lowering(op: OpOverload, ordinary: Lowering | None) -> Lowering | None:
    is_users_own = ordinary is not LOWERINGS.get(op, LOWERINGS.get(op.overloadpacket))
    if is_users_own:
        return ordinary
    name = op._opname
    is_fit = op.is_view or name.startswith(("fft_", "_fft_")) or not _FIT_NAMES.isdisjoint(_spellings(name))
    return _COMPLEX_LOWERINGS.get(op.overloadpacket, ordinary if is_fit else None)


def _spellings(name: str) -> tuple[str, ...]:
    """An operator's in-place and copying forms are as fit as it is."""
    return name, name.removesuffix("_"), name.removesuffix("_copy")
