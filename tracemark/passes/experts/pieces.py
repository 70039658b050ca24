"""Follows one expert's share of a tensor back through the ops that compute it.

Experts may be separate layers or one stacked weight, and their axis may be anywhere, or merged with another. So a
tensor is seen through a *layout*, which lists the factors of its flat index. Without the expert's factor, what is left
is a matrix, with a row for each token in the same order in every tensor.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import accumulate, groupby
from typing import TypeAlias

from tracemark.ir import Builder, Dim, Op, Shape, Value, dims
from tracemark.ir.lanes import shares_rounding

_KEEPING_FINITE = (
    *("add", "sub", "mul", "neg", "maximum", "minimum", "where", "clip", "cast"),
    *("relu", "leaky_relu", "elu", "gelu", "sigmoid", "hard_sigmoid", "softplus", "tanh", "erf"),
)
"""The elementwise kinds that give finite results for finite operands, short of an overflow."""
_LAYERS = ("linear", "quantized_linear", "nibble_linear")
_NORMS = ("layer_norm", "rms_norm")


class Role(Enum):
    TOKEN = auto()
    EXPERT = auto()
    FEATURE = auto()
    INPUT = auto()
    """The inputs of a weight, whose outputs are the features."""


@dataclass(frozen=True, slots=True)
class Factor:
    role: Role
    size: Dim
    is_stored: bool = True
    """False if the tensor is broadcast along it."""


Layout: TypeAlias = tuple[Factor, ...]


@dataclass(frozen=True, slots=True)
class Piece:
    """What one expert reads or makes of a tensor."""

    value: Value
    layout: Layout

    @staticmethod
    def of(value: Value, expert_axis: int | None = None, feature_axis: int = -1) -> "Piece":
        roles = {feature_axis % value.rank: Role.FEATURE, expert_axis: Role.EXPERT}
        factors = (Factor(roles.get(axis, Role.TOKEN), size) for axis, size in enumerate(value.shape))
        return Piece(value, tuple(one for one in factors if one.size != 1))

    def size(self, role: Role) -> Dim:
        return dims.product(one.size for one in self.layout if one.role is role)

    def varies_by(self, role: Role) -> bool:
        return any(one.role is role and one.is_stored for one in self.layout)

    def as_matrix(self, b: Builder, expert: int) -> Value:
        """Build the piece from its whole tensor. It has a single row or column if it is the same in all of them."""
        matrix = b.reshape(self.value, [one.size if one.is_stored else 1 for one in self.layout])
        whole = [one.size if self.varies_by(one.role) else 1 for one in self.layout]
        if Role.EXPERT in (roles := [one.role for one in self.layout]):
            axis = roles.index(Role.EXPERT)
            matrix = b.select(matrix, axis, expert if whole.pop(axis) != 1 else 0)
        sides = [role for role in dict.fromkeys(roles) if role is not Role.EXPERT]
        sides = sides if Role.INPUT in sides else [Role.TOKEN, Role.FEATURE]
        return b.reshape(b.expand(matrix, whole), [self.size(role) if self.varies_by(role) else 1 for role in sides])


def sources_of(piece: Piece, expert: int) -> list[Piece] | None:
    """Return the pieces from which `computed` builds this one, or None if it takes its whole tensor to do so."""
    op, layout = piece.value.op, tuple(one for one in piece.layout if one.is_stored or one.role is not Role.EXPERT)
    if op is None or len(op.results) != 1 or not all(one.is_stored for one in layout):
        return None
    if op.kind == "reshape":
        return [Piece(op.operands[0], layout)]
    if op.kind in (*_KEEPING_FINITE, "expand"):
        found = [broadcast_from(one, op.result.shape, layout) for one in op.operands]
        return list(filter(None, found)) if all(found) else None
    if op.kind in ("transpose", "concat"):
        if (axes := _grouped(layout, op.result.shape)) is None:
            return None
        return _before_transposing(op, axes) if op.kind == "transpose" else _before_stacking(op, axes, expert)
    is_layer = op.kind in (*_LAYERS, *_NORMS, "matmul") and not shares_rounding(op)
    return _along_features(op, layout) if is_layer or op.kind == "slice" else None


def computed(piece: Piece, sources: Sequence[Value], b: Builder) -> Value:
    """Build a piece as a matrix, given the matrices of its sources."""
    op = piece.value.op
    assert op is not None
    if op.kind in ("reshape", "transpose", "concat", "expand"):
        return b.expand(sources[0], (sources[0].shape[0], piece.size(Role.FEATURE)))
    if op.kind == "slice":
        return b.build("slice", *sources, **{**op.attributes, "axis": 1}).result
    if op.kind == "linear" and len(sources) == 3:
        return b.build("linear", *sources[:2], b.flatten(sources[2])).result
    return b.build(op.kind, *sources, *op.operands[len(sources) :], **op.attributes).result


def broadcast_from(operand: Value, shape: Shape, layout: Layout, seen_as: Shape | None = None) -> Piece | None:
    """Return the piece of an operand that is broadcast to a shape with this layout, after any reshape to `seen_as`."""
    own = (1,) * (len(shape) - operand.rank) + (seen_as or operand.shape)
    axes = [(size, mine != 1) for size, mine in zip(shape, own, strict=True) if size != 1]
    runs = [(dims.product(size for size, _ in run), is_own) for is_own, run in groupby(axes, lambda axis: axis[1])]
    if (groups := _grouped(layout, [size for size, _ in runs])) is None:
        return None
    marked = (replace(one, is_stored=is_own) for group, (_, is_own) in zip(groups, runs, strict=True) for one in group)
    return Piece(operand, tuple(marked))


def _grouped(layout: Layout, sizes: Sequence[Dim]) -> list[Layout] | None:
    """Split a layout into runs of factors whose products are these sizes, if no factor lies across two of them."""
    groups = []
    for size in sizes:
        if size not in (products := list(accumulate((one.size for one in layout), operator.mul, initial=1))):
            return None
        groups.append(layout[: products.index(size)])
        layout = layout[products.index(size) :]
    return None if layout else groups


def _before_transposing(op: Op, axes: Sequence[Layout]) -> list[Piece] | None:
    """Follow a transpose that moves only the expert's axis."""
    moved = [source for source, group in zip(op["perm"], axes, strict=True) if _without_experts(group)]
    layout = tuple(one for source in range(len(axes)) for one in axes[op["perm"].index(source)])
    return [Piece(op.operands[0], layout)] if moved == sorted(moved) else None


