"""The test of time, on a simulated machine, so that nothing here depends on the real one."""

import random
from statistics import median

import pytest

from tracemark.debugging.diffing.race import race

LIMIT = 0.1
TRIALS = 100


class Machine:
    """Its speed wanders, it interrupts calls, and each session is steadily somewhat faster or slower than the next."""

    def __init__(self, seed, interruptions=0.3, session_spread=0.03):
        self._random, self._interruptions, self._session_spread = random.Random(seed), interruptions, session_spread
        self.now, self._slowness, self.calls = 0.0, 1.0, 0

    def loader(self, seconds):
        def load():
            own = seconds * self._random.lognormvariate(0, self._session_spread)
            return lambda: self._call(own)

        return load

    def _call(self, seconds):
        if self._random.random() < 0.02:
            self._slowness = self._random.uniform(1, 3)
        pause = self._random.expovariate(1 / seconds) * (self._random.random() < self._interruptions)
        self.now += seconds * self._slowness * self._random.lognormvariate(0, 0.05) + pause
        self.calls += 1

    def race(self, old, new):
        return race(self.loader(old), self.loader(new), LIMIT, lambda: self.now)


@pytest.mark.parametrize("seconds", [0.001, 0.5])
@pytest.mark.parametrize("noise", [{}, {"interruptions": 0.9}, {"session_spread": 0.05}], ids=str)
def test_a_model_is_never_slower_than_itself(seconds, noise):
    assert not any(Machine(seed, **noise).race(seconds, seconds).is_slower for seed in range(TRIALS))


@pytest.mark.parametrize("seconds", [0.001, 0.5])
def test_a_real_slowdown_shows_through_the_noise(seconds):
    results = [Machine(seed).race(seconds, 1.4 * seconds) for seed in range(TRIALS)]
    assert all(one.is_slower for one in results)
    assert median(one.ratio for one in results) == pytest.approx(1.4, abs=0.02)


def test_one_unlucky_session_is_not_enough():
    machine, costs = Machine(0, 0, 0), iter([2.0, 1.0])
    result = race(machine.loader(1.0), lambda: machine.loader(next(costs))(), LIMIT, lambda: machine.now)
    assert not result.is_slower


def test_a_clear_case_ends_early():
    machine = Machine(0, 0, 0)
    assert not machine.race(1.0, 0.5).is_slower and machine.calls < 100
