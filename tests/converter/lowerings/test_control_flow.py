import torch
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops.map import map as map_rows

from tests.helpers.parity import assert_matches


def test_cond_with_weights_a_constant_and_a_pass_through():
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(3, 2)

        def forward(self, x):
            def skip(x):
                return x.new_full((x.shape[0], 2), -1.0), x.clone()

            return torch.cond(x.max() > 0, lambda x: (self.head(x), x.clone()), skip, (x,))

    assert_matches(Gate(), (torch.rand(4, 3),), (-torch.rand(1, 3),), (torch.rand(1, 3),), dynamic=[(0,)])


def test_nested_cond_on_a_size_with_branches_of_different_lengths():
    def model(x):
        def long(x):
            return torch.cond(x.sum() > 0, lambda x: torch.cat([x, x]), lambda x: -x, (x,))

        y = torch.cond(x.shape[0] > 3, long, lambda x: x * 2, (x,))
        return y, torch.arange(y.shape[0])

    assert_matches(model, (torch.rand(5),), (-torch.rand(4),), (torch.rand(1),), dynamic=[(0,)])


def test_while_loop_runs_any_number_of_times():
    def model(x, rate):
        start = torch.zeros((), dtype=torch.int64)
        return torch.while_loop(lambda steps, x: x.abs().sum() > 1, lambda steps, x: (steps + 1, x * rate), (start, x))

    trials = [(torch.rand(n) * scale, torch.tensor(0.6)) for n, scale in ((3, 4), (1, 0.1), (5, 90))]
    assert_matches(model, *trials, dynamic=[(0,), ()])


def test_while_loop_with_an_int_counter():
    def model(x):
        count, total = torch.while_loop(lambda i, t: i < x.shape[0], lambda i, t: (i + 1, t * 2 + i), (0, x.sum()))
        return total + count

    assert_matches(model, *[(torch.rand(n),) for n in (3, 1, 6)], dynamic=[(0,)])


def test_scan_forwards_and_backwards():
    def model(xs):
        def step(average, x):
            average = 0.7 * average + 0.3 * x
            return average, x - average

        start = torch.zeros(xs.shape[1])
        return scan(step, start, xs), scan(step, start, xs, reverse=True)

    assert_matches(model, *[(torch.randn(n, width),) for n, width in ((4, 3), (1, 1), (7, 2))], dynamic=[(0, 1)])


def test_map():
    def model(xs, shift):
        return map_rows(lambda x, shift: (x.sin() + shift, x.sum()), xs, shift)

    assert_matches(model, *[(torch.randn(n, 3), torch.randn(3)) for n in (4, 1)], dynamic=[(0,), ()])


def test_no_grad_and_disabled_autocast():
    def model(x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            sine, cosine = x.sin(), x.cos()
        return x * cosine + sine

    assert_matches(model, (torch.randn(3),))


def test_autocast_rounds_where_eager_does():
    def model(x, w):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            low = nn.functional.linear(x, w)
            with torch.autocast("cpu", enabled=False):
                high = x @ w.T
            mixed = low + high
        return low.float(), mixed

    # The products are exact in float32, so the only rounding is the one to bfloat16.
    assert_matches(model, (torch.randint(-99, 99, (3, 4)).float(), torch.randint(-99, 99, (5, 4)).float()))


def test_vmap_and_what_is_built_on_it():
    assert_matches(torch.vmap(lambda row: row.sum() * row), *[(torch.randn(4, n),) for n in (3, 1, 5)], dynamic=[(1,)])
    assert_matches(lambda x: associative_scan(torch.add, x, 1, combine_mode="generic"), (torch.randn(3, 4),))


def test_cond_inside_autocast():
    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x @ x * 2, (x,)).float()

    x = torch.randint(1, 99, (3, 3)).float()
    assert_matches(model, (x,), (-x,))
