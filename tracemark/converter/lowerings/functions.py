"""Elementwise functions that have a formula in `ir/formulas/`: elementary, special, rounding and integer ones."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch

from tracemark.converter.importer.lowering import Lowering, LoweringBuilder, lowers
from tracemark.converter.importer.promotion import Argument, as_tensor, float_result_dtype, result_dtype
from tracemark.converter.lowerings.arithmetic import divide
from tracemark.ir import Builder, Value
from tracemark.ir.formulas import arithmetic, bessel, elementary, error_function, gamma, orthogonal
from tracemark.ir.formulas.terms import Term, where
from tracemark.ir.types import is_half

_Formula: TypeAlias = Callable[..., Term]
"""A function of terms. Its lowering puts eager's type promotion around it."""

_ON_FLOATS: dict[_Formula, tuple[str, ...]] = {
    elementary.log1p: ("aten.log1p", "prims.log1p"),
    elementary.expm1: ("aten.expm1", "prims.expm1"),
    elementary.log2: ("aten.log2", "prims.log2"),
    elementary.log10: ("aten.log10", "prims.log10"),
    elementary.exp2: ("aten.exp2", "prims.exp2"),
    elementary.cbrt: ("prims.cbrt",),
    elementary.logaddexp: ("aten.logaddexp",),
    elementary.logaddexp2: ("aten.logaddexp2",),
    elementary.xlogy: ("aten.xlogy",),
    elementary.xlog1py: ("aten.special_xlog1py",),
    elementary.entropy: ("aten.special_entr",),
    elementary.hypot: ("aten.hypot", "prims.hypot"),
    elementary.atan2: ("aten.atan2", "prims.atan2"),
    elementary.sinc: ("aten.sinc",),
    arithmetic.copysign: ("aten.copysign",),
    lambda x: x * (math.pi / 180): ("aten.deg2rad",),
    lambda x: x * (180 / math.pi): ("aten.rad2deg",),
    error_function.erfc: ("aten.erfc", "prims.erfc"),
    error_function.erfcx: ("aten.special_erfcx", "prims.erfcx"),
    error_function.erfinv: ("aten.erfinv", "prims.erf_inv"),
    error_function.log_ndtr: ("aten.special_log_ndtr",),
    error_function.ndtri: ("aten.special_ndtri", "prims.ndtri"),
    gamma.lgamma: ("aten.lgamma", "prims.lgamma"),
    gamma.digamma: ("aten.digamma", "prims.digamma"),
    gamma.zeta: ("aten.special_zeta", "prims.zeta"),
    gamma.lower: ("aten.igamma", "prims.igamma"),
    gamma.upper: ("aten.igammac", "prims.igammac"),
    partial(bessel.first_kind, 0): ("aten.special_bessel_j0", "prims.bessel_j0"),
    partial(bessel.first_kind, 1): ("aten.special_bessel_j1", "prims.bessel_j1"),
    partial(bessel.second_kind, 0): ("aten.special_bessel_y0",),
    partial(bessel.second_kind, 1): ("aten.special_bessel_y1",),
    partial(bessel.modified_first_kind, 0): ("aten.i0", "aten.special_modified_bessel_i0", "prims.bessel_i0"),
    partial(bessel.modified_first_kind, 1): ("aten.special_i1", "aten.special_modified_bessel_i1", "prims.bessel_i1"),
    partial(bessel.scaled_modified_first_kind, 0): ("aten.special_i0e", "prims.bessel_i0e"),
    partial(bessel.scaled_modified_first_kind, 1): ("aten.special_i1e", "prims.bessel_i1e"),
    partial(bessel.modified_second_kind, 0): ("aten.special_modified_bessel_k0",),
    partial(bessel.modified_second_kind, 1): ("aten.special_modified_bessel_k1",),
    partial(bessel.scaled_modified_second_kind, 0): ("aten.special_scaled_modified_bessel_k0",),
    partial(bessel.scaled_modified_second_kind, 1): ("aten.special_scaled_modified_bessel_k1",),
    bessel.spherical_j0: ("aten.special_spherical_bessel_j0", "prims.spherical_bessel_j0"),
    bessel.airy_ai: ("aten.special_airy_ai",),
    orthogonal.hermite_h: ("aten.special_hermite_polynomial_h",),
    orthogonal.hermite_he: ("aten.special_hermite_polynomial_he",),
    orthogonal.laguerre: ("aten.special_laguerre_polynomial_l",),
    orthogonal.legendre: ("aten.special_legendre_polynomial_p",),
}
_ON_NUMBERS: dict[_Formula, tuple[str, ...]] = {
    arithmetic.sign: ("aten.sign", "aten.sgn", "prims.sign"),
    arithmetic.signbit: ("aten.signbit", "prims.signbit"),
    arithmetic.heaviside: ("aten.heaviside",),
    arithmetic.trunc: ("aten.trunc", "prims.trunc"),
    arithmetic.frac: ("aten.frac",),
    arithmetic.fmod: ("aten.fmod", "prims.fmod"),
    arithmetic.remainder: ("aten.remainder", "prims.remainder"),
    arithmetic.shift_left: ("aten.bitwise_left_shift", "aten.__lshift__", "prims.shift_left"),
    arithmetic.shift_right: ("aten.bitwise_right_shift", "aten.__rshift__", "prims.shift_right_arithmetic"),
    arithmetic.gcd: ("aten.gcd", "prims.gcd"),
    arithmetic.lcm: ("aten.lcm",),
}
_UNWIDENED: dict[_Formula, tuple[str, ...]] = {
    arithmetic.is_inf: ("aten.isinf",),
    arithmetic.is_positive_inf: ("aten.isposinf",),
    arithmetic.is_negative_inf: ("aten.isneginf",),
    arithmetic.is_finite: ("aten.isfinite", "prims.isfinite"),
}


