"""Making complex tensors, taking them apart, and the functions of them that are not plain arithmetic."""

import math
from typing import Any

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.dispatch import lowers_complex
from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.importer.promotion import Argument, float_result_dtype, promoted
from tracemark.ir import Value
from tracemark.ir.formulas.arithmetic import copysign, is_inf
from tracemark.ir.formulas.elementary import atan2, hypot
from tracemark.ir.formulas.terms import Term, where
from tracemark.ir.ops.complex_numbers import as_pairs, as_parts, conjugate_pairs, from_pairs, from_parts

lowers("aten.view_as_real", "aten.view_as_real_copy")(as_pairs)
lowers("aten.view_as_complex", "aten.view_as_complex_copy")(from_pairs)
lowers("aten.complex")(from_parts)
# The IR has no lazy conjugates or negations to resolve.
lowers("aten.resolve_conj", "aten.resolve_neg")(lambda b, x: x)
lowers("aten._neg_view", "aten._neg_view_copy")(lambda b, x: b.neg(x))


@lowers("aten.polar")
def polar(b: LoweringBuilder, magnitude: Value, phase: Value) -> Value:
    return from_parts(b, b.mul(magnitude, b.cos(phase)), b.mul(magnitude, b.sin(phase)))


@lowers("aten.real")
@lowers_complex("prims.real")
def real(b: LoweringBuilder, z: Value) -> Value:
    return as_parts(b, z)[0] if z.dtype.is_complex else z


@lowers("aten.imag")
@lowers_complex("prims.imag")
def imaginary(b: LoweringBuilder, z: Value) -> Value:
    return as_parts(b, z)[1]


@lowers("aten.conj", "aten._conj", "aten._conj_copy", "aten.conj_physical", "aten._conj_physical")
@lowers_complex("prims.conj", "prims.conj_physical")
def conjugate(b: LoweringBuilder, z: Value) -> Value:
    return from_pairs(b, conjugate_pairs(b, as_pairs(b, z))) if z.dtype.is_complex else z


@lowers_complex("aten.mH", "aten.adjoint", "aten.matrix_H")
def adjoint(b: LoweringBuilder, z: Value) -> Value:
    return conjugate(b, b.swap_axes(z, -2, -1) if z.rank else z)


def _terms(b: LoweringBuilder, z: Value) -> list[Term]:
    return [Term(b, part) for part in as_parts(b, z)]


@lowers("aten.angle")
def angle(b: LoweringBuilder, z: Value) -> Value:
    if z.dtype.is_complex:
        return atan2(*reversed(_terms(b, z))).value
    x = Term(b, z).to(float_result_dtype(z.dtype))
    return where(x.is_nan(), x, (x < 0).to(x.dtype) * math.pi).value


@lowers_complex("aten.abs", "prims.abs")
def magnitude(b: LoweringBuilder, z: Value) -> Value:
    return hypot(*_terms(b, z)).value


@lowers_complex("aten.isnan")
def is_nan(b: LoweringBuilder, z: Value) -> Any:
    return b.logical_or(*map(b.is_nan, as_parts(b, z)))


@lowers_complex("aten.reciprocal")
def reciprocal(b: LoweringBuilder, z: Value) -> Any:
    return b.div(1, z)


@lowers_complex("aten.exp")
def exp(b: LoweringBuilder, z: Value) -> Value:
    x, y = _terms(b, z)
    # Without a radius the phase does not matter, and on the real axis an infinite radius has no imaginary part.
    radius, phase = x.exp(), where(x.equal(-math.inf), 0, y)
    return from_parts(b, (radius * phase.cos()).value, where(~y.equal(0), radius * phase.sin(), y).value)


@lowers_complex("aten.log")
def log(b: LoweringBuilder, z: Value) -> Value:
    return from_parts(b, b.log(magnitude(b, z)), angle(b, z))


@lowers_complex("aten.sqrt")
def sqrt(b: LoweringBuilder, z: Value) -> Value:
    # The root's larger part comes from a sum, and the smaller from a quotient, so that nothing cancels.
    x, y = _terms(b, z)
    larger = where(is_inf(y), math.inf, (abs(x) / 2 + hypot(x, y) / 2).sqrt())
    smaller = where(larger.equal(0) | is_inf(y), larger, abs(y) / (2 * larger))
    return from_parts(b, where(x < 0, smaller, larger).value, copysign(where(x < 0, larger, smaller), y).value)


@lowers_complex("aten.pow")
def power(b: LoweringBuilder, base: Argument, exponent: Argument) -> Any:
    z, w = promoted(b, base, exponent)
    if exponent == 0:
        return b.full(z.shape, 1, z.dtype)
    if exponent in (-0.5, -1, -2):
        assert isinstance(exponent, int | float | complex)
        return reciprocal(b, power(b, z, -exponent))
    if exponent in (1, 2, 3):
        square = b.mul(z, z)
        return z if exponent == 1 else square if exponent == 2 else b.mul(square, z)
    if exponent == 0.5:
        return sqrt(b, z)
    return exp(b, b.mul(w, log(b, z)))


lowers_complex("aten.square")(lambda b, z: b.mul(z, z))


@lowers_complex("aten.vdot")
def conjugate_dot(b: LoweringBuilder, z: Value, w: Value) -> Any:
    return b.call(aten.dot.default, conjugate(b, z), w)