def _before_stacking(op: Op, axes: Sequence[Layout], expert: int) -> list[Piece] | None:
    """Follow a concatenation that has one part for each expert."""
    is_stack = axes[op["axis"]][:1] == (Factor(Role.EXPERT, len(op.operands)),)
    if not is_stack or len({one.shape for one in op.operands}) > 1:
        return None
    return [Piece(op.operands[expert], _without_experts(sum(axes, ())))]


def _along_features(op: Op, layout: Layout) -> list[Piece] | None:
    """Follow an op that makes each row of its last axis from that row of its first operand."""
    (x, *others), shape = op.operands, op.result.shape
    if (op.kind == "slice" and op["axis"] != x.rank - 1) or (op.kind in _NORMS and others[0].rank != 1):
        return None
    rows, columns = _grouped(layout, (dims.product(shape[:-1]), shape[-1])) or ((), ())
    has_rows = _roles(rows) <= {Role.TOKEN, Role.EXPERT} and x.shape[-1] != 1
    if not has_rows or _roles(columns) - {Role.EXPERT} != {Role.FEATURE}:
        return None
    features, inputs = (Factor(Role.FEATURE, x.shape[-1]),), (Factor(Role.INPUT, x.shape[-1]),)
    if op.kind == "matmul" and others[0].rank > 2:
        # A stack of weights, with one for each expert on the axis before the rows.
        weight, experts = others[0], (Factor(Role.EXPERT, shape[-3]),)
        axes = _grouped(rows, (dims.product(shape[:-3]), shape[-3], shape[-2]))
        piece = broadcast_from(x, (*shape[:-1], x.shape[-1]), rows + features)
        is_stack = axes and axes[1] == experts and weight.shape[-3] == shape[-3] == dims.product(weight.shape[:-2])
        return [piece, Piece(weight, experts + inputs + columns)] if piece and is_stack else None
    if op.kind == "matmul":
        return [Piece(x, rows + features), Piece(others[0], inputs + columns)]
    if Role.EXPERT not in _roles(columns):
        return [Piece(x, rows + features)]
    if op.kind != "linear":
        return None
    # One layer has the outputs of all the experts, and its weight has a row for each.
    return [Piece(x, rows + features), Piece(others[0], columns + inputs), *(Piece(one, columns) for one in others[1:])]


def _roles(layout: Layout) -> set[Role]:
    return {one.role for one in layout}


def _without_experts(layout: Layout) -> Layout:
    return tuple(one for one in layout if one.role is not Role.EXPERT)
