"""Turns views and in-place writes into plain values.

A plain export is not functional: a write through one tensor shows in all that share its memory. So each FX tensor is a
`Reference`. A view remembers the IR ops that lead to it from its base. Reading it after the base has changed replays
those ops. A write stays in the view until something else in that memory is read, and then runs them backwards. So a
long chain of views costs only the distance between one access and the next.
"""

from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Node, map_arg

from tracemark.converter.fx.schemas import changes_shape_in_place, changes_view_in_place, is_composite
from tracemark.converter.fx.torch_private import (
    OpOverload,
    enable_python_dispatcher,
    operator_name,
    storage_id,
    tree_leaves,
)
from tracemark.debuginfo.locations import Origin
from tracemark.ir import Builder, Op, Value, dims
from tracemark.ir.ops.indexing import scatter_slices
from tracemark.ir.refusals import Unsupported

_VIEW_KINDS = frozenset({"reshape", "transpose", "slice", "expand", "gather"})
_COPY_IF_THEY_MUST = frozenset({"reshape", "reshape_as", "flatten", "ravel", "contiguous"})


@dataclass(slots=True, eq=False)
class Family:
    """A tensor and all that may be views of it."""

    is_empty: bool
    has_views: bool = False
    writes: int = 0
    last_written: "Memory | None" = None
    writer: tuple[Origin, ...] = ()


class Memory:
    """The tensors of a family that share their elements whatever their strides are.

    An op that `may_copy` starts a new one, whose parent is its operand's. Whether it did copy shows only if one side is
    used after a write to the other.
    """

    __slots__ = ("_depth", "_parent", "_seen_writes", "family", "sharing_shows")

    def __init__(self, family: Family, parent: "Memory | None" = None) -> None:
        self.family, self._parent, self._seen_writes = family, parent, family.writes
        self._depth: int = parent._depth + 1 if parent else 0
        self.sharing_shows = False

    def use(self) -> None:
        if self._seen_writes < self.family.writes:
            self._seen_writes = self.family.writes
            ends: Any = self, self.family.last_written
            while ends[0] is not ends[1]:
                deeper, other = ends if ends[0]._depth >= ends[1]._depth else ends[::-1]
                deeper.sharing_shows, ends = True, (deeper._parent, other)

    def write(self, origins: tuple[Origin, ...]) -> None:
        self.use()
        self.family.writes += 1
        self.family.last_written, self.family.writer = self, origins


@dataclass(slots=True)
class _View:
    base: "Reference"
    base_value: Value
    steps: Sequence[Op] | None
    """The ops that lead from the base, or None when the view is not a rearrangement of the base's elements."""
    shares_memory: Callable[[], bool] | None
    """A test of whether the view shares its base's memory, or None once it is certain to."""
    may_repeat: bool
    """Whether these steps, or those that lead to the base, can show one element twice."""


class Reference:
    """A tensor of the FX graph, whose IR value changes when it, its base or one of its views is written to."""

    __slots__ = ("_ahead", "_current_views", "_is_current", "_value", "_view", "_writer", "memory", "was_written")

    def __init__(self, value: Value, view: _View | None = None, memory: Memory | None = None) -> None:
        self.memory = memory or Memory(Family(is_empty=0 in value.shape))
        self._value = value
        self._view = view
        self._is_current = view is None  # if not, a base may have changed since this was last read
        self._current_views: list[Reference] = []
        self._ahead: Reference | None = None  # the view that holds, or leads to, a write that this has yet to get
        self._writer: tuple[Origin, ...] = ()
        self.was_written = False

    @property
    def may_repeat(self) -> bool:
        return bool(self._view and self._view.may_repeat)

    @property
    def base(self) -> "Reference | None":
        return self._view.base if self._view else None

    def is_view(self) -> bool:
        return self._shared_view() is not None

    def read(self, b: Builder) -> Value:
        self.memory.use()
        if self._is_current and not self._ahead:
            return self._value
        outdated, base = [], self
        while base._view and not base._is_current:
            outdated.append((base, base._view))
            base = base._view.base
        base._collect_write(b)
        for reference, view in reversed(outdated):
            reference._follow_base(b, view)
        return self._value

    def write(self, b: Builder, value: Value) -> None:
        target, steps = self, list[Op]()
        # Only the whole chain can tell which copy of a repeated element was written.
        while (view := target._shared_view()) and view.may_repeat:
            target, steps = view.base, [*_known_steps(view), *steps]
        target._value, target._writer = _write_through(b, target.read(b), steps, value), b.origins
        target.was_written = True
        self.memory.write(b.origins)
        target._outdate_views()
        while (view := target._shared_view()) and view.base._ahead is not target:
            _known_steps(view)
            view.base._outdate_views(spared=target)
            view.base._ahead, view.base.was_written = target, True
            target = view.base

    def view(
        self, node: Node, value: Value, result: Value, steps: Sequence[Op] | None, probe: Callable[[], bool] | None
    ) -> "Reference":
        """Make the reference for `result`, a view of this one's `value`. `probe` tells whether they share memory."""
        may_repeat = self.may_repeat or any(map(_repeats_elements, steps or ()))
        self.memory.family.has_views = True
        memory = Memory(self.memory.family, self.memory) if may_copy(node) else self.memory
        return Reference(result, _View(self, value, steps, probe, may_repeat), memory)

    def _shared_view(self) -> _View | None:
        if self._view and (probe := self._view.shares_memory):
            self._view.shares_memory = None
            if not probe():
                self._view = None
        return self._view

    def _follow_base(self, b: Builder, view: _View) -> None:
        if view.base._value is not view.base_value and self._shared_view():
            value = view.base._value
            for step in _known_steps(view):
                value = _replay(Builder(b.graph, step.origins), step, value)
            self._value, view.base_value = value, view.base._value
        self._is_current = True
        view.base._current_views.append(self)

    def _collect_write(self, b: Builder) -> None:
        chain = [self]
        while ahead := chain[-1]._ahead:
            chain.append(ahead)
        for written in reversed(chain[1:]):
            view = written._view
            assert view is not None
            base = view.base
            base._ahead, base._writer = None, written._writer
            value = _write_through(Builder(b.graph, base._writer), base._value, _known_steps(view), written._value)
            base._value = view.base_value = value

    def _outdate_views(self, spared: "Reference | None" = None) -> None:
        pending, self._current_views = self._current_views, [spared] if spared else []
        while pending:
            if (reference := pending.pop()) is not spared and reference._view:
                pending += reference._current_views
                reference._is_current, reference._current_views = False, []


