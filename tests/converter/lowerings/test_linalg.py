import pytest
import torch
from torch import linalg

from tests.helpers.parity import arrays, assert_matches, assert_program_matches, convert, export
from tracemark import Converter
from tracemark.errors import ConversionError, ExecutionError
from tracemark.runtime import Model

EXACT = {"rtol": 1e-9, "atol": 1e-10}


def matrices(*shape):
    return torch.randn(shape, dtype=torch.float64)


def systems():
    return [(matrices(batch, n, n), matrices(n, 2)) for batch, n in ((2, 4), (1, 1), (3, 9))]


def test_lu():
    def solutions(a, rhs):
        packed, pivots = linalg.lu_factor(a)
        return (
            *(packed, pivots, linalg.lu(a), linalg.inv(a), linalg.solve(a, rhs[None]), linalg.solve(a, rhs[:, 0])),
            *(linalg.det(a), linalg.slogdet(a), torch.logdet(a)),
            *(linalg.lu_solve(packed, pivots, rhs.T, left=False, adjoint=adjoint) for adjoint in (False, True)),
        )

    assert_matches(solutions, *systems(), dynamic=[(0, 1, 2), (0,)], **EXACT)


def test_cholesky_and_triangles_read_only_their_half():
    def solutions(a, rhs):
        gram = a @ a.mT + a.new_ones(a.shape[-1]).diag()
        junk = torch.full_like(a, torch.nan).triu(1)
        lower = linalg.cholesky(gram + junk)
        return (
            *(lower, linalg.cholesky_ex(gram + junk.mT, upper=True), torch.cholesky_inverse(lower)),
            torch.cholesky_solve(rhs, lower.mT, upper=True),
            linalg.solve_triangular(lower + junk, rhs.T, upper=False, left=False),
            linalg.solve_triangular(a, rhs, upper=True, unitriangular=True),
        )

    assert_matches(solutions, *systems(), dynamic=[(0, 1, 2), (0,)], **EXACT)


def test_ldl_with_blocks_of_two():
    def solutions(a, rhs):
        packed, pivots = linalg.ldl_factor(a)
        return packed, pivots, linalg.ldl_solve(packed, pivots, rhs)

    hollow = matrices(8, 7, 7) * (1 - torch.eye(7))
    trials = (hollow, matrices(7, 2)), (matrices(8, 7, 7), matrices(7, 2))
    assert (linalg.ldl_factor(hollow).pivots < 0).any()
    assert_matches(solutions, *trials, **EXACT)


@pytest.mark.parametrize("shape", [(2, 5, 3), (3, 4), (2, 0, 3)])
def test_rectangular_factorisations(shape):
    def factors(a):
        return linalg.qr(a), linalg.qr(a, "complete"), torch.geqrf(a), linalg.lu(a), linalg.svdvals(a), linalg.pinv(a)

    assert_matches(factors, (matrices(*shape),), (matrices(*shape).triu(),), **EXACT)


def test_spectra():
    def measures(a, rhs):
        low_rank = rhs @ rhs.T
        return (
            *(linalg.svdvals(a), linalg.eigvalsh(a), linalg.eigvalsh(a, "U"), linalg.matrix_exp(a * 3)),
            *(linalg.pinv(low_rank), linalg.matrix_rank(low_rank), linalg.pinv(a, atol=0.5, hermitian=True)),
        )

    repeated = torch.eye(4, dtype=torch.float64).flip(0).expand(2, 4, 4), matrices(4, 2) * 0
    assert_matches(measures, *systems(), repeated, dynamic=[(0, 1, 2), (0,)], **EXACT)


@pytest.mark.skipif(not hasattr(linalg, "polar"), reason="new in torch 2.14")
def test_polar_factors_and_square_roots():
    def factors(a):
        gram = a.mT @ a
        return linalg.polar(a), linalg.matrix_sqrth(gram + gram.triu(1)), linalg.polar(a * 0)[1]

    trials = [(matrices(*shape),) for shape in ((2, 6, 3), (3, 7, 5), (2, 4, 4))]
    assert_matches(factors, *trials, dynamic=[(0, 1, 2)], **EXACT)


@pytest.mark.skipif(not hasattr(linalg, "polar"), reason="new in torch 2.14")
def test_a_singular_matrix_has_no_orthogonal_polar_factor(tmp_path):
    convert(linalg.polar, (torch.eye(3),)).save_asset(tmp_path / "m.tmk")
    with pytest.raises(ExecutionError, match="no unique orthogonal polar factor"):
        Model.open(tmp_path / "m.tmk").run(torch.ones(3, 3))


def test_extreme_magnitudes():
    a = torch.randn(4, 4)
    assert_matches(lambda a: (linalg.svdvals(a), linalg.qr(a), linalg.inv(a)), (a * 1e25,), (a * 1e-25,), atol=0)


def test_failures_are_reported():
    singular = torch.tensor([[[1.0, 2, 0], [2, 4, 0], [0, 0, 1]], [[0, 1, 1], [0, 2, 1], [0, 4, 4]]])

    def reports(a):
        infos = linalg.inv_ex(a).info, linalg.cholesky_ex(a).info, linalg.solve_ex(a, a).info
        return linalg.lu_factor_ex(a), linalg.det(a), linalg.slogdet(a), infos

    assert_matches(reports, (singular,))


def test_a_program_that_torch_has_decomposed():
    def compute(a):
        spectrum = torch.fft.rfft2(a)
        products = torch.nn.functional.bilinear(a[0], a[1], a)
        return linalg.inv(a), linalg.det(a), linalg.eigvalsh(a), torch.fft.irfft2(spectrum * 1j), products

    trial = (matrices(2, 4, 4),)
    program = Converter().add_exported_program(export(compute, trial).run_decompositions()).convert()
    assert_program_matches(program, compute, [trial], **EXACT)


def test_a_singular_matrix_fails_the_run(tmp_path):
    convert(linalg.inv, (torch.eye(2),)).save_asset(tmp_path / "model.tmk")
    with pytest.raises(ExecutionError, match="singular"):
        Model.open(tmp_path / "model.tmk").run(*arrays(torch.ones(2, 2)))


def test_vectors_that_nothing_reads_are_no_obstacle():
    def values(a):
        return linalg.svd(a).S, torch.svd(a).S, torch.svd(a, compute_uv=False), linalg.eigh(a.T @ a).eigenvalues

    assert_matches(values, (matrices(4, 3),), **EXACT)


@pytest.mark.parametrize("function", [linalg.svd, torch.svd, linalg.eigh, linalg.eigvals])
def test_results_that_are_not_unique_are_refused(function):
    with pytest.raises(ConversionError, match="would not match"):
        convert(function, (torch.eye(2),))


def test_matrix_exp_in_float32():
    trials = [(torch.randn(batch, n, n),) for batch, n in ((2, 4), (1, 1), (0, 3), (3, 7))]
    assert_matches(lambda a: (a.matrix_exp(), linalg.matrix_exp(a - a.mT)), *trials, dynamic=[(0, 1, 2)])
