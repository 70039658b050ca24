"""Decides whether one model is slower than another by more than a limit, on a machine that is doing other things.

Three kinds of noise each have their answer. An interruption only ever adds time, so a *round* takes the fastest call
of each side. The machine's speed wanders, so the calls of a round alternate and only their ratio is kept. And one
session can be steadily faster than another of the same model, so a slowdown must show in several *heats*, each with
newly loaded sessions.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from heapq import nsmallest
from statistics import median

Run = Callable[[], object]
Clock = Callable[[], float]

_HEATS = 3
_WARM_UP_CALLS = 2
"""ONNX Runtime lays out a session's memory anew in its second call."""
_ROUND_SECONDS = 0.02
_CLOSE = 1.05
_MOST_TRIES = 12
_MOST_ROUNDS = 30
_CHANCE = 0.01
"""A heat ends once its rounds are so one-sided that a coin would do as much at most this often."""


@dataclass(frozen=True, slots=True)
class Race:
    old_seconds: float
    ratio: float
    """The median of the new model's time over the old one's."""
    is_slower: bool
    """Whether the ratio is beyond the limit by more than noise can explain."""


def race(
    load_old: Callable[[], Run], load_new: Callable[[], Run], limit: float, clock: Clock = time.perf_counter
) -> Race:
    rounds: list[tuple[float, float]] = []
    for heat in range(_HEATS):
        # Which side is loaded first decides where its memory lies, so they take turns at that too.
        old, new = (load_old(), load_new()) if heat % 2 == 0 else reversed((load_new(), load_old()))
        is_slower = _heat(old, new, 1 + limit, clock, rounds)
        del old, new
        if not is_slower:
            break
    return Race(median(old for old, _ in rounds), median(new / old for old, new in rounds), is_slower)


def _heat(old: Run, new: Run, most: float, clock: Clock, rounds: list[tuple[float, float]]) -> bool:
    """Add rounds until a sign test tells on which side of `most` the ratio lies. Return whether it is surely above."""
    for run in (old, new) * _WARM_UP_CALLS:
        run()
    above = 0
    for count in range(1, _MOST_ROUNDS + 1):
        rounds.append(_round(old, new, clock))
        above += rounds[-1][1] > rounds[-1][0] * most
        if _chance_of_at_least(max(above, count - above), count) <= _CHANCE:
            return 2 * above > count
    return False


def _round(old: Run, new: Run, clock: Clock) -> tuple[float, float]:
    """Return each side's fastest time. An undisturbed time repeats, so the round goes on a while until both have."""
    times: dict[Run, list[float]] = {old: [], new: []}
    end = clock() + _ROUND_SECONDS
    while True:
        # Each side runs once after itself and once after the other, which has had the processor's caches.
        for run in (old, new, new, old):
            start = clock()
            run()
            times[run].append(clock() - start)
        if clock() >= end:
            best = [nsmallest(2, own) for own in times.values()]
            if len(times[old]) >= _MOST_TRIES or all(second <= first * _CLOSE for first, second in best):
                return min(times[old]), min(times[new])


def _chance_of_at_least(heads: int, tosses: int) -> float:
    return sum(math.comb(tosses, count) for count in range(heads, tosses + 1)) / (1 << tosses)