def reference_to(
    result: Value, node: Node, index: int, arguments: Sequence[tuple[Node, Reference, Value]]
) -> Reference:
    """Make the reference for a node's `index`-th tensor, given its tensor arguments and the values read from them."""
    op = node.target
    if not isinstance(op, OpOverload) or not arguments:
        return Reference(result)
    is_declared = op.is_view or changes_view_in_place(op)
    if not is_declared and not is_composite(op):
        return Reference(result)
    sources = {value: (argument, base) for argument, base, value in reversed(arguments)}
    value, found = _view_steps(result, sources)
    steps = found if value in sources else None
    if steps is None:
        if not is_declared or len(arguments) > 1:
            return Reference(result)
        (value,) = sources
    argument, base = sources[value]
    if changes_view_in_place(op) and not changes_shape_in_place(op) and result is value:
        return base
    # Dropout hands back its input in eager, although tracing shows a copy.
    is_certain = (result is value and "dropout" in op.name()) or not is_composite(op) or changes_view_in_place(op)
    return base.view(node, value, result, steps, None if is_certain else partial(_shares_memory, node, index, argument))


def may_copy(node: Node) -> bool:
    """Return whether the strides of the node's operand decide between a view and a copy."""
    name = operator_name(node.target)
    return name in _COPY_IF_THEY_MUST or (name == "to" and node.kwargs.get("memory_format") is not None)


def overwrite_view(b: Builder, base: Value, view: Value, source: Value) -> Value:
    """Return the base after `source` is assigned to a view that was just built from it."""
    start, steps = _view_steps(view, {base})
    assert start is base
    return _write_through(b, base, steps, b.expand(b.cast(source, base.dtype), view.shape))


def _shares_memory(node: Node, index: int, argument: Node) -> bool:
    """Ask torch whether `reshape`, `to` or the like gave a view, which depends on strides. It is slow, but rare."""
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
    return bool(storage_id(results[index]) == storage_id(example))


def _known_steps(view: _View) -> Sequence[Op]:
    if view.steps is None:
        raise Unsupported("it depends on an in-place write through a view that reinterprets memory; clone the view")
    return view.steps


def _view_steps(view: Value, bases: Container[Value]) -> tuple[Value, list[Op]]:
    """Follow a view back to one of the bases, or else to a value that is no view. Return that and the ops between."""
    steps: list[Op] = []
    while view not in bases and view.op and view.op.kind in _VIEW_KINDS:
        steps.append(view.op)
        view = view.op.operands[0]
    return view, steps[::-1]


def _repeats_elements(step: Op) -> bool:
    return step.kind == "expand" or (step.kind == "gather" and step.operands[1].rank > 0)


def _replay(b: Builder, step: Op, base: Value) -> Value:
    return b.build(step.kind, base, *step.operands[1:], **step.attributes).result


def _write_through(b: Builder, base: Value, steps: Sequence[Op], value: Value) -> Value:
    """Return the base after `value` is written to the view that the steps make of it."""
    if not steps:
        return value
    step = steps[0]
    if _repeats_elements(step) and (step.kind == "expand" or len(steps) > 1):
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
