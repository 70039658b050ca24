import pytest
import torch
from torch import special

from tests.helpers.extremes import assert_all_match, every_pair, hard_floats, relative

FLOATS = [torch.float32, torch.float64]


def sweep(dtype, largest=torch.inf):
    return torch.cat([torch.linspace(-11.9, 12.1, 97, dtype=dtype) + 0.013, hard_floats(dtype, largest)])


def near_roots(dtype):
    """Where a function crosses zero, neither eager's result nor ours has relative precision."""
    return {"rtol": 1e-11, "atol": 1e-13} if dtype == torch.float64 else {"rtol": 2e-5, "atol": 2e-6}


@pytest.mark.parametrize("dtype", FLOATS)
def test_error_functions_keep_relative_precision(dtype):
    functions = [torch.erfc, torch.erfinv, special.erfcx, special.ndtri, special.log_ndtr]
    assert_all_match(functions, sweep(dtype), **relative(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_gamma_functions(dtype):
    functions = [torch.lgamma, torch.digamma, lambda x: x.clamp(min=-200).polygamma(3)]
    assert_all_match(functions, sweep(dtype), **near_roots(dtype))


def test_trigamma():
    assert_all_match([lambda x: x.polygamma(1)], sweep(torch.float32, largest=0.5))


@pytest.mark.parametrize("dtype", FLOATS)
def test_bessel_functions(dtype):
    names = (
        "i0 i1e bessel_j0 bessel_j1 bessel_y0 bessel_y1 modified_bessel_k0 scaled_modified_bessel_k1 "
        "spherical_bessel_j0"
    )
    assert_all_match([getattr(special, name) for name in names.split()], sweep(dtype), **near_roots(dtype))


def test_airy():
    assert_all_match([special.airy_ai], sweep(torch.float64, largest=0), **near_roots(torch.float64))


def test_airy_rounds_its_phase_as_eager_does():
    assert_all_match([special.airy_ai], -(torch.arange(4, 300, 7) + 0.125).square(), rtol=1e-4, atol=1e-6)


def test_incomplete_gamma_of_nan():
    assert_all_match([torch.igamma, torch.igammac], *every_pair(torch.tensor([0, 2, torch.inf, torch.nan])))


def test_float64_waves_keep_relative_precision_at_their_roots():
    roots = torch.arange(-9, 200, dtype=torch.float64) * (torch.pi / 2)
    x = torch.cat([roots, roots + 1e-9, hard_floats(torch.float64, largest=1e7)])
    assert_all_match([torch.sin, torch.cos], x, **relative(torch.float64))


def test_functions_that_iterate():
    functions = [torch.igamma, torch.igammac, special.zeta]
    values = hard_floats(torch.float32, largest=1000)
    assert_all_match(functions, *every_pair(values[~values.isnan()]), rtol=2e-4, atol=1e-7)


def test_incomplete_gamma_of_a_large_shape():
    shape = torch.tensor([[1e5], [2e6], [1e12]], dtype=torch.float64).expand(3, 5).flatten()
    x = shape + shape.sqrt() * torch.tensor([-4, -1, 0, 0.5, 3]).repeat(3)
    assert_all_match([torch.igamma, torch.igammac], shape, x, rtol=1e-7, atol=1e-8)


def test_orthogonal_polynomials():
    names = [*(f"chebyshev_polynomial_{kind}" for kind in "tuvw"), "shifted_chebyshev_polynomial_v"]
    names += ["hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"]
    functions = [getattr(special, name) for name in names]
    fixed = [lambda x, n: [special.legendre_polynomial_p(x, degree) for degree in (-1, 0, 1, 5)]]
    values = torch.tensor([-2.5, -1, -0.3, 0, 0.7, 1, 2, 3.5, 9], dtype=torch.float64)
    assert_all_match([*functions, *fixed], *every_pair(values), **near_roots(torch.float64))
