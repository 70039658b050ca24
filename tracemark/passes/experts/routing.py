"""Runs each expert only on the tokens whose gate for it is not zero.

A *gate* is a number for each token and expert that comes from choosing the largest of some scores. Where it is zero, so
is all that it multiplies, unless that is not finite. So a token whose inputs are not finite goes to every expert.
"""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count

import torch

from tracemark.ir import Builder, Dim, Graph, Module, Op, Rewriter, Symbol, Value, dims
from tracemark.ir.ancestry import serving_only
from tracemark.ir.matching import PRODUCTS, uniform_number
from tracemark.ir.ops.control_flow import choose
from tracemark.ir.ops.indexing import scatter_slices
from tracemark.passes.experts.pieces import Piece, Role, broadcast_from, computed, sources_of
from tracemark.passes.folding import folded

_CHOOSING = ("top_k", "argmax", "argmin")
_MARKING = ("scatter_elements", "scatter_nd", "equal", "less", "less_equal")
"""The kinds of op that turn a choice into a mark for every expert."""
_KEEPING_ZERO = ("reshape", "transpose", "expand", "concat", "slice", "cast", "neg", "relu", "gelu", "tanh")
_DEEPEST_SEARCH = 16
_LEAST_WEIGHTS = 1 << 16
"""A smaller expert takes less time than finding its tokens."""


def route_experts(module: Module, rewriter: Rewriter) -> None:
    """Replace each gated expert, or sum of them, with one that gathers its tokens and scatters its results.

    Before:
        hidden = linear(x, w)
        y = mul(hidden, gate)
    After, with the layer in a branch that an expert without tokens skips:
        tokens = nonzero(is_chosen, binds=[chosen])
        hidden = linear(gather(x, tokens, axis=0), w)
        y = scatter_nd(zeros, tokens, mul(hidden, gather(gate, tokens, axis=0)))
    """
    for graph in module.graphs():
        if not any(op.kind in _CHOOSING for op in graph):
            continue
        sizes = _unused_sizes(graph)
        for op in reversed(list(graph)):
            if op.graph and (experts := _experts_of(op)):
                rewriter.recompute(op, [], partial(_mixture, op, experts, sizes, rewriter))


@dataclass(slots=True)
class _Expert:
    """The pieces that give one expert's `terms`, whose product is its share of the mixture."""

    number: int
    terms: Sequence[Piece]
    gate: Piece
    steps: dict[Piece, Sequence[Piece]] = field(default_factory=dict)
    """Each piece after its sources. One that has none is read from a tensor that is computed for all tokens."""

    def add(self, piece: Piece, own: Set[Op]) -> None:
        """Add a piece, with the steps that compute it as far as those are among the ops that nothing else needs."""
        if piece in self.steps:
            return
        op = piece.value.op
        is_own = op in own and piece != self.gate and not folded(piece.value)
        sources = (sources_of(piece, self.number) if is_own else None) or ()
        for source in sources:
            if op and op.kind == "concat" and (part := source.value.op):
                self.add(source, set(serving_only(part)) if len(source.value.users) == 1 else set())
            else:
                # What all the experts read is computed once.
                is_shared = piece.varies_by(Role.EXPERT) and not source.varies_by(Role.EXPERT)
                self.add(source, set() if is_shared else own)
        self.steps[piece] = sources

    def inputs(self) -> list[Piece]:
        return [piece for piece, sources in self.steps.items() if not sources and not folded(piece.value)]

    def is_worth_skipping(self) -> bool:
        """Return whether the expert is large, and certain to give zeros for a gate of zero and finite inputs."""
        weights: Dim = 0
        inputs, constants = self.inputs(), set[Value]()
        for piece, sources in self.steps.items():
            if sources and (op := piece.value.op):
                weights += piece.size(Role.FEATURE) * sources[0].size(Role.FEATURE) * (op.kind in PRODUCTS)
                constants.update(() if op.kind == "concat" else op.operands[len(sources) :])
            elif piece not in inputs:
                constants.add(piece.value)
        has_fixed_weights = not any(one.role is Role.INPUT for piece in inputs for one in piece.layout)
        is_gated = self.gate in inputs and has_fixed_weights
        return is_gated and dims.at_most(_LEAST_WEIGHTS, weights) and all(map(_is_finite_constant, constants))


def _experts_of(op: Op) -> list[_Expert] | None:
    if not (terms := _terms(op)) or not isinstance(experts := terms[0].size(Role.EXPERT), int):
        return None
    found = []
    for number in range(experts):
        if not (gate := next(filter(None, (_gate_of(one, number, _DEEPEST_SEARCH) for one in terms)), None)):
            return None
        found.append(expert := _Expert(number, terms, gate))
        for term in terms:
            expert.add(term, set(serving_only(op)))
        if not expert.is_worth_skipping():
            return None
    return found


