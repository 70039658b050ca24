"""Special functions."""

from functools import partial
from typing import Any

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.formulas import Formula, on_floats
from tracemark.ir import Value
from tracemark.ir.formulas import airy, bessel, error_function, gamma, incomplete_gamma, orthogonal

_FORMULAS: dict[Formula, tuple[str, ...]] = {
    error_function.erfc: ("aten.erfc", "prims.erfc"),
    error_function.erfcx: ("aten.special_erfcx", "prims.erfcx"),
    error_function.erfinv: ("aten.erfinv", "prims.erf_inv"),
    error_function.log_ndtr: ("aten.special_log_ndtr",),
    error_function.ndtri: ("aten.special_ndtri", "prims.ndtri"),
    gamma.lgamma: ("aten.lgamma", "prims.lgamma"),
    gamma.digamma: ("aten.digamma", "prims.digamma"),
    gamma.zeta: ("aten.special_zeta", "prims.zeta"),
    incomplete_gamma.lower: ("aten.igamma", "prims.igamma"),
    incomplete_gamma.upper: ("aten.igammac", "prims.igammac"),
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
    airy.airy_ai: ("aten.special_airy_ai",),
    orthogonal.hermite_h: ("aten.special_hermite_polynomial_h",),
    orthogonal.hermite_he: ("aten.special_hermite_polynomial_he",),
    orthogonal.laguerre: ("aten.special_laguerre_polynomial_l",),
    orthogonal.legendre: ("aten.special_legendre_polynomial_p",),
}

for _formula, _targets in _FORMULAS.items():
    lowers(*_targets)(on_floats(_formula))

for _letter, _family in orthogonal.CHEBYSHEV.items():
    lowers(f"aten.special_chebyshev_polynomial_{_letter}")(on_floats(_family))
    lowers(f"aten.special_shifted_chebyshev_polynomial_{_letter}")(on_floats(orthogonal.shifted(_family)))


@lowers("aten.polygamma")
def polygamma(b: LoweringBuilder, order: int, x: Value) -> Any:
    return on_floats(partial(gamma.polygamma, order))(b, x)


@lowers("aten.polygamma_")
def polygamma_in_place(b: LoweringBuilder, x: Value, order: int) -> Any:
    return polygamma(b, order, x)
