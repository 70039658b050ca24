"""Dimensions, each of which is an int or an interned polynomial over named sizes.

The form is canonical, so `a == b` proves two dimensions equal. `a != b` proves nothing; ask `differ`.
"""

from __future__ import annotations

import ast
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, reduce
from typing import TypeAlias
from weakref import WeakValueDictionary

from tracemark.signatures import size_expressions

Bounds: TypeAlias = tuple[float, float]

# A model does the same few sums in every layer, and an interned dimension is quick to look up.
_remembered = lru_cache(maxsize=4096, typed=True)


@dataclass(frozen=True, slots=True)
class Symbol:
    """A named size with its inclusive range. `example` is its value at export, when it had one."""

    name: str
    lower: float = 0
    upper: float = math.inf
    example: int | None = None

    def __str__(self) -> str:
        return self.name

    @property
    def dim(self) -> SymDim:
        return _intern((((self,), 1),))


@dataclass(frozen=True, slots=True)
class Call:
    """An operation that a polynomial cannot express: `//`, `%`, `min` or `max`."""

    function: str
    left: Dim
    right: Dim
    text: str = field(init=False, compare=False)

    def __post_init__(self) -> None:
        if self.function in ("min", "max"):
            text = f"{self.function}({self.left}, {self.right})"
        else:
            left, right = (
                side if str(side).isalnum() or as_atom(side) else f"({side})" for side in (self.left, self.right)
            )
            text = f"({left} {self.function} {right})"
        object.__setattr__(self, "text", text)

    def __str__(self) -> str:
        return self.text

    @property
    def dim(self) -> SymDim:
        return _intern((((self,), 1),))


Atom: TypeAlias = Symbol | Call
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