def _terms(op: Op) -> list[Piece] | None:
    """Return the pieces whose product, summed over any experts, is the op's result."""
    if len(op.results) != 1 or op.result.dtype != torch.float32 or op.result.rank < 2 or 0 in op.result.shape:
        return None
    if op.kind == "reduce_sum" and len(op["axes"]) == 1:
        (x,), (axis,) = op.operands, op["axes"]
        return [Piece.of(x, axis, -2 if axis == x.rank - 1 else -1)]
    if op.kind == "matmul" and not folded(op.operands[1]):
        return _weighted_sum(op)
    return [Piece.of(op.result)] if op.kind in ("mul", "where", *PRODUCTS) else None


def _weighted_sum(product: Op) -> list[Piece] | None:
    """Read a product as a row of gates times a matrix of results, or as such a matrix times a column of gates."""
    (left, right), shape = product.operands, product.result.shape
    if shape[-2] == 1:
        gates, results = left, Piece.of(right, right.rank - 2)
    else:
        gates, results = right, Piece.of(left, left.rank - 1, -2)
    if 1 not in shape[-2:] or results.value.shape[:-2] != shape[:-2]:
        return None
    gate = broadcast_from(gates, results.value.shape, results.layout, (*gates.shape[:-2], *gates.shape[:-3:-1]))
    return [results, gate] if gate else None


def _gate_of(piece: Piece, expert: int, depth: int) -> Piece | None:
    """Return a gate such that a row of the piece is zero wherever that is."""
    op = piece.value.op
    if not piece.varies_by(Role.FEATURE):
        return piece if _is_chosen(piece.value) else None
    if op is None or not depth or not (sources := sources_of(piece, expert)):
        return None
    is_plain_product = op.kind in PRODUCTS and len(op.operands) == (3 if op.kind == "quantized_linear" else 2)
    is_masked = op.kind == "where" and uniform_number(op.operands[2]) == 0
    zeroing = sources if op.kind == "mul" else sources[: is_plain_product or is_masked or op.kind in _KEEPING_ZERO]
    return next(filter(None, (_gate_of(one, expert, depth - 1) for one in zeroing)), None)


def _is_chosen(gate: Value) -> bool:
    """Return whether the value marks a choice, and so is likely to be mostly zeros. No result depends on the answer."""

    @cache
    def search(value: Value, is_marked: bool, depth: int) -> bool:
        if (op := value.op) is None or op.kind in PRODUCTS or not depth:
            return False
        if op.kind in _CHOOSING and is_marked:
            return True
        return any(search(one, is_marked or op.kind in _MARKING, depth - 1) for one in op.operands)

    return search(gate, False, _DEEPEST_SEARCH)


def _is_finite_constant(value: Value) -> bool:
    constant = folded(value)
    return constant is not None and (value.dtype.itemsize == 1 or bool(constant.tensor().isfinite().all()))


def _mixture(root: Op, experts: Sequence[_Expert], sizes: Iterator[Dim], rewriter: Rewriter, b: Builder) -> Value:
    shares = [_share(b, expert, next(sizes), rewriter) for expert in experts]
    tokens, rows = (b.concat(parts, 0) for parts in zip(*shares, strict=True))
    zeros = b.full((experts[0].terms[0].size(Role.TOKEN), rows.shape[1]), 0.0, rows.dtype)
    return b.reshape(scatter_slices(b, zeros, 0, tokens, rows, "add" if experts[1:] else "none"), root.result.shape)


def _share(b: Builder, expert: _Expert, chosen: Dim, rewriter: Rewriter) -> tuple[Value, Value]:
    """Build the positions of an expert's tokens, and its result for each."""
    whole = {piece: piece.as_matrix(b, expert.number) for piece in expert.inputs()}
    need = b.cast(whole[expert.gate], torch.float32)
    for matrix in (one for piece, one in whole.items() if piece != expert.gate and one.dtype.is_floating_point):
        need = b.add(need, b.cast(b.nan_marks(matrix, axes=(1,)), torch.float32))
    is_needed = b.logical_not(b.equal(b.expand(need, (expert.terms[0].size(Role.TOKEN), 1)), 0.0))
    tokens = b.reshape(b.nonzero(b.flatten(is_needed), binds=(chosen,)), (chosen,))
    shape = chosen, expert.terms[0].size(Role.FEATURE)

    def run(inner: Builder) -> Value:
        made: dict[Piece, Value] = {}
        for piece, sources in expert.steps.items():
            if sources and (op := piece.value.op):
                made[piece] = rewriter.stand_in(op, inner, partial(computed, piece, [made[one] for one in sources]))
            else:
                matrix = whole.get(piece) or piece.as_matrix(inner, expert.number)
                made[piece] = inner.gather(matrix, tokens, axis=0) if piece.varies_by(Role.TOKEN) else matrix
        first, *others = (made[term] for term in expert.terms)
        return inner.expand(inner.mul(first, *others) if others else first, shape)

    has_tokens = b.less(0, b.tensor(chosen, torch.int64))
    return tokens, choose(b, has_tokens, run, lambda inner: inner.full(shape, 0.0, torch.float32))


def _unused_sizes(graph: Graph) -> Iterator[Dim]:
    taken = {size.name for op in graph.walk() for dim in op.dims() for size in dim.symbols}
    taken |= {size.name for one in graph.arguments for dim in one.shape for size in dims.symbols(dim)}
    return (Symbol(name).dim for number in count() if (name := f"chosen{number}") not in taken)
