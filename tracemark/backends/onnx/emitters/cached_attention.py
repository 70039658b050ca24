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
from tracemark.backends.onnx.emitters.reductions import nan_marks
from tracemark.backends.onnx.nodes import NodeWriter, emits, onnx_dtype
from tracemark.ir import Dim, Op, Symbol, TensorType, dims
from tracemark.ir.ops.attention_kernels import cache_scales
from tracemark.ir.refusals import Unsupported

_INT32 = onnx_dtype(torch.int32)
_MOST_STORED_SCORES = 2**18
"""Up to so many scores a head, storing them is quicker than working in tiles, which skips those of later keys."""

_MOST_QUERIES_OF_CODES = 8
"""The kernel expands an int8 cache again for each query. For more than these, it is quicker to do that once."""

_Branch = Callable[[NodeWriter], Sequence[str]]


@emits("cached_attention")
def cached_attention(
    w: NodeWriter, op: Op, *operands: str, causal: bool, window: int = 0, is_finite: bool = False, **_: object
) -> Sequence[str]:
    """Emit the forms that a call may need. One token passes a single `If`, since each takes as long as ten nodes."""
    dropped, queries = _dropped_positions(w, op) if window else 0, op.operands[0].shape[1]
    if window and (bias := operands[5:]):
        kept = w.shared("Slice", *bias, w.ints([dropped]), w.ints([op.results[1].shape[2]]), w.ints([3]))
        operands = (*operands[:5], kept)
    kernel = _Kernel.of(w, op, op.results[1].shape[2] - dropped, operands[5:])
    one_token = partial(kernel.attend_with_one_query, operands)
    if queries == 1:
        return one_token(w)
    if is_finite or not causal:
        return kernel.attend(operands, w)
    ways = [] if dims.at_most(2, queries) else [(w.shared("Equal", w.scalar(queries), w.scalar(1)), one_token)]
    return _first_that_holds(ways, [one.type for one in op.results], partial(kernel.attend_with_nans, operands), w)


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
    has_idle_bias: str | None
    """Whether the bias is 0 for all the keys that the CPU's causal kernel reads, if it can be."""
    has_few_queries: str | None
    """Whether an int8 cache is read as it is."""

    @staticmethod
    def of(w: NodeWriter, op: Op, keys: Dim, bias: Sequence[str]) -> "_Kernel":
        (batch, queries, _), past = op.operands[0].shape, op.operands[3].shape[2]
        last, total = (w.shared("Cast", w.ints([count]), to=_INT32) for count in (keys - 1, keys))
        refused = (batch - 1) * (queries - 1) * past
        is_refused = None if refused == 0 else w.shared("Greater", w.scalar(refused), w.scalar(0))

        def is_at_most(count: Dim, most: int) -> str:
            holds = w.shared("LessOrEqual", w.scalar(count), w.scalar(most))
            return w.shared("And", holds, w.shared("Not", is_refused)) if is_refused else holds

        stores_scores = has_idle_bias = has_few_queries = None
        if op.results[0].dtype == torch.float32 and queries != 1:
            stores_scores = is_at_most((queries - 1) * keys, _MOST_STORED_SCORES)
            has_few_queries = is_at_most(queries, _MOST_QUERIES_OF_CODES) if "scales" in op.attributes else None
            if bias and op["causal"]:
                read = w.shared("Trilu", *bias, w.scalar(keys - queries), upper=0)
                has_idle_bias = w.shared("Equal", w.shared("ReduceL1", read, keepdims=0), w.scalar(0.0, torch.float32))
        lasts = w.shared("Expand", last, w.ints([batch]))
        return _Kernel(op, keys, last, lasts, total, is_refused, stores_scores, has_idle_bias, has_few_queries)

    def attend_with_one_query(self, operands: Sequence[str], w: NodeWriter) -> Sequence[str]:
        if "scales" in self.op.attributes:
            return self._from_codes(operands, w)
        return (self._by_stored_scores if self.op.results[0].dtype == torch.float32 else self._in_tiles)(operands, w)

    def attend(self, operands: Sequence[str], w: NodeWriter) -> Sequence[str]:
        if "scales" not in self.op.attributes:
            return self._from_floats(operands, w)
        ways = [(self.has_few_queries, partial(self._from_codes, operands))]
        types = [one.type for one in self.op.results]
        return _first_that_holds(ways, types, partial(self._from_expanded_codes, operands), w)

    def attend_with_nans(self, operands: Sequence[str], w: NodeWriter) -> Sequence[str]:
        """Put NaN where a query or a new key holds one. Given several tokens, the causal kernel gives numbers there."""
        op, (mixed, *caches) = self.op, self.attend(operands, w)
        by_key_head = w.ints([0, 0, op["key_heads"], -1, op.operands[3].shape[3]])
        q, k, mixed = (w.node("Reshape", one, by_key_head) for one in (*operands[:2], mixed))
        marks = w.node("Add", nan_marks(w, op, q, axes=(4,)), nan_marks(w, op, k, axes=(1, 4)))
        return [w.node("Reshape", w.node("Add", mixed, marks), w.ints([0, 0, -1])), *caches]

    @property
    def _types(self) -> list[TensorType]:
        """The types of the results, with the caches in floats."""
        return [result.type.with_dtype(self.op.results[0].dtype) for result in self.op.results]

    def _sinks(self, w: NodeWriter) -> str:
        """Return sinks that change no result. Given any, the CPU's kernel stores its scores."""
        return w.constant(torch.full((self.op["heads"],), -math.inf, dtype=torch.float32, device="cpu"))

    def _from_floats(self, operands: Sequence[str], w: NodeWriter) -> Sequence[str]:
        ways = [
            (self.stores_scores, partial(self._by_stored_scores, operands)),
            (self.is_refused, partial(self._row_by_row, operands)),
            (self.has_idle_bias, partial(self._in_tiles, operands[:5])),
        ]
        return _first_that_holds(ways, self._types, partial(self._in_tiles, operands), w)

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
        return [self._from_floats((operands[0], *news, *pasts, *operands[5:]), w)[0], *buffers]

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