class SymDim:
    """A symbolic dimension: a sum of products of symbols and calls, highest degree first. Start from `Symbol.dim`."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        found: set[Symbol] = set()
        for monomial, _ in self.terms:
            for atom in monomial:
                found |= {atom} if isinstance(atom, Symbol) else symbols(atom.left) | symbols(atom.right)
        return frozenset(found)

    @cached_property
    def bounds(self) -> Bounds:
        return _polynomial_bounds(self)

    @cached_property
    def example(self) -> int | None:
        values = {symbol: symbol.example for symbol in self.symbols if symbol.example is not None}
        result = substitute(self, values)
        return result if isinstance(result, int) else None

    @cached_property
    def _text(self) -> str:
        text = ""
        for monomial, factor in self.terms:
            factors = [*([abs(factor)] if abs(factor) != 1 or not monomial else []), *monomial]
            text += (" - " if factor < 0 else " + ") + "*".join(map(str, factors))
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    def __repr__(self) -> str:
        return self._text

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} is not known until the model runs")

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return _modulo(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return _modulo(other, self)


Dim: TypeAlias = int | SymDim

_interned: WeakValueDictionary[Terms, SymDim] = WeakValueDictionary()


def _intern(terms: Terms) -> SymDim:
    known = _interned.get(terms)
    return _interned.setdefault(terms, SymDim(terms)) if known is None else known


def _sorted(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=str))


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    total: Counter[Monomial] = Counter()
    for monomial, factor in terms:
        total[monomial] += factor
    kept = sorted(((m, f) for m, f in total.items() if f), key=lambda term: (-len(term[0]), list(map(str, term[0]))))
    return _intern(tuple(kept)) if kept and kept[0][0] else total[()]


@_remembered
def _add(left: SymDim, right: Dim) -> Dim:
    return _collect([*left.terms, *terms_of(right)])


@_remembered
def _multiply(left: SymDim, right: Dim) -> Dim:
    return _collect((_sorted(a + b), m * n) for a, m in left.terms for b, n in terms_of(right))


def terms_of(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, SymDim) else (((), dim),) if dim else ()


def as_atom(dim: Dim) -> Atom | None:
    match terms_of(dim):
        case (((atom,), 1),):
            return atom
    return None


def symbols(dim: Dim) -> frozenset[Symbol]:
    return dim.symbols if isinstance(dim, SymDim) else frozenset()


def bounds(dim: Dim) -> Bounds:
    return dim.bounds if isinstance(dim, SymDim) else (dim, dim)


def example(dim: Dim) -> int | None:
    return dim.example if isinstance(dim, SymDim) else dim


def at_most(a: Dim, b: Dim) -> bool:
    """Return whether `a <= b` is proved for every value of the symbols."""
    return bounds(b - a)[0] >= 0


def differ(a: Dim, b: Dim) -> bool:
    """Return whether `a != b` is proved for every value of the symbols."""
    if a == b:
        return False
    lower, upper = bounds(b - a)
    return lower > 0 or upper < 0


def minimum(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b if at_most(b, a) else Call("min", *_in_order(a, b)).dim


def maximum(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else Call("max", *_in_order(a, b)).dim


def _in_order(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    return (a, b) if str(a) <= str(b) else (b, a)


def ceil_divide(a: Dim, b: Dim) -> Dim:
    """Divide by a positive `b`, rounding up."""
    return (a + b - 1) // b


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


@_remembered
def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Return the quotient of two polynomials, or None if the division leaves a remainder."""
    if divisor == 0:
        return None
    leading, leading_factor = terms_of(divisor)[0]
    quotient: Dim = 0
    while dividend != 0:
        monomial, factor = terms_of(dividend)[0]
        if factor % leading_factor or not Counter(leading) <= Counter(monomial):
            return None
        step = _collect([(_sorted((Counter(monomial) - Counter(leading)).elements()), factor // leading_factor)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _split_multiples(dividend: Dim, divisor: int) -> tuple[Dim, Dim]:
    """Write the dividend as `whole * divisor + rest`."""
    whole = _collect((m, f // divisor) for m, f in terms_of(dividend) if f % divisor == 0 or not m)
    return whole, dividend - whole * divisor


@_remembered
def _floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    if (quotient := exact_quotient(dividend, divisor)) is not None:
        return quotient
    if isinstance(divisor, SymDim):
        return Call("//", dividend, divisor).dim
    if divisor < 0:
        return -dividend // -divisor
    whole, rest = _split_multiples(dividend, divisor)
    if at_most(0, rest) and at_most(rest, divisor - 1):
        return whole
    common = math.gcd(divisor, *(factor for monomial, factor in terms_of(rest) if monomial))
    rest, divisor = _collect((m, f // common) for m, f in terms_of(rest)), divisor // common
    offset = dict(terms_of(rest)).get((), 0)
    match as_atom(rest - offset):
        case Call("//", inner_dividend, int(inner_divisor)):
            # A stack of strided layers comes to one division.
            return whole + (inner_dividend + offset * inner_divisor) // (inner_divisor * divisor)
    return whole + Call("//", rest, divisor).dim


@_remembered
def _modulo(dividend: Dim, divisor: Dim) -> Dim:
    if exact_quotient(dividend, divisor) is not None:
        return 0
    if isinstance(divisor, int) and divisor > 0:
        _, dividend = _split_multiples(dividend, divisor)
    if at_most(0, dividend) and at_most(dividend, divisor - 1):
        return dividend
    return Call("%", dividend, divisor).dim


_FUNCTIONS: Mapping[str, Callable[[Dim, Dim], Dim]] = {
    "//": lambda a, b: a // b,
    "%": lambda a, b: a % b,
    "min": minimum,
    "max": maximum,
}


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """Replace the symbols that `values` has; the result is an int when it has ints for all."""

    def value(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return values.get(atom, atom.dim)
        return _FUNCTIONS[atom.function](substitute(atom.left, values), substitute(atom.right, values))

    if isinstance(dim, int):
        return dim
    return sum((product(map(value, monomial)) * factor for monomial, factor in dim.terms), start=0)


def from_syntax(expression: ast.expr, sizes: Mapping[str, Dim]) -> Dim | None:
    """Turn a parsed size expression into a dimension, or return None if it involves floats or truth values."""
    functions = {"min": lambda *dims: reduce(minimum, dims), "max": lambda *dims: reduce(maximum, dims)}
    if any(
        isinstance(node, ast.Compare | ast.Div | ast.Pow) or isinstance(getattr(node, "value", 0), float)
        for node in ast.walk(expression)
    ):
        return None
    try:
        dim: Dim = size_expressions.formula(expression, functions)(sizes)
    except (TypeError, ValueError, ArithmeticError):
        return None
    return dim


def grows_with_its_sizes(dim: Dim) -> bool:
    """Return whether the dimension never falls when a size rises, as is true of a convolution's output length."""

    def grows(atom: Atom) -> bool:
        if isinstance(atom, Symbol):
            return True
        is_monotone = atom.function in ("min", "max") or (atom.function == "//" and isinstance(atom.right, int))
        return is_monotone and grows_with_its_sizes(atom.left) and grows_with_its_sizes(atom.right)

    return all(factor > 0 and all(map(grows, monomial)) for monomial, factor in terms_of(dim) if monomial)


def solve(dim: Dim) -> tuple[Symbol, int, int] | None:
    """Return `(symbol, scale, offset)` if the dimension is `scale * symbol + offset`."""
    match terms_of(dim):
        case (((Symbol() as symbol,), scale),):
            return symbol, scale, 0
        case (((Symbol() as symbol,), scale), ((), offset)):
            return symbol, scale, offset
    return None


def _multiply_bounds(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _atom_bounds(atom: Atom) -> Bounds:
    if isinstance(atom, Symbol):
        return atom.lower, atom.upper
    (low, high), (other_low, other_high) = bounds(atom.left), bounds(atom.right)
    match atom.function:
        case "min":
            return min(low, other_low), min(high, other_high)
        case "max":
            return max(low, other_low), max(high, other_high)
        case "%" if other_low >= 0:
            return 0, other_high - 1
        case "//" if isinstance(atom.right, int):
            return (low if math.isinf(low) else low // atom.right), (high if math.isinf(high) else high // atom.right)
        case "//" if other_low >= 0:
            return min(low, 0), max(high, 0)
    return -math.inf, math.inf


def _polynomial_bounds(dim: SymDim) -> Bounds:
    lower: float = 0
    upper: float = 0
    for monomial, factor in dim.terms:
        start: Bounds = (factor, factor)
        low, high = reduce(_multiply_bounds, map(_atom_bounds, monomial), start)
        lower, upper = lower + low, upper + high
    if len(dim.terms) > 1:
        for low, high in (_bounds_by_cases(dim), _bounds_from_least(dim)):
            lower, upper = max(lower, low), min(upper, high)
    return lower, upper


def _bounds_from_least(dim: SymDim) -> Bounds:
    """Bound a sum by counting each factor from its least value. Intervals alone miss that `m*n >= m` if `n >= 1`."""
    ranges = {atom: _atom_bounds(atom) for monomial, _ in dim.terms for atom in monomial}
    is_mixed = len({factor > 0 for monomial, factor in dim.terms if monomial}) > 1
    if not is_mixed or len(dim.terms[0][0]) == 1 or not any(low > 0 for low, _ in ranges.values()):
        return -math.inf, math.inf
    counted = {
        atom: Symbol(f"_{index}", 0, high - low).dim + int(low) if low > 0 else Symbol(f"_{index}", low, high).dim
        for index, (atom, (low, high)) in enumerate(ranges.items())
    }
    return bounds(sum((product(map(counted.__getitem__, monomial)) * factor for monomial, factor in dim.terms), 0))


def _bounds_by_cases(dim: SymDim) -> Bounds:
    """Bound a sum by opening up one call. Intervals alone miss that `n - min(n, 8)` or `n - n // 2` is at least 0."""
    for monomial, factor in dim.terms:
        if len(monomial) != 1 or not isinstance(call := monomial[0], Call):
            continue
        rest = dim - call.dim * factor
        if call.function in ("min", "max"):
            (a_low, a_high), (b_low, b_high) = bounds(rest + call.left * factor), bounds(rest + call.right * factor)
            pick = min if (call.function == "min") == (factor > 0) else max
            return pick(a_low, b_low), pick(a_high, b_high)
        if call.function == "//" and isinstance(divisor := call.right, int):
            low, high = bounds(rest * divisor + call.left * factor)
            least, most = sorted((0, factor * (divisor - 1)))
            low, high = low - most, high - least
            return (low if math.isinf(low) else -(-low // divisor)), (high if math.isinf(high) else high // divisor)
    return -math.inf, math.inf
