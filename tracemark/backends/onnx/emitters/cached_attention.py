"""Attention that appends to its caches, as GroupQueryAttention in the form that is quickest for the call at hand.

A cache arrives in a buffer that may have spare room after its positions. That of a sliding window may also lack its
first positions, which no query can see any more. The kernel then counts from the first that is left.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from tracemark.backends.onnx.emitters.kernels import ONNXRUNTIME_DOMAIN
from tracemark.backends.onnx.nodes import NodeWriter, emits, onnx_dtype
from tracemark.ir import Dim, Op, Symbol, TensorType
from tracemark.ir.ops.attention_kernels import cache_scales
from tracemark.ir.refusals import Unsupported

_INT32 = onnx_dtype(torch.int32)
_MOST_STORED_SCORES = 2**18
"""Up to so many scores a head, storing them is quicker than working in tiles, which skips those of later keys."""

_MOST_QUERIES_OF_CODES = 8
"""The kernel expands an int8 cache again for each query. For more than these, it is quicker to do that once."""

_Branch = Callable[[NodeWriter], Sequence[str]]


@emits("cached_attention")
def cached_attention(w: NodeWriter, op: Op, *operands: str, window: int = 0, **_: object) -> Sequence[str]:
    dropped = _dropped_positions(w, op) if window else 0
    if window and (bias := operands[5:]):
        kept = w.shared("Slice", *bias, w.ints([dropped]), w.ints([op.results[1].shape[2]]), w.ints([3]))
        operands = (*operands[:5], kept)
    kernel = _Kernel.of(w, op, op.results[1].shape[2] - dropped)
    return kernel.attend_to_codes(w, operands) if "scales" in op.attributes else kernel.attend(w, operands)


@emits("round_cache")
def round_cache(w: NodeWriter, op: Op, x: str, **_: object) -> str:
    raise Unsupported("int8-cache cannot be honoured: only an asset for the CPU that is not partitioned stores one")


def _dropped_positions(w: NodeWriter, op: Op) -> Dim:
    """Return how many positions the buffers lack. All layers with one window and one length share that size."""
    counts, index = w.namespace.dropped_positions[op.operands[3]]
    size = Symbol(f"dropped {index}")
    w.sizes.define(size, w.shared("Gather", counts, w.scalar(index)))
    return size.dim


@dataclass(frozen=True, slots=True)
class _Kernel:
    """The ways to call the kernel for one op. Its sizes are computed outside any branch, once for all layers."""

    op: Op
    keys: Dim
    last: str
    """The position of the last key, for a batch of one."""
    lasts: str
    total: str
    is_refused: str | None
    """Whether the call adds several tokens to each of several caches that are not empty, if it can."""
    stores_scores: str | None

    @staticmethod
    def of(w: NodeWriter, op: Op, keys: Dim) -> "_Kernel":
        (batch, queries, _), past = op.operands[0].shape, op.operands[3].shape[2]
        last, total = (w.shared("Cast", w.ints([count]), to=_INT32) for count in (keys - 1, keys))
        refused, is_refused, stores_scores = (batch - 1) * (queries - 1) * past, None, None
        if refused != 0:
            is_refused = w.shared("Greater", w.scalar(refused), w.scalar(0))
        if op.results[0].dtype == torch.float32 and queries != 1:
            stores_scores = w.shared("Less", w.scalar((queries - 1) * keys), w.scalar(_MOST_STORED_SCORES))
            if is_refused:
                stores_scores = w.shared("And", stores_scores, w.shared("Not", is_refused))
        return _Kernel(op, keys, last, w.shared("Expand", last, w.ints([batch])), total, is_refused, stores_scores)

    def attend(self, w: NodeWriter, operands: Sequence[str]) -> Sequence[str]:
        """Emit the forms that a call may need. That for one token comes first, since each `If` before it takes time."""
        stored = partial(self._by_stored_scores, operands)
        if self.op.results[0].dtype == torch.float32 and not self.stores_scores:
            return stored(w)
        ways = [
            (self.stores_scores, stored),
            (self.is_refused, partial(self._row_by_row, operands)),
            (self._has_idle_bias(w, operands), partial(self._in_tiles, operands[:5])),
        ]
        return _first_that_holds(ways, self._types, partial(self._in_tiles, operands), w)

    def attend_to_codes(self, w: NodeWriter, operands: Sequence[str]) -> Sequence[str]:
        queries, directly = self.op.operands[0].shape[1], partial(self._from_codes, operands)
        if queries == 1:
            return directly(w)
        are_few = w.shared("LessOrEqual", w.scalar(queries), w.scalar(_MOST_QUERIES_OF_CODES))
        are_few = w.shared("And", are_few, w.shared("Not", self.is_refused)) if self.is_refused else are_few
        types = [result.type for result in self.op.results]
        return _first_that_holds([(are_few, directly)], types, partial(self._from_expanded_codes, operands), w)

    @property
    def _types(self) -> list[TensorType]:
        """The types of the results, with the caches in floats."""
        return [result.type.with_dtype(self.op.results[0].dtype) for result in self.op.results]

    def _has_idle_bias(self, w: NodeWriter, operands: Sequence[str]) -> str | None:
        """Return whether the bias is 0 for all the keys that the CPU's causal kernel reads, if it can be."""
        if not (self.stores_scores and self.op["causal"] and operands[5:]):
            return None
        read = w.shared("Trilu", operands[5], w.scalar(self.keys - self.op.operands[0].shape[1]), upper=0)
        return w.shared("Equal", w.shared("ReduceL1", read, keepdims=0), w.scalar(0.0, torch.float32))

    def _sinks(self, w: NodeWriter) -> str:
        """Return sinks that change no result. Given any, the CPU's kernel stores its scores."""
        return w.constant(torch.full((self.op["heads"],), -math.inf, dtype=torch.float32, device="cpu"))

    def _from_codes(self, operands: Sequence[str], w: NodeWriter) -> list[str]:
        scales = (w.constant(cache_scales(one, self.op.operands[3])) for one in self.op["scales"])
        form = {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL", "kv_cache_bit_width": 8}
        return self._node(w, operands, self.lasts, self.op["scale"], self._sinks(w), *scales, **form)

    def _from_expanded_codes(self, operands: Sequence[str], w: NodeWriter) -> list[str]:
        """Emit attention to a float copy of the caches, and write each buffer again with the new codes in it."""
        (batch, queries, _), (_, heads, _, features) = self.op.operands[0].shape, self.op.operands[3].shape
        news, pasts, buffers, limits = [], [], [], [w.scalar(one, torch.float32) for one in (-128.0, 127.0)]
        for new, buffer, numbers in zip(operands[1:3], operands[3:5], self.op["scales"], strict=True):
            scales = cache_scales(numbers, self.op.operands[3])
            joined = w.constant(scales.flatten())
            steps = w.node("Clip", w.node("Round", w.node("Div", new, joined)), *limits)
            old = w.node("Slice", buffer, w.ints([0]), w.ints([self.keys - queries]), w.ints([2]))
            news.append(w.node("Mul", steps, joined))
            pasts.append(w.node("Mul", w.cast(old, torch.float32), w.constant(scales)))
            codes = w.node("Reshape", w.cast(steps, torch.int8), w.ints([batch, queries, heads, features]))
            longer = w.node("Concat", old, w.node("Transpose", codes, perm=[0, 2, 1, 3]), axis=2)
            room = w.node("Sub", w.node("Shape", buffer, start=2, end=3), w.ints([self.keys]))
            ends = w.node("Concat", w.ints([0]), w.node("Max", room, w.ints([0])), axis=0)
            buffers.append(w.node("Pad", longer, ends, "", w.ints([2])))
        return [self.attend(w, (operands[0], *news, *pasts, *operands[5:]))[0], *buffers]

    def _by_stored_scores(self, operands: Sequence[str], w: NodeWriter) -> list[str]:
        """Emit the CPU's form that takes all scores first, and then all values.

        A thread then runs the queries of a key head one after another, and so fetches the head from memory once. Its
        quickest product needs a scale of 1.
        """
        scale = self.op["scale"]
        q = operands[0] if scale == 1 else w.node("Mul", operands[0], w.scalar(scale, torch.float32))
        return self._node(w, (q, *operands[1:]), self.lasts, 1.0, self._sinks(w))

    def _in_tiles(self, operands: Sequence[str], w: NodeWriter) -> list[str]:
        """Emit the form that needs little memory."""
        return self._node(w, operands, self.lasts, self.op["scale"])

    def _row_by_row(self, operands: Sequence[str], w: NodeWriter) -> list[str]:
        """Emit a Scan that computes the op for each row of a batch, as a batch of one."""
        body, axis, scanned, arguments = w.nested(), w.ints([1]), [], []
        dtype = self.op.results[0].dtype
        for name, operand in zip(operands, self.op.operands, strict=True):
            is_shared = operand.shape[0] == 1
            scanned += [] if is_shared else [w.node("Unsqueeze", name, axis)]
            arguments.append(name if is_shared else body.add_input(operand.type.with_axis(0, 1).with_dtype(dtype)))
        for name, type in zip(self._node(body, arguments, self.last, self.op["scale"]), self._types, strict=True):
            body.add_output(name, type.with_axis(0, 1))
        stacks = w.nodes("Scan", *scanned, outputs=len(self._types), body=body.graph, num_scan_inputs=len(scanned))
        return [w.node("Squeeze", stack, axis) for stack in stacks]

    def _node(
        self, w: NodeWriter, operands: Sequence[str], lasts: str, scale: float, *after_bias: str, **form: object
    ) -> list[str]:
        op, optional = self.op, (*(operands[5:] or [""]), *after_bias)
        inputs = *operands[:5], lasts, self.total, *(("", "", "", *optional) if any(optional) else ())
        # The attribute came in 1.30, and a single query sees every key anyway.
        causal = None if op["causal"] or op.operands[0].shape[1] == 1 else 0
        form |= {"num_heads": op["heads"], "kv_num_heads": op["key_heads"], "scale": scale, "causal": causal}
        return w.nodes("GroupQueryAttention", *inputs, outputs=3, domain=ONNXRUNTIME_DOMAIN, **form)


def _first_that_holds(
    ways: Sequence[tuple[str | None, _Branch]], types: Sequence[TensorType], otherwise: _Branch, w: NodeWriter
) -> Sequence[str]:
    """Emit nested `If`s that take the first way whose condition holds. None stands for one that never does."""
    if not ways:
        return otherwise(w)
    (condition, taken), rest = ways[0], partial(_first_that_holds, ways[1:], types, otherwise)
    if condition is None:
        return rest(w)
    first, second = w.nested(), w.nested()
    for branch, write in ((first, taken), (second, rest)):
        for name, type in zip(write(branch), types, strict=True):
            branch.add_output(name, type)
    return w.nodes("If", condition, outputs=len(types), then_branch=first.graph, else_branch=second.graph)
