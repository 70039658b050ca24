"""Folds constants: small results at once, and work on weights as recipes, which run when the weights are written."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from itertools import takewhile

import torch

from tracemark.errors import ExecutionError
from tracemark.ir import Builder, Module, Op, Rewriter, Rules, Value, dims
from tracemark.ir.attributes import key_of, symbols_in
from tracemark.ir.constants import SMALL_ELEMENTS, Constant, Recipe
from tracemark.ir.interpreter import evaluate

RULES = Rules()

_MOST_BYTES_FROM_NOTHING = 1 << 20
_DEEPEST_RECIPE = 32


@RULES.on()
def fold_small(b: Builder, op: Op) -> Sequence[Value] | None:
    """`op(small constants) -> constant`, where the result is small too."""
    constants = []
    for operand in op.operands:
        if operand.constant is None or _is_weight(operand.constant):
            return None
        constants.append(operand.constant)
    if not _is_foldable(op) or not all(dims.at_most(one.type.numel, SMALL_ELEMENTS) for one in op.results):
        return None
    try:
        tensors = evaluate(op.definition, op.attributes, op.origins, *(constant.tensor() for constant in constants))
    except (RuntimeError, IndexError, ExecutionError):
        # It may be in a branch that never runs. If it does run, it fails there, with its location.
        return None
    return [b.constant(tensor) for tensor in tensors]


@RULES.on()
def fold_empty(b: Builder, op: Op) -> Sequence[Value] | None:
    """`op(...) -> empty constant` where the result has no elements. Runtimes often mishandle such an op."""
    if not op.results or not all(0 in one.shape for one in op.results) or op.binds or op.has_effect:
        return None
    if op.kind == "constant" or (op.kind == "expand" and op.operands[0].constant and 0 in op.operands[0].shape):
        return None

    def nothing(like: Value) -> Value:
        static = [size if isinstance(size, int) else 1 for size in like.shape]
        return b.expand(b.constant(torch.empty(static, dtype=like.dtype, device="cpu")), like.shape)

    return [nothing(one) for one in op.results]


def fold_weights(module: Module, rewriter: Rewriter) -> None:
    """Replace computations on weights with recipes, except where storing the results would take more space.

    All that is computed from a group of weights is folded, or none of it. So a weight that is both an embedding and,
    transposed, a projection stays one tensor, even across entry points.

    Before:
        w = constant(value=weight(float32[50, 40], "w"))
        turned = transpose(w, perm=[1, 0])
    After:
        turned = constant(value=weight(float32[40, 50], "w"))
    """
    known: dict[Value, Constant] = {}
    groups = _WeightGroups()
    for graph in module.graphs():
        for op in graph.walk():
            if op.kind == "constant":
                known[op.result] = groups.add(op["value"], None)
            elif len(op.results) == 1 and all(operand in known for operand in op.operands) and _is_foldable(op):
                recipe = _recipe(op, tuple(known[operand] for operand in op.operands))
                if recipe.depth <= _DEEPEST_RECIPE:
                    known[op.result] = groups.add(recipe, recipe.sources)

    def is_read_at_run_time(value: Value) -> bool:
        return any(not (isinstance(user, Op) and user.results and user.results[0] in known) for user in value.users)

    needed = {value: constant for value, constant in known.items() if is_read_at_run_time(value)}
    worthwhile = groups.no_larger_when_folded(set(needed.values()))
    for value, constant in reversed(needed.items()):
        if value.op and value.op.graph and value.constant is None and constant in worthwhile:
            rewriter.rewrite(value.op, partial(_as_constant, constant))


def folded(value: Value) -> Constant | None:
    """Return the constant that `value` equals, if it is computed from constants alone. Nothing is computed yet."""

    @cache
    def fold(value: Value, depth: int) -> Constant | None:
        op = value.op
        if value.constant or op is None or depth == _DEEPEST_RECIPE or len(op.results) > 1 or not _is_foldable(op):
            return value.constant
        sources = tuple(takewhile(bool, (fold(operand, depth + 1) for operand in op.operands)))
        return _recipe(op, tuple(filter(None, sources))) if len(sources) == len(op.operands) else None

    return fold(value, 0)


def _recipe(op: Op, sources: tuple[Constant, ...]) -> Recipe:
    return Recipe(op.result.type, (op.kind, key_of(op.attributes)), partial(_compute, op), sources)


def _is_weight(constant: Constant) -> bool:
    """Return whether folding the constant could store much data twice, or undo a tie between layers."""
    return not constant.is_small or (bool(constant.name) and constant.type.rank > 1)


def _is_foldable(op: Op) -> bool:
    if op.kind == "constant" or op.regions or not op.definition.is_pure or op.definition.has_effect:
        return False
    if op.definition.unfolded:
        return False
    return not any(symbols_in(tuple(op.attributes.values()))) and all(one.type.is_static for one in op.results)


def _as_constant(constant: Constant, b: Builder, op: Op) -> Value:
    return b.constant(constant)


def _compute(op: Op, *operands: torch.Tensor) -> torch.Tensor:
    try:
        return evaluate(op.definition, op.attributes, op.origins, *operands)[0]
    except (RuntimeError, IndexError) as error:
        raise ExecutionError(f"{op.origins[-1]} fails on the model's own constants: {error}") from error


class _WeightGroups:
    """Union-find over constants: two are in one group when they are computed from a common weight."""

    def __init__(self) -> None:
        self._canonical: dict[Constant, Constant] = {}
        self._parent: dict[Constant, Constant] = {}
        self._weights: list[Constant] = []

    def add(self, constant: Constant, sources: Sequence[Constant] | None) -> Constant:
        """Add a constant, and return the first that equals it. `sources` is None if the graph already holds it."""
        if constant in self._canonical:
            return self._canonical[constant]
        self._canonical[constant] = constant
        roots = [self._root(source) for source in sources or () if source in self._parent]
        for member in (*roots, constant) if roots else ():
            self._parent[member] = roots[0]
        if sources is None and _is_weight(constant):
            self._parent[constant] = constant
            self._weights.append(constant)
        return constant

    def _root(self, constant: Constant) -> Constant:
        while self._parent[constant] is not constant:
            self._parent[constant] = self._parent[self._parent[constant]]  # keeps the paths short
            constant = self._parent[constant]
        return constant

    def no_larger_when_folded(self, needed: set[Constant]) -> set[Constant]:
        spare: defaultdict[Constant, int] = defaultdict(int)
        for weight in self._weights:
            spare[self._root(weight)] += weight.nbytes
        for constant in needed & self._parent.keys():
            spare[self._root(constant)] -= constant.nbytes
        return {
            constant
            for constant in needed
            if (
                spare[self._root(constant)] >= 0
                if constant in self._parent
                else constant.nbytes <= _MOST_BYTES_FROM_NOTHING
            )
        }
