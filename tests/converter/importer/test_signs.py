import pytest
import torch
import torch.nn.functional as F
from torch import linalg, nn

from tests.helpers.needs import swept_except
from tests.helpers.parity import arrays, assert_matches, convert
from tracemark import ConversionError, ExecutionError
from tracemark.runtime import Model

EXACT = {"rtol": 1e-8, "atol": 1e-9}


def matrices(*shapes):
    return [(torch.randn(shape, dtype=torch.float64),) for shape in shapes]


@pytest.mark.sweep
def test_products_in_which_the_signs_cancel():
    def products(a):
        u, s, vh = linalg.svd(a, full_matrices=False)
        return (
            *(u @ vh, u @ torch.diag_embed(s.sqrt()) @ vh, u @ (s.diag_embed() @ vh), u.abs(), vh.square().sum(-1)),
            *(torch.einsum("bik,bk,bkj->bij", u, (s - 1).relu(), vh), (u[..., :1] * s[:, None, :1]) @ vh[:, :1]),
            u * u[:, :1].sign(),
        )

    trials = matrices((2, 5, 3), (1, 2, 2), (3, 2, 6), (0, 3, 3))
    assert_matches(products, *trials, dynamic=[(0, 1, 2)], **EXACT)


def test_kabsch_however_its_correction_is_written():
    def rotations(a):
        u, _, v = torch.svd(a)
        d = torch.det(v @ u.mT).sign()
        correction = torch.eye(3, dtype=a.dtype).repeat(a.shape[0], 1, 1)
        correction[:, 2, 2] = u.det() * v.det()
        scaled = v.clone()
        scaled[:, :, -1] *= d[:, None]
        joined = torch.stack([v[..., 0], v[..., 1], v[..., 2] * d[:, None]], -1)
        flipped = torch.cat([v[..., :2], -v[..., 2:]], -1)
        chosen = torch.where(d[:, None, None] < 0, flipped, v)
        branched = torch.cond(d[0] < 0, lambda: flipped[0].clone(), lambda: v[0].contiguous().clone())
        return [one @ u.mT for one in (v @ correction, scaled, joined, chosen)], branched @ u[0].T

    # Points in a plane give a matrix of rank 2, whose third vectors have to be made up.
    flat = matrices((4, 3, 3))[0][0] * torch.tensor([1, 1, 0])
    assert_matches(rotations, *matrices((8, 3, 3), (1, 3, 3)), (flat,), (flat.mT,), dynamic=[(0,)], **EXACT)


def test_whitening_and_projections_from_eigenvectors():
    def whiten(x):
        values, vectors = linalg.eigh(x.T @ x)
        top = vectors[:, values.argsort(descending=True)[:2]]
        normal, turned = vectors[:, 0], vectors.flip(-1)[:, :3]
        whitened = x @ vectors @ torch.diag(values.rsqrt()) @ vectors.T
        return whitened, x @ top @ top.T, F.linear(x @ turned, turned), torch.outer(normal, normal), (x @ normal).abs()

    assert_matches(whiten, (torch.randn(30, 4),), (torch.randn(90, 4),), dynamic=[(0,)])


def test_full_matrices_give_their_paired_vectors_and_a_lone_null_vector(tmp_path):
    def fit(a):
        u, s, vh = linalg.svd(a)
        return u[:, :2] @ s[:2].diag() @ vh[:2], vh[-1] / vh[-1, -1]

    program = assert_matches(fit, *matrices((6, 4), (4, 4), (3, 4)), dynamic=[(0,)], **EXACT)
    program.save_asset(tmp_path / "m.tmk")
    with pytest.raises(ExecutionError, match="no more singular vectors"):
        Model.open(tmp_path / "m.tmk").run(*arrays(matrices((2, 4))))


def overwritten(u, vh):
    u = u.clone()
    u[..., 0] = u[..., 1]
    return u @ vh


DEPENDENT = {
    "returned": lambda u, vh: u,
    "the other way round": lambda u, vh: vh @ u,
    "untransposed": lambda u, vh: u @ vh.mT,
    "a dense matrix between": lambda u, vh: u @ (u @ vh) @ vh,
    "a triangular matrix between": lambda u, vh: u @ torch.ones(3, 3).triu() @ vh,
    "other vectors": lambda u, vh: u[..., :2] @ vh[:, 1:],
    "reversed vectors": lambda u, vh: u.flip(-1) @ vh,
    "other matrices": lambda u, vh: u[0] @ vh[1],
    "a sum over the batch": lambda u, vh: u.sum(0) @ vh.sum(0),
    "a sum of vectors": lambda u, vh: u.sum(-1).abs(),
    "an offset": lambda u, vh: (u + 1) @ vh,
    "a rectifier": lambda u, vh: u.relu() @ vh,
    "one determinant": lambda u, vh: u.det(),
    "a comparison": lambda u, vh: torch.where(u > 0, u, 0) @ vh,
    "a size": lambda u, vh: torch.ones((u > 0).nonzero().shape[0]),
    "an overwritten vector": overwritten,
    "a reshape": lambda u, vh: u.reshape(2, 9).reshape(3, 2, 3).sum(0).abs(),
    "another decomposition": lambda u, vh: u @ linalg.svd(u @ vh).Vh,
}


@pytest.mark.parametrize("name", swept_except(DEPENDENT, list(DEPENDENT)[::3]))
def test_a_result_that_depends_on_the_signs_is_refused(name):
    with pytest.raises(ConversionError, match=r"(?s)would not match.*test_signs.py:\d+"):
        convert(lambda a: DEPENDENT[name](*linalg.svd(a)[::2]), (torch.randn(2, 3, 3),))


def test_the_basis_of_a_null_space_is_refused():
    with pytest.raises(ConversionError, match=r"depends on them through aten\.abs"):
        convert(lambda a: linalg.svd(a).U.abs(), (torch.randn(5, 3),))


def test_vectors_that_are_kept_as_state_are_refused():
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.basis = nn.Buffer(torch.eye(3))

        def forward(self, x):
            self.basis.copy_(linalg.eigh(x).eigenvectors)
            return x + 1

    with pytest.raises(ConversionError, match="would not match"):
        convert(Remembering(), (torch.eye(3),))


@pytest.mark.sweep
def test_a_matrix_that_was_taken_for_diagonal_is_checked(tmp_path):
    def mix(a, w):
        u, _, vh = linalg.svd(a)
        return u @ (torch.eye(3) + (w - 5).relu()) @ vh

    a = torch.randn(3, 3)
    assert_matches(mix, (a, torch.eye(3) * 9)).save_asset(tmp_path / "m.tmk")
    with pytest.raises(ExecutionError, match="expected a diagonal matrix"):
        Model.open(tmp_path / "m.tmk").run(*arrays([a, torch.full((3, 3), 9.0)]))
