"""Follows arithmetic on *symbolic numbers*, which stand for dynamic sizes and for values read from tensors.

torch describes each by a sympy expression, which is simplified and so neither rounds as the model's Python does nor has
a source line. So a number that the model computes also gets a *recipe*, and becomes nodes only if an operator takes it.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any
from unittest import mock

import sympy
import torch

from tracemark.converter.capture.tracing.assumptions import Assumptions
from tracemark.converter.capture.tracing.layouts import SYMBOLIC
from tracemark.converter.fx.torch_private import METHOD_TO_OPERATOR, SymNode, free_unbacked_symbols, wrap_node

_METHODS: dict[str, Any] = {
    f"_{name}_" if name in ("and", "or") else f"_{name}": function
    for name, function in METHOD_TO_OPERATOR.items()
    if name != "is_integer"
}
"""The methods of a `SymNode` that compute, each with the function that a graph calls for it."""

_BY_NAMES: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow PowByNatural FloatPow": operator.pow,
    "Abs": abs,
    "FloorDiv CleanDiv": operator.floordiv,
    "Mod PythonMod": operator.mod,
    "IntTrueDiv FloatTrueDiv": operator.truediv,
    "Min": torch.sym_min,
    "Max": torch.sym_max,
    "ToFloat": torch.sym_float,
    "OpaqueUnaryFn_sqrt": torch.sym_sqrt,
    "TruncToInt": math.trunc,
    "FloorToInt floor": math.floor,
    "CeilToInt ceiling": math.ceil,
    "RoundToInt": round,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "Not": torch.sym_not,
    "And BitwiseFn_bitwise_and": operator.and_,
    "Or BitwiseFn_bitwise_or": operator.or_,
}
_FUNCTIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
"""The function that computes each kind of expression."""

_COMPARISONS = frozenset({"_eq", "_ne", "_lt", "_le", "_gt", "_ge"})

_LONGEST_FORMULA = 14
"""The most operations and operands in a rounded number that keeps its expression."""
_LONGEST_FORMULA_OF_DATA = 8
"""The same if it depends on the data, in which case its expression settles little."""


@dataclass(frozen=True, slots=True)
class Recipe:
    """The call that gave a number, with the `meta` of the node that it would be."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    meta: dict[str, Any]


def recipe_of(number: Any) -> Recipe | None:
    return getattr(number.node, "recipe", None)


def with_recipe(node: SymNode, recipe: Recipe | None) -> Any:
    """Return a copy of one of torch's nodes for a number, which has another recipe."""
    copy = object.__new__(SymNode)
    vars(copy).update(vars(node), recipe=recipe)
    return copy


def as_scalar(number: Any, dtype: torch.dtype | None) -> torch.Tensor:
    """Return a plain or symbolic number, or a tensor of one element, as a tensor of no axes."""
    if isinstance(number, torch.Tensor):
        return number.reshape(()).to(dtype)
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")


def is_from_data(number: Any) -> bool:
    """Return whether a number depends on a tensor's data, so that the example's sizes do not give its value."""
    return isinstance(number, SYMBOLIC) and bool(free_unbacked_symbols(number.node.expr))


def settled(number: Any) -> Any:
    """Return a plain number for a symbolic one that has turned out to be a constant, and anything else as it is."""
    if isinstance(number, SYMBOLIC) and not number.node.expr.free_symbols:
        return number.node.pytype(number.node.expr)
    return number


def evaluated(expression: sympy.Basic, number_of: Callable[[sympy.Basic], Any]) -> Any:
    """Compute one of torch's expressions with Python's operators. `number_of` gives a part's number, if it has one."""
    if not expression.free_symbols:
        kind = bool if expression.is_Boolean else int if expression.is_Integer else float
        return kind(expression)
    if (number := number_of(expression)) is not None:
        return number
    if isinstance(expression, sympy.Piecewise):
        (first, test), *others = expression.args
        return torch.sym_ite(*(evaluated(one, number_of) for one in (test, first, sympy.Piecewise(*others))))
    function, parts = _FUNCTIONS[type(expression).__name__], [evaluated(one, number_of) for one in expression.args]
    return reduce(function, parts) if len(parts) > 1 else function(*parts)


def indicator(truth: torch.SymBool) -> Any:
    """Return 1 if a comparison holds and 0 if not, as arithmetic that guards and shapes can contain, or else None."""
    recipe = recipe_of(truth)
    if recipe and recipe.function is torch.sym_not:
        return None if (opposite := indicator(*recipe.operands)) is None else 1 - opposite
    if not recipe or not all(isinstance(one, int | float | torch.SymInt | torch.SymFloat) for one in recipe.operands):
        return None

    def less(left: Any, right: Any) -> Any:
        return torch.sym_min(torch.sym_max(math.ceil(right - left), 0), 1)

    by_relation: dict[object, Callable[[Any, Any], Any]] = {
        operator.lt: less,
        operator.gt: lambda left, right: less(right, left),
        operator.le: lambda left, right: 1 - less(right, left),
        operator.ge: lambda left, right: 1 - less(left, right),
        operator.ne: lambda left, right: less(left, right) + less(right, left),
        operator.eq: lambda left, right: 1 - less(left, right) - less(right, left),
    }
    return by_relation[recipe.function](*recipe.operands) if recipe.function in by_relation else None


def _may_be_nan(nodes: Sequence[SymNode]) -> bool:
    """Return whether a comparison has to be left to tensors, since sympy takes every float to be finite."""
    return any(one.pytype is float and free_unbacked_symbols(one.expr) for one in nodes)


def _is_long(expression: sympy.Basic) -> bool:
    longest = _LONGEST_FORMULA_OF_DATA if free_unbacked_symbols(expression) else _LONGEST_FORMULA
    return sum(1 for _ in sympy.preorder_traversal(expression)) > longest


@contextmanager
def following_arithmetic(
    shape_env: Assumptions, locate: Callable[[], dict[str, Any] | None], abbreviate: Callable[[Any], Any]
) -> Iterator[None]:
    """Give a recipe to each number for which `locate` gives a `meta`, and remember all results, as sympy is slow.

    An int that is rounded from a long formula is replaced by the symbol that `abbreviate` gives for it. Otherwise each
    size that follows from it would repeat the formula, which torch reasons about at every operator.

    This changes torch for the whole process, so only one thread at a time may be inside.
    """

    def followed(name: str, compute: Callable[..., SymNode]) -> Callable[..., SymNode]:
        def method(*operands: Any) -> Any:
            if operands[0].shape_env is not shape_env:
                return compute(*operands)
            if name in _COMPARISONS and _may_be_nan(operands) and locate() is not None:
                tensors = (as_scalar(wrap_node(one), torch.float64) for one in operands)
                return _METHODS[name](*tensors).item().node
            key = name, *[(one.expr, one.pytype) if type(one) is SymNode else one for one in operands]
            if (result := shape_env.arithmetic.get(key)) is None:
                result = shape_env.arithmetic[key] = compute(*operands)
            if name == "_pos":
                return operands[0]
            if (meta := locate()) is None:
                return result
            given = tuple(wrap_node(one) if type(one) is SymNode else one for one in operands if one is not None)
            result = with_recipe(result, Recipe(_METHODS[name], given, meta))
            is_rounded = operands[0].pytype is float and result.pytype is int
            return abbreviate(wrap_node(result)).node if is_rounded and _is_long(result.expr) else result

        return method

    with ExitStack() as stack:
        for name in _METHODS:
            stack.enter_context(mock.patch.object(SymNode, name, followed(name, getattr(SymNode, name))))
        yield
