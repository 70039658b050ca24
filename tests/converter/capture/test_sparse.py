import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracemark
from tests.helpers.parity import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR tensor support|invariant checks)")

GRAPH_AXES = [(0,), (1,), (0,)]


def graphs(*sizes):
    """Node features, edges that may repeat, and their weights."""
    return [(torch.randn(nodes, 3), torch.randint(nodes, (2, edges)), torch.rand(edges)) for nodes, edges in sizes]


def adjacency(x, edges, weights):
    return torch.sparse_coo_tensor(edges, weights, (x.shape[0], x.shape[0]))


def test_products_with_a_matrix_that_forward_builds():
    def products(x, edges, weights):
        a = adjacency(x, edges, weights)
        return (
            *(torch.sparse.mm(a, x), torch.mm(a, x), torch.spmm(a.t(), x), a @ x, a @ x[:, 0], x.T @ a, a.to_dense()),
            *(torch.addmm(x, a, x, beta=0.5, alpha=2), torch.sparse.addmm(x, a, x), (2 * a - a.T / 4).mm(x)),
            x @ x.T + a,
        )

    assert_matches(products, *graphs((5, 7), (2, 12), (1, 1), (4, 0)), dynamic=GRAPH_AXES)


@pytest.mark.sweep
def test_a_normalised_adjacency_from_merged_entries():
    def convolve(x, edges, weights):
        a = adjacency(x, edges, weights).coalesce()
        scale = (torch.sparse.sum(a, 1).to_dense() + 1).rsqrt()
        rows, columns = a.indices()
        scaled = torch.sparse_coo_tensor(a.indices(), a.values().square() * scale[rows] * scale[columns], a.shape)
        return scaled @ x, a.indices(), a.values(), (a * scale[:, None]) @ x, torch.sparse.sum(a), a.t()._indices()

    assert_matches(convolve, *graphs((5, 9), (2, 12), (1, 1), (4, 0)), dynamic=GRAPH_AXES)


@pytest.mark.sweep
def test_compressed_rows_some_of_which_are_empty():
    def products(x, starts, columns, values):
        a = torch.sparse_csr_tensor(starts, columns, values, (starts.shape[0] - 1, x.shape[0]))
        return a @ x, a.t() @ (a @ x), [torch.sparse.mm(a, x, reduce) for reduce in ("sum", "mean", "amax", "amin")]

    def trial(*rows):
        a = (torch.tensor(rows) * torch.randn(len(rows), len(rows[0]))).to_sparse_csr()
        return torch.randn(a.shape[1], 3), a.crow_indices(), a.col_indices(), a.values()

    trials = trial([0, 0], [1, 1], [0, 1], [0, 0]), trial([1, 0, 1], [0, 0, 0], [1, 1, 1]), trial([0, 0], [0, 0])
    assert_matches(products, *trials, dynamic=[(0,)] * 4)


@pytest.mark.sweep
def test_batches_inferred_sizes_and_dense_sources():
    def products(x, edges, weights):
        batch = torch.sparse_coo_tensor(torch.cat([edges[:1] % 2, edges]), weights, (2, x.shape[0], x.shape[0]))
        near = (x @ x.T).relu()
        unsized = torch.sparse_coo_tensor(edges, weights).to_dense()
        return torch.bmm(batch, torch.stack([x, -x])), near.to_sparse() @ x, near.to_sparse_csr() @ x, unsized

    assert_matches(products, *graphs((5, 7), (3, 12)), dynamic=GRAPH_AXES)


class Held(nn.Module):
    def __init__(self):
        super().__init__()
        sparse = [torch.randn(5, 5).relu().to_sparse() for _ in range(4)]
        self.buffer, self.rows, self.listed = nn.Buffer(sparse[0]), sparse[1].to_sparse_csr(), sparse[2:3]
        self.weight = nn.Parameter(sparse[3])

    def forward(self, x):
        assert self.buffer.is_sparse and self.rows.shape == (5, 5)
        x = x[: max(x.shape[0], 1)]
        y = torch.sparse.mm(self.buffer.to(x.device), x.T) + self.rows @ x.T + torch.mm(self.listed[0].t(), x.T)
        return F.linear(y.T, self.weight) + x @ self.listed[0] + x @ (2 * self.buffer - self.weight.T * x[0])


def test_matrices_that_the_module_holds(tmp_path):
    module, x = Held(), torch.randn(3, 5)
    assert_matches(module, (x,), (torch.randn(1, 5),), (torch.randn(7, 5),), dynamic=[(0,)])

    program = tracemark.Converter().add_pytorch_module(module, (x,)).convert()
    program.save_onnx(tmp_path / "m.onnx")
    assert program.check_result.passed


def test_another_use_of_a_sparse_buffer_is_refused():
    class Model(Held):
        def forward(self, x):
            return x + self.buffer.abs().to_dense()

    with pytest.raises(tracemark.ConversionError, match=r"(?s)sparse 'buffer'.*test_sparse.py:\d+"):
        tracemark.Converter().add_pytorch_module(Model(), (torch.ones(5, 5),)).convert()


@pytest.mark.parametrize("function", [lambda a: a @ a, torch.sin, lambda a: a.abs()])
def test_other_uses_are_refused(function):
    class Model(nn.Module):
        def forward(self, *graph):
            return function(adjacency(*graph)).to_dense()

    with pytest.raises(tracemark.ConversionError, match=r"(?s)for a sparse tensor; call `to_dense.*test_sparse.py:\d+"):
        tracemark.Converter().add_pytorch_module(Model(), *graphs((3, 4)))


def test_a_sparse_input_is_refused_with_its_line():
    class Model(nn.Module):
        def forward(self, a, x):
            return torch.sparse.mm(a, x)

    with pytest.raises(tracemark.ConversionError, match=r"(?s)indices and values.*test_sparse.py:\d+"):
        tracemark.Converter().add_pytorch_module(Model(), (torch.eye(3).to_sparse(), torch.ones(3, 2))).convert()
