"""Traces torch's own operators that take functions: `cond`, `while_loop`, `scan`, `map` and `flex_attention`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from tracemark.converter.capture.control_flow.branches import Branch
from tracemark.converter.capture.control_flow.loops import Loop, Step, VariesInShape
from tracemark.converter.capture.control_flow.regions import Mismatch, operands_of, tracing_in
from tracemark.converter.capture.tracing.graphs import Region
from tracemark.converter.capture.tracing.layouts import Layout
from tracemark.converter.capture.tracing.tracer import Tracer, truth_of_tensor
from tracemark.converter.fx.torch_private import TransformGetItemToIndex, tree_flatten, tree_unflatten

_Function = Callable[..., Any]


def _cond(tracer: Tracer, op: Any, test: Any, on_true: _Function, on_false: _Function, operands: Any) -> Any:
    if isinstance(test, bool):
        return (on_true if test else on_false)(*operands)
    branch, sides = Branch(tracer, op, test), []
    for is_taken, function in ((True, on_true), (False, on_false)):
        with branch.side(is_taken):
            sides.append(function(*operands))
    joined = branch.join(*sides)
    branch.finish()
    return joined()


def _while_loop(tracer: Tracer, op: Any, test: _Function, step: _Function, initial: Any, extra: Any) -> Any:
    def truth(values: Sequence[Any]) -> Any:
        answer = test(*values, *extra)
        return truth_of_tensor(answer) if isinstance(answer, Tensor) else answer

    def body(carried: Mapping[Hashable, Any], slices: Sequence[Tensor]) -> Step:
        following = step(*_by_position(carried, initial), *extra)
        return Step(dict(enumerate(zip(initial, following, strict=True))), truth(following))

    return tuple(_by_position(Loop(tracer, op, body).while_(truth(initial)), initial))


def _scan(tracer: Tracer, op: Any, step: _Function, initial: Any, tensors: Any, extra: Any) -> Any:
    given: list[Any] = []

    def body(carried: Mapping[Hashable, Any], slices: Sequence[Tensor]) -> Step:
        results = step(*_by_position(carried, initial), *slices, *extra)
        given[:] = results[len(initial) :]
        return Step(
            dict(enumerate(zip(initial, results, strict=False))), rows=[one for one in given if one is not None]
        )

    try:
        finals, stacks = Loop(tracer, op, body).over(tensors)
    except VariesInShape:
        raise Mismatch("of another shape after a step of a scan") from None
    return [*_by_position(finals, initial), *(None if one is None else stacks.pop(0) for one in given)]


def _map(tracer: Tracer, op: Any, step: _Function, tensors: Any, extra: Any, mutated_arg_indices: str = "") -> Any:
    layout: list[Any] = []

    def flat_step(*arguments: Any) -> list[Any]:
        leaves, structure = tree_flatten(step(*arguments))
        layout[:] = [structure]
        return leaves

    stacks = _scan(tracer, op, flat_step, (), tensors, extra)
    return tree_unflatten(stacks, layout[0])


def _flex_attention(
    tracer: Tracer,
    op: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: _Function,
    block_mask: tuple[Any, ...],
    scale: float,
    options: dict[str, Any],
    for_score: Sequence[Any] = (),
    for_mask: Sequence[Any] = (),
) -> Any:
    positions = [torch.int32] * 4
    score, for_score = _on_scalars(tracer, "sdpa_score", score_mod, [query.dtype, *positions], for_score)
    mask, for_mask = _on_scalars(tracer, "sdpa_mask", block_mask[-1], positions, for_mask)
    rows = query.shape[:-1]
    results = tuple(
        tracer.fakes.make(Layout.contiguous(dtype, query.device, shape))
        for dtype, shape in ((query.dtype, (*rows, value.shape[-1])), (torch.float32, rows), (torch.float32, rows))
    )
    call = query, key, value, score, (*block_mask[:-1], mask), scale, options, for_score, for_mask
    tracer.record(op, call, {}, results)
    return results


def _on_scalars(
    tracer: Tracer, name: str, function: _Function, dtypes: Sequence[torch.dtype], extra: Sequence[Any]
) -> tuple[GraphModule, tuple[Node, ...]]:
    """Trace a function of 0-d tensors. Return its graph, and what that takes besides them."""
    with tracing_in(tracer, region := Region()), TransformGetItemToIndex():
        scalars = [tracer.fakes.make(Layout(dtype, torch.device("cpu"), (), ())) for dtype in dtypes]
        arguments = [tracer.builder.placeholder("scalar", one) for one in scalars]
        result = function(*scalars, *extra).clone()
    operands = operands_of(tracer, [region])
    return tracer.builder.close(region, name, [*arguments, *operands], result, tracer.stacks.meta()), tuple(operands)


def _by_position(carried: Mapping[Hashable, Any], initial: Sequence[Any]) -> list[Any]:
    return [carried.get(index, value) for index, value in enumerate(initial)]


HIGHER_ORDER: dict[str, _Function] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
    "flex_attention": _flex_attention,
}
"""By an operator's name: a function that takes the tracer, the operator and its arguments."""