def term(b: Builder, argument: Argument, dtype: torch.dtype) -> Term:
    """Return an argument as a term of a formula, in the precision that eager computes a result of `dtype` in."""
    return Term(b, as_tensor(b, argument, dtype)).widened()


def _apply(formula: _Formula, b: LoweringBuilder, arguments: tuple[Argument, ...], dtype: torch.dtype) -> Value:
    result = formula(*(term(b, argument, dtype) for argument in arguments))
    return result.value if result.dtype == torch.bool else result.to(dtype).value


def _on_numbers(formula: _Formula) -> Lowering:
    """Make a lowering from a formula that takes real numbers of any dtype."""
    return lambda b, *arguments: _apply(formula, b, arguments, result_dtype(*arguments))


def _on_unrounded_numbers(formula: _Formula) -> Lowering:
    """Make a lowering as `_on_numbers` does, for an op where eager keeps a number at float32 beside a 16-bit tensor."""

    def lowering(b: LoweringBuilder, *arguments: Argument) -> Value:
        dtype = result_dtype(*arguments)
        return b.cast(_apply(formula, b, arguments, torch.float32 if is_half(dtype) else dtype), dtype)

    return lowering


def on_floats(formula: _Formula) -> Lowering:
    """Make a lowering from a formula that takes floats, to which integer arguments are converted first."""
    return lambda b, *arguments: _apply(formula, b, arguments, float_result_dtype(result_dtype(*arguments)))


def _unwidened(formula: _Formula) -> Lowering:
    """Make a lowering from a formula whose answer depends on the range of its argument's own dtype."""
    return lambda b, x: formula(Term(b, x)).value


for _table, _lowering_of in ((_ON_FLOATS, on_floats), (_ON_NUMBERS, _on_numbers), (_UNWIDENED, _unwidened)):
    for _formula, _targets in _table.items():
        lowers(*_targets)(_lowering_of(_formula))

lowers("aten.lerp")(_on_unrounded_numbers(elementary.lerp))
floor_divide = lowers("aten.floor_divide")(_on_unrounded_numbers(arithmetic.floor_divide))


@lowers("aten.div.Tensor_mode", "aten.div.Scalar_mode")
def divide_and_round(b: LoweringBuilder, x: Argument, y: Argument, *, rounding_mode: str | None) -> Any:
    if rounding_mode is None:
        return divide(b, x, y)
    if rounding_mode == "floor":
        return floor_divide(b, x, y)
    if result_dtype(x, y).is_floating_point:
        return arithmetic.trunc(Term(b, divide(b, x, y))).value
    return _on_numbers(arithmetic.trunc_divide)(b, x, y)


@lowers("aten.round.decimals")
def round_to_decimals(b: LoweringBuilder, x: Value, *, decimals: int) -> Value:
    if not x.dtype.is_floating_point:
        return x
    wide, scale = term(b, x, x.dtype), 10.0 ** abs(decimals)
    return ((wide / scale).round() * scale if decimals < 0 else (wide * scale).round() / scale).to(x.dtype).value


@lowers("aten.logit")
def logit(b: LoweringBuilder, x: Value, eps: float | None) -> Value:
    chance = term(b, x, float_result_dtype(x.dtype))
    if eps is not None and eps >= 0:
        lowest = chance.constant(eps)
        chance = where(chance < lowest, lowest, chance.minimum(1 - lowest))
    return (chance / (1 - chance)).log().to(float_result_dtype(x.dtype)).value


@lowers("aten.nan_to_num")
def nan_to_num(b: LoweringBuilder, x: Value, nan: float | None, posinf: float | None, neginf: float | None) -> Value:
    if not x.dtype.is_floating_point:
        return x
    given, limits = Term(b, x), torch.finfo(x.dtype)
    result = where(given.is_nan(), 0 if nan is None else nan, given)
    result = where(arithmetic.is_positive_inf(given), limits.max if posinf is None else posinf, result)
    return where(arithmetic.is_negative_inf(given), limits.min if neginf is None else neginf, result).value


@lowers("aten.frexp", "prims.frexp")
def frexp(b: LoweringBuilder, x: Value) -> tuple[Value, Value]:
    mantissa, exponent = arithmetic.frexp(term(b, x, x.dtype))
    return mantissa.to(x.dtype).value, exponent.to(torch.int32).value


@lowers("aten.ldexp")
def ldexp(b: LoweringBuilder, x: Value, exponent: Value) -> Any:
    if not x.dtype.is_floating_point or exponent.dtype.is_floating_point:
        return NotImplemented
    wide = term(b, x, x.dtype)
    return arithmetic.ldexp(wide, term(b, exponent, wide.dtype)).to(x.dtype).value


@lowers("aten.nextafter", "prims.nextafter")
def nextafter(b: LoweringBuilder, x: Value, goal: Value) -> Any:
    return on_floats(partial(arithmetic.nextafter, dtype=result_dtype(x, goal)))(b, x, goal)


for _letter, _family in orthogonal.CHEBYSHEV.items():
    lowers(f"aten.special_chebyshev_polynomial_{_letter}")(on_floats(_family))
    lowers(f"aten.special_shifted_chebyshev_polynomial_{_letter}")(on_floats(orthogonal.shifted(_family)))


@lowers("aten.polygamma")
def polygamma(b: LoweringBuilder, order: int, x: Value) -> Any:
    return on_floats(partial(gamma.polygamma, order))(b, x)


@lowers("aten.polygamma_")
def polygamma_in_place(b: LoweringBuilder, x: Value, order: int) -> Any:
    return polygamma(b, order, x)
