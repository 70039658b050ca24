import pytest
import torch
from torch import nn

from tests.helpers.parity import arrays, assert_matches, assert_same, convert, op_kinds
from tracemark.errors import ConversionError
from tracemark.runtime import Model


def on_pairs(function):
    def wrapped(*pairs):
        results = function(*map(torch.view_as_complex, pairs))
        return [torch.view_as_real(one.resolve_conj()) if one.is_complex() else one for one in results]

    return wrapped


def test_arithmetic():
    def compute(z, w):
        x = z.real
        mixed = x * 1j, z * x, z + 2, 1 - z, torch.add(z, w, alpha=2j), z / 3, torch.polar(x, z.imag)
        functions = z.exp(), z.log(), z.sqrt(), z.abs(), z.angle(), z.sgn(), z.reciprocal(), z.conj(), x.angle()
        powers = z**2, z**-1, z**0, z**1.5, z**w, z.square()
        casts = z.to(torch.complex128), z.bool(), x.cfloat(), z == w, z != z.conj().conj(), z.isnan(), z.isreal()
        return z * w, z / w, -z, torch.where(x > 0, z, w), torch.complex(x, w.imag), *mixed, *functions, *powers, *casts

    trials = [(torch.randn(n, 3, 2), torch.randn(3, 2)) for n in (4, 1, 0)]
    assert_matches(on_pairs(compute), *trials, dynamic=[(0,), ()])


def test_layouts_indexing_and_products():
    def compute(z, w):
        written = torch.zeros(z.shape[0], 5, dtype=z.dtype)
        written[:, 1:4] = z
        order = torch.tensor([2, 0])
        moved = z.mH, z.flatten(), z.flip(0), z[:, order], z[..., None].expand(-1, -1, 2), torch.cat([z, z.real])
        picked = z.gather(1, order[None]), z.roll(1, 1), nn.functional.pad(z, (1, 2)), w.tril(), w.diagonal()
        summed = z.sum(0), z.mean(), z.cumsum(1), torch.linalg.vector_norm(z), z.index_add(1, order, z[:, :2])
        products = z @ w, nn.functional.linear(z, w, w[0]), torch.einsum("bi,io->bo", z, w), torch.vdot(w[0], w[1])
        return written, *moved, *picked, *summed, *products

    assert_matches(on_pairs(compute), (torch.randn(4, 3, 2), torch.randn(3, 3, 2)))


def test_extreme_magnitudes():
    z = torch.tensor([[3e30, 4e30], [3e-30, -4e-30], [0, 0], [-4, 0], [-4, -0.0], [-torch.inf, 0], [torch.nan, 1]])
    compute = on_pairs(lambda z: (z.abs(), z.angle(), z.sqrt(), z.isnan(), z[:2] / z[:2].conj(), z[2:].exp()))
    assert_matches(compute, (z,), atol=1e-37)


def test_rotary_embedding_with_a_complex_buffer():
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            angles = torch.outer(torch.arange(16.0), torch.rand(4))
            self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))

        def forward(self, x):
            z = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
            return torch.view_as_real(z * self.turns[: x.shape[1], None]).flatten(3).type_as(x)

    trials = [(torch.randn(2, n, 3, 8),) for n in (5, 1, 9)]
    program = assert_matches(Rotary(), *trials, dynamic=[(1,)])
    assert op_kinds(program).count("mul") == 4
    products = [op for op in program._module.graphs()[0] if op.kind == "mul"]
    assert {origin.torch_op for op in products for origin in op.origins} == {"aten.mul.Tensor"}


def test_control_flow_carries_complex_tensors():
    def compute(z):
        chosen = torch.cond(z.real.sum() > 0, lambda z: z * z, lambda z: z + 1j, (z,))
        return torch.while_loop(lambda i, z: i < 3, lambda i, z: (i + 1, z * 1j), (torch.tensor(0), chosen))

    assert_matches(on_pairs(compute), (torch.rand(3, 2),), (-torch.rand(3, 2),))


def test_inputs_outputs_and_state_become_pairs(tmp_path):
    class Accumulator(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.full((3,), 1 + 2j))

        def forward(self, z):
            self.total.mul_(z)
            return self.total.conj(), z

    module, z = Accumulator(), torch.randn(3, dtype=torch.complex64)
    convert(module, (z,)).save_asset(tmp_path / "model.tmk")
    session = Model.open(tmp_path / "model.tmk").new_session()
    for _ in range(2):
        got = session.run(torch.view_as_real(z).numpy())
        assert_same(list(got.values()), arrays([torch.view_as_real(one.resolve_conj()) for one in module(z)]))


@pytest.mark.parametrize(
    ("function", "culprit"),
    [(torch.linalg.inv, "aten.linalg_inv"), (torch.atanh, "aten.atanh"), (lambda z: z.real.mul_(2) + z, "in-place")],
)
def test_what_has_no_real_form_is_refused(function, culprit):
    with pytest.raises(ConversionError, match=culprit):
        convert(function, (torch.randn(2, 2, dtype=torch.complex64),))
