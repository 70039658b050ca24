"""Views and in-place writes, turned into plain values.

A plain export is not functional: a write through one tensor shows in all that share its memory. So each FX tensor is a
`Reference`. A view remembers the IR ops that lead to it from its base. Reading it after the base has changed replays
those ops; writing to it runs them backwards.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_leaves

from tracemark.converter.schemas import changes_view_in_place, is_composite
from tracemark.ir import Builder, Op, Value, dims
from tracemark.ir.ops.indexing import scatter_slices
from tracemark.ir.refusals import Unsupported

_VIEW_KINDS = frozenset({"reshape", "transpose", "slice", "expand", "gather"})


@dataclass(slots=True)
class _View:
    base: "Reference"
    base_value: Value
    steps: Sequence[Op] | None
    """None when the view is not a rearrangement of its base's elements."""
    shares_memory: Callable[[], bool]


class Reference:
    __slots__ = ("_value", "_view", "was_written")

    def __init__(self, value: Value, view: _View | None = None) -> None:
        self._value = value
        self._view = view
        self.was_written = False

    def read(self, b: Builder) -> Value:
        view = self._view
        if view and (base := view.base.read(b)) is not view.base_value and self._is_view():
            self._value = view.base_value = base
            for step in _known_steps(view):
                self._value = _replay(Builder(b.graph, step.origins), step, self._value)
        return self._value

    def write(self, b: Builder, value: Value, steps: Sequence[Op] = ()) -> None:
        """Write to the whole tensor, or to the view that the steps make of it."""
        self.was_written = True
        if self._view and self._is_view():
            self._view.base.write(b, value, [*_known_steps(self._view), *steps])
        else:
            self._value = _write_through(b, self._value, steps, value)

    def _is_view(self) -> bool:
        if self._view and not self._view.shares_memory():
            self._view = None
        return self._view is not None


def _known_steps(view: _View) -> Sequence[Op]:
    if view.steps is None:
        raise Unsupported("it depends on an in-place write through a view that reinterprets memory; clone the view")
    return view.steps


def _replay(b: Builder, step: Op, base: Value) -> Value:
    return b.build(step.kind, base, *step.operands[1:], **step.attributes).result


def _write_through(b: Builder, base: Value, steps: Sequence[Op], value: Value) -> Value:
    """The base after `value` is written to the view that the steps make of it."""
    if not steps:
        return value
    step = steps[0]
    if step.kind == "expand" or (step.kind == "gather" and step.operands[1].rank and len(steps) > 1):
        # An element may show twice, and a copy that later steps leave out must not overwrite it. The whole chain,
        # applied to the elements' own positions, says where each value goes.
        positions = b.reshape(b.iota(dims.product(base.shape)), base.shape)
        for one in steps:
            positions = _replay(b, one, positions)
        return b.reshape(scatter_slices(b, b.flatten(base), 0, positions, value), base.shape)
    value = _write_through(b, _replay(b, step, base), steps[1:], value)
    if step.kind == "reshape":
        return b.reshape(value, base.shape)
    if step.kind == "transpose":
        return b.transpose(value, [step["perm"].index(axis) for axis in range(base.rank)])
    axis = step["axis"]
    if step.kind == "gather":
        return scatter_slices(b, base, axis, step.operands[1], value)
    if step["step"] > 1:
        positions = b.range(start=step["start"], step=step["step"], length=value.shape[axis])
        return scatter_slices(b, base, axis, positions, value)
    parts = [b.slice(base, axis, 0, step["start"]), value, b.slice(base, axis, step["stop"], base.shape[axis])]
    return b.concat(parts, axis)


def overwrite_view(b: Builder, base: Value, view: Value, source: Value) -> Value:
    """The base after `source` is assigned to a view that was just built from it."""
    steps = _steps_between(base, view)
    assert steps is not None
    return _write_through(b, base, steps, b.expand(b.cast(source, base.dtype), view.shape))


def reference_to(
    result: Value, node: Node, index: int, arguments: Sequence[tuple[Node, Reference, Value]]
) -> Reference:
    """The reference for a node's `index`-th tensor, given its tensor arguments and the values read from them."""
    op = node.target
    if not isinstance(op, OpOverload) or not arguments:
        return Reference(result)
    is_declared = op.is_view or changes_view_in_place(op)
    if not is_declared and not is_composite(op):
        return Reference(result)
    views = []
    for argument, base, value in arguments:
        steps = _steps_between(value, result)
        if steps is not None or (is_declared and len(arguments) == 1):
            # Dropout hands back its input in eager, although tracing shows a copy.
            is_certain = (
                ("dropout" in op.name() and result is value) or not is_composite(op) or changes_view_in_place(op)
            )
            probe = cache(lambda argument=argument: _shares_memory(node, index, argument))
            views.append(_View(base, value, steps, (lambda: True) if is_certain else probe))
    if len(views) > 1:
        views = [view for view in views if view.shares_memory()]
    return Reference(result, views[0] if views else None)


def _steps_between(base: Value, view: Value) -> list[Op] | None:
    steps: list[Op] = []
    while view is not base:
        if view.op is None or view.op.kind not in _VIEW_KINDS:
            return None
        steps.insert(0, view.op)
        view = view.op.operands[0]
    return steps


def _shares_memory(node: Node, index: int, argument: Node) -> bool:
    """Whether `reshape`, `to` and the like copy depends on strides, so ask torch. That is slow, but rarely needed."""
    example: Any = argument.meta["val"]
    args, kwargs = map_arg((node.args, node.kwargs), lambda one: one.meta["val"])
    with ExitStack() as stack:
        stack.enter_context(example.fake_mode)
        stack.enter_context(enable_python_dispatcher())
        if shape_env := example.fake_mode.shape_env:
            # The program is the caller's, and must not learn anything from this.
            stack.enter_context(shape_env.suppress_guards())
            stack.enter_context(shape_env.ignore_fresh_unbacked_symbols())
        results = [one for one in tree_leaves(node.target(*args, **kwargs)) if isinstance(one, torch.Tensor)]  # type: ignore[operator]
    return bool(results[index].untyped_storage()._cdata == example.untyped_storage()._cdata)
