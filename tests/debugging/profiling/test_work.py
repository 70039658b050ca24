import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers.parity import convert
from tests.helpers.tracing import line_with
from tracemark import Converter
from tracemark.debugging import profile
from tracemark.debugging.attribution import Cost, cost


def measured(model, inputs, folder, precision=None):
    if precision:
        program = Converter().add_pytorch_module(model.eval(), inputs).convert(precision=precision)
    else:
        program = convert(model, inputs)
    program.save_asset(folder / "m.tmk")
    return profile(folder / "m.tmk", inputs, runs=2, warmup=0, threads=1)


def products(result):
    return sum(one.flops for one in result.kernels if cost(one.kind) is Cost.PRODUCT)


def attend(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


PRODUCTS = {
    "linear": (nn.Linear(24, 40), [(7, 24)]),
    "batched linear": (nn.Linear(24, 40), [(3, 7, 24)]),
    "transposed": (lambda a, b: a.mT @ b, [(2, 5, 7), (2, 5, 11)]),
    "broadcast": (torch.matmul, [(5, 7), (3, 7, 11)]),
    "convolution": (nn.Conv2d(16, 32, 3, stride=2), [(2, 16, 9, 9)]),
    "grouped": (nn.Conv1d(6, 9, 3, groups=3), [(2, 6, 9)]),
    "transposed convolution": (nn.ConvTranspose2d(4, 6, 3, stride=2), [(2, 4, 5, 5)]),
    "attention": (attend, [(2, 3, 5, 16), (2, 3, 9, 16), (2, 3, 9, 16)]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_count_as_in_torch(name, tmp_path):
    model, shapes = PRODUCTS[name]
    inputs = tuple(map(torch.randn, shapes))
    with FlopCounterMode(display=False) as counter:
        model(*inputs)
    assert products(measured(model, inputs, tmp_path)) == counter.get_total_flops() > 0


@pytest.mark.parametrize(("precision", "bytes_a_weight"), [("int8-dynamic", 1), ("int4", 0.5)])
def test_a_quantised_product_does_the_same_arithmetic_and_moves_less(precision, bytes_a_weight, tmp_path):
    result = measured(nn.Linear(256, 512, bias=False), (torch.randn(1, 256),), tmp_path, precision)
    assert products(result) == 2 * 256 * 512
    assert bytes_a_weight <= sum(one.bytes_moved for one in result.kernels) / (256 * 512) < bytes_a_weight + 0.25


def test_a_recurrent_layer_counts_every_step(tmp_path):
    result = measured(nn.LSTM(8, 16), (torch.randn(5, 3, 8),), tmp_path)
    assert products(result) == 2 * 5 * 3 * 4 * 16 * (8 + 16)


def test_each_line_has_its_own_work(tmp_path):
    class Lines(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.weight = nn.Parameter(torch.randn(1000, 32)), nn.Parameter(torch.randn(32, 48))

        def forward(self, ids):
            rows = F.embedding(ids, self.table)  # lookup
            mixed = rows @ self.weight  # product
            flat = mixed.reshape(5, -1)  # view
            return flat * flat.sin()  # pointwise

    found = {one.line: (one.flops, one.bytes_moved) for one in measured(Lines(), (torch.arange(10),), tmp_path).lines}
    rows, mixed = 10 * 32 * 4, 10 * 48 * 4
    assert found[line_with("product")] == (2 * 10 * 32 * 48, rows + 32 * 48 * 4 + mixed)
    assert (found[line_with("view")], found[line_with("pointwise")]) == ((0, 0), (2 * 480, 5 * mixed))
    assert 2 * rows < found[line_with("lookup")][1] < 3 * rows


def test_the_body_of_a_loop_counts_once_for_each_step(tmp_path):
    def power(x):
        return torch.while_loop(lambda n, y: n < 5, lambda n, y: (n + 1, y @ x), (torch.tensor(0), x.clone()))[1]

    assert products(measured(power, (torch.eye(8),), tmp_path)) == 5 * 2 * 8**3
