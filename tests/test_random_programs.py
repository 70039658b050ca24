"""Random programs of views, in-place writes, broadcasting and mixed dtypes agree with eager at every stage.

Values are small multiples of a quarter and the steps are few, so all arithmetic is exact and so is the comparison.
"""

import os
import random

import pytest
import torch

import tracemark
from tests.helpers.parity import arrays, assert_program_matches, assert_same, cloned, export
from tracemark.converter import converter
from tracemark.ir import interpreter

PROGRAMS = int(os.environ.get("TRACEMARK_RANDOM_PROGRAMS", "40"))
STEPS = 14
DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.bool)

VIEWS = [
    lambda x, y, r: x.transpose(r % x.ndim, -1),
    lambda x, y, r: x.unsqueeze(r % (x.ndim + 1)),
    lambda x, y, r: x.select(r % x.ndim, -(r % 2)),
    lambda x, y, r: x[..., r % 2 :: 1 + r // 2 % 2],
    lambda x, y, r: x[:-1],
    lambda x, y, r: x.reshape(-1),
    lambda x, y, r: x.flatten(r % x.ndim),
    lambda x, y, r: x.contiguous(),
    lambda x, y, r: x.diagonal(r % 3 - 1, -2, -1),
    lambda x, y, r: x.to(DTYPES[r % len(DTYPES)]),
    lambda x, y, r: x.detach(),
]
COMPUTATIONS = [
    lambda x, y, r: x + y,
    lambda x, y, r: x * y.clamp(-2, 2),
    lambda x, y, r: x - (0, 1, 0.5)[r % 3],
    lambda x, y, r: x * (1, 1.0, -2, 0)[r % 4],
    lambda x, y, r: torch.where(x > y, x, y),
    lambda x, y, r: torch.maximum(x, y),
    lambda x, y, r: x // (2, -3)[r % 2],
    lambda x, y, r: x % (3, -2)[r % 2],
    lambda x, y, r: x.sum(r % x.ndim, keepdim=r % 2 == 0),
    lambda x, y, r: x.expand(2, *x.shape) + y,
    lambda x, y, r: torch.cat([x, y], r % x.ndim),
    lambda x, y, r: x.flip(r % x.ndim),
    lambda x, y, r: x <= y,
    lambda x, y, r: x.clone(),
]
WRITES = [
    lambda x, y, r: x.add_(y.clone()),
    lambda x, y, r: x.mul_(r % 3 - 1),
    lambda x, y, r: x.copy_(y.clone()),
    lambda x, y, r: x.fill_(r % 4),
    lambda x, y, r: x.masked_fill_(y > 0, r % 2),
    lambda x, y, r: x.clamp_(-1, 2),
    lambda x, y, r: x.neg_(),
]


def inputs(rows):
    def numbers(*shape):
        return torch.randint(-8, 9, shape)

    return numbers(rows, 4) / 4, numbers(4), numbers(rows, 1, 3).double() / 2


def run(steps, *given):
    values = list(given)
    for function, first, second, choice in steps:
        values.append(function(values[first], values[second], choice))
    return values


def random_steps(seed, trials):
    """Steps are drawn until eager accepts them at the size of every trial."""
    generator, steps = random.Random(seed), []
    while len(steps) < STEPS:
        count = len(steps) + len(trials[0])
        function = generator.choice(generator.choice([VIEWS, VIEWS, COMPUTATIONS, WRITES]))
        step = function, generator.randrange(count // 2, count), generator.randrange(count), generator.randrange(60)
        try:
            results = [run([*steps, step], *cloned(trial))[-1] for trial in trials]
        except (RuntimeError, IndexError, ZeroDivisionError):
            continue
        if all(result.ndim <= 4 and result.numel() for result in results):
            steps.append(step)
    return steps


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_every_stage_matches_eager(seed, monkeypatch):
    is_dynamic = seed % 2 == 1
    trials = [inputs(rows) for rows in ((7, 9) if is_dynamic else (3, 3))]
    steps = random_steps(seed, trials)

    def model(*given):
        return run(steps, *given)

    want = arrays(model(*cloned(trials[1])))

    def compare(pass_name, module):
        got = arrays(interpreter.run(module.graphs()[0], trials[1]))
        assert_same(got[: len(want)], want, rtol=0, atol=0, where=f"after {pass_name}")
        checked.append(pass_name)

    checked = []
    monkeypatch.setattr(converter, "ir_dumper", lambda folder: compare)
    exported = export(model, trials[0], [(0,), (), (0,)] if is_dynamic else None)
    program = tracemark.Converter().add_exported_program(exported).convert(dump_ir="")
    assert_program_matches(program, model, trials, rtol=0, atol=0)
    assert checked == [name for name, _ in program.pass_timings]
