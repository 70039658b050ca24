"""The IR ops that lead from a tensor to a view of it: finding them, replaying them, and running them backwards."""

from collections.abc import Container, Sequence

from tracemark.ir import Builder, Op, Value, dims
from tracemark.ir.ops.indexing import scatter_slices

_VIEW_KINDS = frozenset({"reshape", "transpose", "slice", "expand", "gather"})


def view_steps(view: Value, bases: Container[Value]) -> tuple[Value, list[Op]]:
    """The first of the bases, or else of the values that are no view, behind this one, and the ops in between."""
    steps: list[Op] = []
    while view not in bases and view.op and view.op.kind in _VIEW_KINDS:
        steps.append(view.op)
        view = view.op.operands[0]
    return view, steps[::-1]


def repeats_elements(step: Op) -> bool:
    return step.kind == "expand" or (step.kind == "gather" and step.operands[1].rank > 0)


def replay(b: Builder, step: Op, base: Value) -> Value:
    return b.build(step.kind, base, *step.operands[1:], **step.attributes).result


def write_through(b: Builder, base: Value, steps: Sequence[Op], value: Value) -> Value:
    """The base after `value` is written to the view that the steps make of it."""
    if not steps:
        return value
    step = steps[0]
    if repeats_elements(step) and (step.kind == "expand" or len(steps) > 1):
        # An element may show twice, and a copy that later steps leave out must not overwrite it. The whole chain,
        # applied to the elements' own positions, says where each value goes.
        positions = b.reshape(b.iota(dims.product(base.shape)), base.shape)
        for one in steps:
            positions = replay(b, one, positions)
        return b.reshape(scatter_slices(b, b.flatten(base), 0, positions, value), base.shape)
    value = write_through(b, replay(b, step, base), steps[1:], value)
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
    start, steps = view_steps(view, {base})
    assert start is base
    return write_through(b, base, steps, b.expand(b.cast(source, base.dtype), view.shape))
