"""`flex_attention`, whose `score_mod` and `mask_mod` are written for one score and are applied to all at once.

As in eager, the blocks of a block mask are not read. They only tell a fused kernel where `mask_mod` need not be asked.
"""

import copy
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule

from tracemark.converter.fx.schemas import aten
from tracemark.converter.fx.torch_private import TRACING, FakeTensorProp, enable_python_dispatcher
from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.importer.walker import Subgraph
from tracemark.converter.lowerings.attention import attend, repeat_heads
from tracemark.ir import TensorType, Value
from tracemark.ir.batching import inline_batched
from tracemark.ir.matching import before_rearranging, uniform_number
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.attention import blind_rows
from tracemark.ir.refusals import Unsupported

_RANK = 4
"""The scores' axes are the batch, the head, the query and the key."""


@lowers("higher_order.flex_attention")
def flex_attention(
    b: LoweringBuilder,
    q: Value,
    k: Value,
    v: Value,
    score_mod: Subgraph,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Value, Value, Value]:
    """Return the attention, and each row's log-sum-exp and largest score as logarithms to base 2."""
    keys = repeat_heads(b, widened(b, k), q.shape[1])
    plain = b.mul(b.matmul(widened(b, q), b.swap_axes(keys, 2, 3)), scale)
    positions = [b.iota(size, axis, _RANK) for axis, size in enumerate(plain.shape)]
    modified = _applied(b, score_mod, [plain, *positions], score_captures)
    mask = b.cast(_applied(b, block_mask[-1], positions, mask_captures), torch.bool)
    scores = b.where(mask, b.cast(modified, torch.promote_types(modified.dtype, plain.dtype)), -math.inf)
    scores = b.expand(scores, plain.shape)

    peak = b.reduce_max(scores, axes=(3,))
    is_blind = blind_rows(b, scores)
    values = b.cast(v, q.dtype)
    if modified is plain:
        # This form keeps the targets' attention kernels.
        hides_nothing = uniform_number(before_rearranging(mask))
        attended = attend(b, q, b.cast(k, q.dtype), values, None if hides_nothing else mask, False, scale)
    else:
        weights = b.cast(b.softmax(scores, axis=3), q.dtype)
        attended = b.where(is_blind, 0.0, b.matmul(weights, repeat_heads(b, values, q.shape[1])))
    shift = b.where(b.less(b.abs(peak), math.inf), peak, 0.0)
    total = b.add(shift, b.log(b.reduce_sum(b.exp(b.sub(scores, shift)), axes=(3,))))

    def for_each_query(statistic: Value) -> Value:
        return b.cast(b.reshape(b.div(statistic, math.log(2)), q.shape[:3]), torch.float32)

    if q.dtype == torch.float64 and (b.is_read(1) or b.is_read(2)):
        raise Unsupported("tracing takes its float64 `lse` and `max_scores` for float32; give it float32 tensors")
    return attended, for_each_query(total), for_each_query(peak)


@lowers("higher_order.flat_apply")
def index_in_score_function(b: LoweringBuilder, function: Any, structure: Any, *arguments: Any) -> Any:
    """Lower `table[i, j]`, which torch wraps in a function with its own gradient inside `score_mod` and `mask_mod`."""
    if not arguments or not isinstance(arguments[0], str) or not arguments[0].endswith(".ModIndex"):
        raise Unsupported("it has no lowering; rewrite the expression without it")
    _, table, *indices = arguments
    return b.call(aten.index.Tensor, table, indices)


def _applied(b: LoweringBuilder, function: Subgraph, arguments: Sequence[Value], captures: Sequence[Any]) -> Value:
    """Apply a function of single numbers to all the elements of its arguments."""
    dtypes = [one.dtype for one in arguments]
    function = replace(function, module=_with_argument_dtypes(function.module, dtypes))
    scalars = [TensorType(dtype, ()) for dtype in dtypes]
    region = b.region(scalars, lambda inner, *given: function(inner, *given, *captures))
    (result,) = inline_batched(b, region, arguments, _RANK)
    return b.reshape(result, result.shape[:_RANK])


def _with_argument_dtypes(module: GraphModule, dtypes: Sequence[torch.dtype]) -> GraphModule:
    """Copy a graph, and record what its nodes give when its first arguments have these dtypes.

    torch traces with int32 positions and scores in the queries' dtype, where eager has int64 and at least float32.
    """
    retyped = GraphModule(module, copy.deepcopy(module.graph))
    examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder", sort=False)]
    mode = examples[0].fake_mode
    # The program is the caller's, and must not learn anything from this.
    with (
        TRACING,
        mode,
        enable_python_dispatcher(),
        mode.shape_env.suppress_guards() if mode.shape_env else nullcontext(),
    ):
        examples[: len(dtypes)] = [examples[0].new_empty((), dtype=dtype) for dtype in dtypes]
        FakeTensorProp(retyped, mode).propagate_dont_convert_inputs(*examples)
    return retyped
