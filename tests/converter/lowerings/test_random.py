import itertools
import math
import subprocess
import sys

import onnx
import pytest
import torch
import torch.nn.functional as F

from tests.helpers.parity import arrays, convert, onnx_session, run_onnx

DRAWS = 20_000


@pytest.fixture
def sampler(tmp_path):
    def build(function, *example, dynamic=None, opset=20):
        convert(function, example, dynamic).save_onnx(tmp_path / "model.onnx", opset=opset)
        onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
        session = onnx_session(tmp_path / "model.onnx")
        return lambda *given: [torch.from_numpy(one) for one in run_onnx(session, arrays(given))]

    return build


def assert_same_distribution(got, want, name=""):
    """The Kolmogorov-Smirnov test, with about one false alarm in 1e10."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape), name
    got, want = (one.flatten().double().sort().values for one in (got, want))
    points = torch.cat([got, want])
    gap = (torch.searchsorted(got, points, right=True) - torch.searchsorted(want, points, right=True)).abs().max()
    assert gap < 5 * math.sqrt(len(got)), name


DISTRIBUTIONS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand_like": lambda x: torch.rand_like(x, dtype=torch.float16),
    "randn": lambda x: torch.randn(x.shape, dtype=torch.float64),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "randint up to a size": lambda x: torch.randint(x.shape[0], x.shape),
    "low bits of a large randint": lambda x: torch.randint(2**62, x.shape) % 8,
    "randint_like": lambda x: torch.randint_like(x, 5),
    "random_": lambda x: x.to(torch.uint8).random_(),
    "random_ below a bound": lambda x: x.clone().random_(9),
    "bernoulli": torch.bernoulli,
    "bernoulli_": lambda x: x.clone().bernoulli_(0.8),
    "normal": lambda x: torch.normal(x, x + 2),
    "normal of numbers": lambda x: torch.normal(2.0, 3.0, x.shape),
    "normal_": lambda x: x.clone().normal_(1, 2),
    "uniform_": lambda x: x.clone().uniform_(-2, 5),
    "exponential_": lambda x: x.clone().exponential_(3),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "log_normal_": lambda x: x.clone().log_normal_(0.5, 1.5),
    "geometric_": lambda x: x.clone().geometric_(0.3),
    "gamma": lambda x: torch._standard_gamma(x),
    "one choice": lambda x: torch.stack([x, x * 0, x * 3], -1).multinomial(1),
    "second choice": lambda x: torch.stack([x, x * 5, x * 0, x * 3], -1).multinomial(2)[:, 1],
    "choices with replacement": lambda x: torch.stack([x * 0, x, x * 3, x * 0], -1).multinomial(3, True),
}


@pytest.mark.parametrize("opset", [20, 23])
def test_distributions_are_eagers(sampler, opset):
    def draw(x):
        return [one(x) for one in DISTRIBUTIONS.values()]

    x = torch.full((DRAWS,), 0.3)
    for name, got, want in zip(
        DISTRIBUTIONS, sampler(draw, x[:5], dynamic=[(0,)], opset=opset)(x), draw(x), strict=True
    ):
        assert_same_distribution(got, want, name)


@pytest.mark.parametrize("opset", [18, 23, 28])
def test_draws_are_independent_of_each_other_and_of_the_last_run(sampler, opset):
    x = torch.zeros(DRAWS)
    run = sampler(lambda x: [torch.rand_like(x) for _ in range(3)], x, opset=opset)
    first, second, third = run(x)
    for a, b in itertools.combinations([first, second, third, *run(x)], 2):
        assert_same_distribution(a - b, torch.rand(DRAWS) - torch.rand(DRAWS))
    # Streams with consecutive seeds would cancel here.
    assert_same_distribution((first - 2 * second + third) % 1, torch.rand(DRAWS))


DRAW_TWICE = """
import numpy, onnxruntime
from tracemark.runtime import Model
x = numpy.zeros(1, "float32")
for _ in range(2):
    for name in ("18.onnx", "21.onnx", "28.onnx"):
        print(*onnxruntime.InferenceSession(name).run(None, {"args_0": x})[0])
    print(*Model.open("model.tmk").run(x).popitem()[1])
"""


def test_each_session_and_each_process_draws_other_numbers(tmp_path):
    program = convert(lambda x: x + torch.rand(1, dtype=torch.float64), (torch.zeros(1),))
    program.save_asset(tmp_path / "model.tmk")
    for opset in (18, 21, 28):
        program.save_onnx(tmp_path / f"{opset}.onnx", opset=opset)
    printed = [subprocess.check_output([sys.executable, "-c", DRAW_TWICE], cwd=tmp_path) for _ in range(2)]
    assert len(set(b"".join(printed).split())) == 16


@pytest.mark.parametrize("opset", [20, 23])
def test_permutations_and_degenerate_shapes(sampler, opset):
    run = sampler(
        lambda x: (torch.randperm(x.shape[0]), torch.randn(()), torch.rand(0, 2)),
        torch.zeros(4),
        dynamic=[(0,)],
        opset=opset,
    )
    order, scalar, empty = run(torch.zeros(50))
    assert order.tolist() != sorted(order.tolist()) == list(range(50))
    assert (scalar.shape, empty.shape) == ((), (0, 2))


def test_multinomial_fails_without_a_positive_weight(sampler):
    run = sampler(lambda x: x.multinomial(1), torch.ones(3))
    assert run(torch.tensor([0.0, 2.0, 0.0]))[0].tolist() == [1]
    with pytest.raises(Exception, match="Non-zero status"):
        run(torch.zeros(3))


def test_active_dropout_warns_and_drops(sampler):
    def drop(x):
        channels = F.dropout1d(x[:, None].expand(-1, 2), 0.4)
        variants = (
            F.dropout(x, 0.25),
            F.dropout(x.clone(), 0.5, inplace=True),
            F.dropout(x, 1.0),
            F.alpha_dropout(x, 0.3, True),
        )
        return (
            *variants,
            *torch.native_dropout(x, 0.1, True),
            F.rrelu(-x, training=True),
            channels[:, 0] + channels[:, 1],
        )

    x = torch.ones(DRAWS)
    with pytest.warns(UserWarning, match="training mode"):
        run = sampler(drop, x)
    for got, want in zip(run(x), drop(x), strict=True):
        assert_same_distribution(*(one.float().round(decimals=4) for one in (got, want)))
