"""Counts the work of one call of a kernel from its real shapes: its arithmetic, and the bytes that it must move.

Products are counted exactly, with a multiply and an add as two operations. Any other kernel that computes is taken to
do one operation for each element of its largest tensor. A byte counts once, however often a kernel passes over it.
"""

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tracemark.debugging.attribution import Cost, cost
from tracemark.debugging.profiling.calls import Call
from tracemark.debugging.profiling.kernel_events import TensorType
from tracemark.debugging.profiling.liveness import is_view
from tracemark.formats.artifact import CACHE_AXIS

_READ_NO_VALUES = ("Shape", "Size", "RandomUniformLike", "RandomNormalLike")
_READ_WHAT_THEY_GIVE = ("Gather", "GatherElements", "GatherND", "Slice")
_COPY = re.compile(r"Gather.*|Concat|ConstantOfShape|DepthToSpace|SpaceToDepth|Size|Tile|Trilu")
_PAST, _PRESENT = slice(3, 5), slice(1, 3)
"""The keys and values among the operands and the results of a `GroupQueryAttention`."""

_Shapes = Mapping[str, tuple[int, ...]]


class Work(NamedTuple):
    flops: int | None
    bytes_moved: int | None


UNKNOWN = Work(None, None)


def work_of(call: Call, input_shapes: _Shapes) -> Work:
    """Count a call's work. `input_shapes` tell how much of a cache is filled, since kernels see its whole buffer."""
    if call.node.regions or is_view(call.node, call.graph):
        return Work(0, 0)
    if call.node.kind == "GroupQueryAttention" and call.operands[_PAST] == call.results[_PRESENT]:
        return _appending_in_place(call, input_shapes)
    try:
        return Work(_flops(call), _bytes_read(call) + _nbytes(call.results))
    except IndexError:  # A recorded profile may give any shapes.
        return UNKNOWN


def total(shares: Sequence[tuple[Work, float]]) -> Work:
    """Add up work, each times its factor. A count is unknown if any of its terms is."""

    def column(counts: Sequence[int | None]) -> int | None:
        terms = [count * factor for count, (_, factor) in zip(counts, shares, strict=True) if count is not None]
        return round(sum(terms)) if len(terms) == len(shares) else None

    return Work(*map(column, zip(*(work for work, _ in shares), strict=True)))


def _flops(call: Call) -> int | None:
    kind = call.node.kind
    if kind in _PRODUCTS:
        return 2 * _PRODUCTS[kind](call)
    if cost(kind) is Cost.PRODUCT:
        return None
    if _COPY.fullmatch(kind) or cost(kind) is Cost.MOVEMENT:
        return 0
    return max(one.size for one in (*call.operands, *call.results))


def _bytes_read(call: Call) -> int:
    match call.node.kind, call.operands:
        case kind, _ if kind in _READ_NO_VALUES:
            return 0
        case kind, (_, *indexes) if kind in _READ_WHAT_THEY_GIVE:
            return call.results[0].nbytes + _nbytes(indexes)
        case "GatherBlockQuantized", (table, indexes, *scales):
            return indexes.nbytes + _nbytes((table, *scales)) * indexes.size // max(table.shape[0], 1)
    return sum(dict(zip(call.node.inputs, (one.nbytes for one in call.operands), strict=True)).values())


def _appending_in_place(call: Call, input_shapes: _Shapes) -> Work:
    """Count an attention that reads the filled part of its caches, and writes only the new positions."""
    buffer, new = call.results[_PRESENT][0], call.results[0].shape[1]
    past = input_shapes.get(call.node.inputs[_PAST][0])
    # The buffer of a sliding window may have room for fewer positions than there have been.
    length = min(past[CACHE_AXIS] + new if past else sys.maxsize, buffer.shape[CACHE_AXIS])
    filled = buffer._replace(shape=(*buffer.shape[:CACHE_AXIS], length, *buffer.shape[CACHE_AXIS + 1 :]))
    others = _nbytes((*call.operands[: _PAST.start], *call.operands[_PAST.stop :], call.results[0]))
    return Work(_flops(replace(call, results=(call.results[0], filled, filled))), others + 2 * filled.nbytes)


def _nbytes(tensors: Iterable[TensorType]) -> int:
    return sum(one.nbytes for one in tensors)


def _matmul(call: Call) -> int:
    left, flags = call.operands[0].shape, call.node.integers
    rows = 0 if flags.get("transBatchA") else -2
    return call.results[0].size * left[rows if flags.get("transA") and len(left) > 1 else -1]


def _convolution(call: Call) -> int:
    weight = call.operands[3 if call.node.kind == "QLinearConv" else 1]
    swept = call.operands[0] if call.node.kind == "ConvTranspose" else call.results[0]
    return swept.size * weight.size // max(weight.shape[0], 1)


def _attention(call: Call) -> int:
    """Count both products over all keys, whether or not a mask lets the kernel skip some."""
    (query, key, *_), (attended, *present) = call.operands, call.results
    if len(key.shape) == 2:  # ONNX Runtime's own `Attention` takes its input and the weight that projects it.
        return query.size * key.shape[1] + 2 * attended.size * query.shape[-2]
    return (query.size + attended.size) * (present[0] if present else key).shape[-2]


def _recurrent(call: Call) -> int:
    x, input_weight, hidden_weight, *_ = call.operands
    return x.shape[0] * x.shape[1] * (input_weight.size + hidden_weight.size)


_PRODUCTS: Mapping[str, Callable[[Call], int]] = {
    **dict.fromkeys(("MatMul", "FusedMatMul", "Gemm", "FusedGemm", "QGemm", "QLinearMatMul"), _matmul),
    **dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulNBits"), _matmul),
    **dict.fromkeys(("Conv", "FusedConv", "ConvInteger", "QLinearConv", "DeformConv", "ConvTranspose"), _convolution),
    **dict.fromkeys(("Attention", "MultiHeadAttention", "GroupQueryAttention"), _attention),
    **dict.fromkeys(("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM"), _recurrent),
}
"""For each kind of product, the function that counts its pairs of a multiply and an add."""
