"""Random programs, cut at random places, still agree exactly with eager."""

import os
import random
from dataclasses import dataclass

import pytest

from tests.helpers.parity import arrays, assert_same, cloned, convert
from tests.helpers.parts import loaded, run_files, run_route
from tests.test_random_programs import inputs, random_steps, run
from tracemark.passes.partitioning.tags import ALWAYS_COPIED, Flow, Strategy, Tag

PROGRAMS = int(os.environ.get("TRACEMARK_RANDOM_PROGRAMS", "16"))


@dataclass(frozen=True)
class AtRandom(Strategy):
    """Tags with no regard for cycles, and pins some of the ops that would be copied."""

    generator: random.Random
    tags: int

    def _tag(self, module, rewriter):
        flows = [Flow(graph) for graph in module.graphs()]
        pinned = [op for flow in flows for op in flow.graph if op in flow.copied and op.kind not in ALWAYS_COPIED]
        ops = [*(op for flow in flows for op in flow.placed), *self.generator.sample(pinned, len(pinned) // 3)]
        return {op: Tag(number=self.generator.randrange(self.tags)) for op in ops}


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_parts_in_sequence_equal_the_whole(seed):
    generator, is_dynamic = random.Random(seed), seed % 4 > 0
    example, trial = (inputs(rows) for rows in ((7, 9) if is_dynamic else (3, 3)))
    steps = random_steps(seed, [example, trial])
    # With few results, most tensors are passed between parts and not also returned.
    returned = generator.sample(range(len(steps) + 3), 5)

    def model(*given):
        values = run(steps, *given)
        return [values[index] for index in returned]

    whole = convert(model, example, [(0,), (), (0,)] if is_dynamic else None)
    written = cloned(trial)
    want = arrays(model(*written))
    for rounds in (1, 2, 3):
        program = whole.partition(*[AtRandom(generator, generator.randint(2, 4))] * rounds)
        assert_same(arrays(run_route(program._module, "main", trial))[:5], want, rtol=0, atol=0)
    given = arrays(trial)
    assert_same([*loaded(program).run(*given).values(), *given], want + arrays(written), rtol=0, atol=0)
    assert_same(run_files(program, trial)[:5], want, rtol=0, atol=0)
