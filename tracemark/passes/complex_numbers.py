"""Rewrites complex tensors, which no target computes with, as pairs: real tensors with a trailing axis of 2.

Each op on complex tensors becomes its real form: ops on pairs, between a `view_as_real` and a `view_as_complex`. The
views of neighbouring ops then cancel. Cancelling builds no ops, so no op collects the origins of the ops before it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tracemark.errors import ConversionError
from tracemark.ir import Builder, Graph, Module, Op, Rewriter, Rules, TensorType, Value
from tracemark.ir.constants import Constant, Recipe
from tracemark.ir.formulas.terms import Term, where
from tracemark.ir.graph import User
from tracemark.ir.matching import producer, uniform_number
from tracemark.ir.ops.complex_numbers import ViewAsReal, as_pairs, as_parts, from_pairs, from_parts
from tracemark.ir.ops.products import Linear
from tracemark.passes.cleanup import remove_dead_code

_REAL_FORM_RULES = Rules()
_CANCELLATIONS = Rules()

_ON_PAIRS = (
    *("reshape", "expand", "transpose", "concat", "slice", "flip", "gather", "gather_nd", "scatter_nd"),
    *("add", "sub", "neg", "reduce_sum", "reduce_mean", "cumsum"),
)
_ON_EACH_PART = ("where", "pad", "border_pad", "gather_elements", "scatter_elements")


def remove_complex(module: Module, rewriter: Rewriter) -> None:
    """Replace every complex tensor with pairs, inputs, outputs and states included.

    Before:
        y = transpose(z, perm=[1, 0])  # z is complex64[2, 3]
    After:
        y = transpose(z, perm=[1, 0, 2])  # z is float32[2, 3, 2]
    """
    if not any(map(_has_complex, module.graphs())):
        return
    # An op that has no real form is no reason to refuse a model that never uses its result.
    remove_dead_code(module, rewriter)
    for name, initial in module.states.items():
        module.states[name] = _paired_constant(initial) if initial.type.dtype.is_complex else initial
    for entry in module.entry_points.values():
        _pair_graph_edges(Builder(entry.graph, (entry.outputs[0].origin,)))
        for op in entry.graph.walk():
            if op.regions:
                _pair_control_flow_edges(op)
        rewriter.apply(_REAL_FORM_RULES, entry.graph)
        rewriter.apply(_CANCELLATIONS, entry.graph)
    remove_dead_code(module, rewriter)


def _has_complex(graph: Graph) -> bool:
    return any(one.dtype.is_complex for one in graph.arguments) or any(
        result.dtype.is_complex for op in graph.walk() for result in op.results
    )


def _pair_graph_edges(b: Builder) -> None:
    _receive_pairs(Builder(b.graph, b.origins, before=b.graph.first), *b.graph.arguments)
    _send_pairs(b, b.graph.end)


def _pair_control_flow_edges(op: Op) -> None:
    """Make a branch or a loop take and give pairs. It is changed in place, so that its ops keep their own origins."""
    assert op.graph is not None
    for region in op.regions:
        _pair_graph_edges(Builder(region, op.origins))
    _send_pairs(Builder(op.graph, op.origins, before=op), op)
    _receive_pairs(Builder(op.graph, op.origins, before=op.next), *op.results)
    op.attributes = {name: _paired_types(value) for name, value in op.attributes.items()}


def _send_pairs(b: Builder, user: User) -> None:
    user.set_operands([as_pairs(b, one) if one.dtype.is_complex else one for one in user.operands])


def _receive_pairs(b: Builder, *values: Value) -> None:
    for value in values:
        if value.dtype.is_complex:
            readers = list(value.users)
            value.type = ViewAsReal.infer(value.type)
            view = from_pairs(b, value)
            for reader in readers:
                reader.replace_operand(value, view)


def _paired_types(attribute: Any) -> Any:
    if isinstance(attribute, tuple):
        return tuple(map(_paired_types, attribute))
    is_complex_type = isinstance(attribute, TensorType) and attribute.dtype.is_complex
    return ViewAsReal.infer(attribute) if is_complex_type else attribute


def _paired_constant(constant: Constant) -> Constant:
    return Recipe(ViewAsReal.infer(constant.type), "as pairs", ViewAsReal.evaluate, (constant,))


@_REAL_FORM_RULES.on()
def use_real_form(b: Builder, op: Op) -> Value | None:
    is_view = op.kind in ("view_as_real", "view_as_complex")
    if is_view or not any(one.dtype.is_complex for one in (*op.operands, *op.results)):
        return None
    if op.kind not in _REAL_FORMS or op.attributes.get("reduction", "none") not in ("none", "add"):
        raise ConversionError(
            f"{op.origins[-1]}: it needs {op.kind} of complex tensors, which has no real form; "
            "compute with the real and imaginary parts instead"
        )
    return _REAL_FORMS[op.kind](b, *op.operands, **op.attributes)


def _constant(b: Builder, *, value: Constant) -> Value:
    return from_pairs(b, b.constant(_paired_constant(value)))


def _on_pairs(kind: str, b: Builder, *operands: Value, **attributes: Any) -> Value:
    """Build an op on the pairs, for one that treats both parts alike and takes their axis as just one more."""
    if "shape" in attributes:
        attributes["shape"] += (2,)
    if "perm" in attributes:
        attributes["perm"] += (operands[0].rank,)
    paired = [as_pairs(b, one) if one.dtype.is_complex else one for one in operands]
    return from_pairs(b, b.build(kind, *paired, **attributes).result)


def _on_each_part(kind: str, b: Builder, *operands: Value, **attributes: Any) -> Value:
    """Build an op once for each part, for one that treats both alike but has no room for another axis."""
    halves = zip(*(as_parts(b, one) if one.dtype.is_complex else (one, one) for one in operands), strict=True)
    return from_parts(b, *(b.build(kind, *half, **attributes).result for half in halves))


def _cast(b: Builder, x: Value, *, dtype: torch.dtype) -> Value:
    if not x.dtype.is_complex:
        return from_parts(b, b.cast(x, dtype.to_real()), b.tensor(0, dtype.to_real()))
    if dtype.is_complex:
        return from_pairs(b, b.cast(as_pairs(b, x), dtype.to_real()))
    real, imaginary = (b.cast(part, dtype) for part in as_parts(b, x))
    return b.build("logical_or", real, imaginary).result if dtype == torch.bool else real


def _equal(b: Builder, z: Value, w: Value) -> Value:
    return b.build("logical_and", *map(b.equal, as_parts(b, z), as_parts(b, w))).result


def _product(kind: str, b: Builder, z: Value, w: Value) -> Value:
    (x, y), (u, v), times = as_parts(b, z), as_parts(b, w), getattr(b, kind)
    return from_parts(b, b.sub(times(x, u), times(y, v)), b.add(times(x, v), times(y, u)))


def _quotient(b: Builder, z: Value, w: Value) -> Value:
    """Divide by Smith's method, which scales by the divisor's larger part so that its square cannot overflow."""
    x, y, u, v = (Term(b, part) for part in (*as_parts(b, z), *as_parts(b, w)))
    is_steep = abs(u) < abs(v)
    # A divisor of zero leaves each part divided by zero.
    across, up = where(is_steep, u / v, 1), where(is_steep, 1, where(v.equal(0), 0, v / u))
    norm = u * across + v * up
    return from_parts(b, ((x * across + y * up) / norm).value, ((y * across - x * up) / norm).value)


_REAL_FORMS: dict[str, Callable[..., Value]] = {
    **{kind: partial(_on_pairs, kind) for kind in _ON_PAIRS},
    **{kind: partial(_on_each_part, kind) for kind in _ON_EACH_PART},
    "constant": _constant,
    "cast": _cast,
    "equal": _equal,
    "mul": partial(_product, "mul"),
    "matmul": partial(_product, "matmul"),
    "div": _quotient,
    "linear": Linear.decompose,
}


@_CANCELLATIONS.on("view_as_real")
def cancel_views(b: Builder, op: Op) -> Value | None:
    """`view_as_real(view_as_complex(x)) -> x`."""
    inner = producer(op.operands[0], "view_as_complex")
    return inner.operands[0] if inner else None


@_CANCELLATIONS.on("gather")
def take_part_before_pairing(b: Builder, op: Op) -> Value | None:
    """`stack([x, y], -1)[..., 0] -> x`, so that the parts are not interleaved between two steps of arithmetic."""
    pairs, index = op.operands
    joined, position = producer(pairs, "concat"), uniform_number(index)
    if not joined or index.rank or not isinstance(position, int) or not joined["axis"] == op["axis"] == pairs.rank - 1:
        return None
    if [one.shape[-1] for one in joined.operands] != [1, 1] or position not in (0, 1):
        return None
    part = producer(joined.operands[position], "reshape")
    return part.operands[0] if part and part.operands[0].type == op.result.type else None
