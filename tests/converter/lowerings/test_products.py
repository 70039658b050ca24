import pytest
import torch
import torch.nn.functional as F

from tests.helpers.parity import assert_matches, op_kinds


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_einsum(dtype):
    def contractions(square, wide, gate):
        return (
            *(torch.einsum(equation, square) for equation in ("...ii->...i", "bii", "bij->", "Zba", "b...->...")),
            torch.einsum("nij,nj->ni", square, gate),
            torch.einsum("...ij,...jk", square, wide),
            torch.einsum("bij,jk,lm->kb", square, wide, gate),
            torch.einsum("bij,bkj,kl->bil", square, square, wide),
            torch.einsum("i,jk->kij", gate[0], wide),
            torch.einsum("ij,ik->jk", wide, gate[:, :1]),
        )

    def trial(batch, size):
        return tuple(torch.randn(shape).mul(4).to(dtype) for shape in ((batch, size, size), (size, 4), (1, size)))

    trials = trial(2, 3), trial(1, 5), trial(3, 1)
    assert_matches(contractions, *trials, dynamic=[(0, 1, 2), (0,), (1,)], atol=1e-3)


def test_einsum_of_attention_scores_is_one_matmul():
    heads = torch.randn(2, 3, 4, 5), torch.randn(2, 3, 6, 5)
    program = assert_matches(lambda q, k: torch.einsum("bhqd,bhkd->bhqk", q, k), heads)
    assert op_kinds(program) == ["transpose", "matmul"]


def test_named_products():
    def products(x, y, weight):
        return (
            torch.addbmm(weight[0, 0], x.expand(2, -1, -1), weight, beta=2, alpha=0.5),
            torch.addr(x @ y.T, x[:, 0], y[:, 1], beta=0),
            F.bilinear(x, y, weight, weight[:, 0, 0]),
            *(torch.inner(x, y), torch.vdot(x[0], y[0]), torch.tensordot(weight, x, ([1], [1])), torch.trace(x)),
            *(torch.linalg.cross(x, y), torch.linalg.multi_dot([x, weight[0], y.T]), weight.matrix_power(5)),
        )

    assert_matches(products, (torch.randn(4, 3), torch.randn(4, 3), torch.randn(2, 3, 3)))


def test_an_empty_inner_axis_gives_zeros():
    def products(x, y, bias):
        return x @ y, x[0] @ y, F.linear(x, y.T, bias), F.linear(x[0], y.T, bias), F.linear(x[0], y.T)

    trials = [(torch.randn(2, m, k), torch.randn(k, 4), torch.randn(4)) for m, k in ((3, 5), (3, 0), (0, 5))]
    assert_matches(products, *trials, dynamic=[(1, 2), (0,), ()])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64])
def test_integer_products_are_exact_and_wrap(dtype):
    x = torch.randint(2**62, (2, 3, 3)).to(dtype)
    assert_matches(lambda x: (x @ x[0], torch.addmm(x[0], x[1], x[0], beta=3, alpha=2)), (x,))
