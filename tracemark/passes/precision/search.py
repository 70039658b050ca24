"""Finds the cheapest precisions that keep the outputs within a budget.

Each way of widening an op is ranked by the error it would remove for what it costs. Real runs then decide how far down
that ranking to go, and which of the steps taken can be given back.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from tracemark.errors import ConversionError
from tracemark.ir import Op, dims
from tracemark.passes.precision.accuracy import Accuracy
from tracemark.passes.precision.application import gathered_weights
from tracemark.passes.precision.calibration import Samples
from tracemark.passes.precision.choice import Calibration, Choice
from tracemark.passes.precision.formats import FLOATS, QUANTIZATIONS
from tracemark.passes.precision.forms import FormBuilder
from tracemark.passes.precision.planning import Planner
from tracemark.passes.precision.sensitivity import disturbances
from tracemark.passes.precision.simulation import Simulation
from tracemark.passes.precision.survey import is_heavy
from tracemark.support.terminal import progress

_SCORED_SAMPLES = 4
_GIVE_BACK_TRIALS = 4


@dataclass(frozen=True, eq=False)
class _Unit:
    """Ops that share a weight, and so a precision. Each has the same number of rungs, from the cheapest to exact."""

    ladders: Mapping[Op, Sequence[Choice]]
    costs: Sequence[float]


@dataclass(frozen=True, slots=True)
class _Step:
    unit: _Unit
    rung: int
    gain: float
    cost: float
    share: float
    """Of the error that all ops would cause together at their cheapest, the part from this one at the rung below."""


def search(
    planner: Planner,
    calibrations: Mapping[Op, Calibration],
    samples: Samples,
    simulation: Simulation,
    trial: Callable[[Mapping[Op, Choice]], Accuracy],
) -> tuple[dict[Op, Choice], Accuracy]:
    def attempt(steps: Sequence[_Step]) -> tuple[dict[Op, Choice], Accuracy]:
        choices = planner.choices(calibrations, _overrides(steps))
        return choices, trial(choices)

    best = attempt([])
    if best[1].holds:
        return best
    steps = _ranked(planner, list(_units(planner, best[0])), samples, simulation)
    # With every step taken the model would be what it was, which is not what was asked for.
    failing, holding = 0, max(len(steps) - 1, 0)
    with progress("searching for precisions", holding.bit_length() + 1 + _GIVE_BACK_TRIALS) as advance:
        best = attempt(steps[:holding])
        if not best[1].holds and steps:
            # The step that is least worth its cost need not be the one that matters least.
            harmless = min({step.unit: step for step in steps}.values(), key=lambda step: step.gain)
            steps = [*(step for step in steps if step is not harmless), harmless]
            best = attempt(steps[:holding])
        if not best[1].holds:
            raise ConversionError(_unmet(planner, *best))
        while holding - failing > 1:
            advance(1)
            middle = (failing + holding) // 2
            if (tried := attempt(steps[:middle]))[1].holds:
                best, holding = tried, middle
            else:
                failing = middle
        taken = steps[:holding]
        # The last step may have overshot, and so made earlier ones that gained less needless.
        spare = [step for step in taken[:-1] if step.gain < taken[-1].gain]
        for step in sorted(spare, key=lambda one: -one.cost)[:_GIVE_BACK_TRIALS]:
            advance(1)
            rest = [one for one in taken if one.unit is not step.unit or one.rung < step.rung]
            if (tried := attempt(rest))[1].holds:
                best, taken = tried, rest
    return best


def _unmet(planner: Planner, choices: Mapping[Op, Choice], accuracy: Accuracy) -> str:
    heavy = Counter(choice.precision for op, choice in choices.items() if is_heavy(op))
    counts = ", ".join(f"{count} in {name}" for name, count in heavy.items()) or "none"
    return (
        f"the budget cannot be met in {planner.policy.precision}: the best reached is {accuracy}, "
        f"where of the products and tables there are {counts}"
    )


def _overrides(steps: Sequence[_Step]) -> dict[Op, Choice]:
    overrides = {}
    for step in steps:
        for op, ladder in step.unit.ladders.items():
            blame = "it would overflow" if math.isinf(step.gain) else f"it would cause {step.share:.1%} of the error"
            overrides[op] = replace(ladder[step.rung], reason=f"in {ladder[step.rung - 1].precision} {blame}")
    return overrides


def _units(planner: Planner, cheapest: Mapping[Op, Choice]) -> Iterator[_Unit]:
    """What a rule names is left as the rule has it."""
    alone = ([op] for op in planner.requests if is_heavy(op) and op not in planner.sites)
    for ops in (*planner.readers.values(), *alone):
        if not all(op in planner.requests and planner.requests[op].rule is None for op in ops):
            continue
        ladders = {op: list(_ladder(planner, op, cheapest[op])) for op in ops}
        rungs = max(ladders.values(), key=len)
        size = planner.sites[ops[0]].stored.numel if ops[0] in planner.sites else dims.example(ops[0].result.type.numel)
        if len(rungs) > 1:
            padded = {op: [*ladder, *ladder[-1:] * (len(rungs) - len(ladder))] for op, ladder in ladders.items()}
            yield _Unit(padded, [_cost(choice) * (size or 1) for choice in rungs])


def _ladder(planner: Planner, op: Op, choice: Choice) -> Iterator[Choice]:
    yield choice
    while choice.quantization:
        yield (choice := planner.safe(op, replace(choice, quantization=QUANTIZATIONS[choice.quantization].finer)))
    if planner.narrows(op, choice):
        yield replace(choice, floats="fp32")


def _cost(choice: Choice) -> float:
    return QUANTIZATIONS[choice.quantization].cost if choice.quantization else FLOATS[choice.floats].itemsize / 4


def _ranked(planner: Planner, units: Sequence[_Unit], samples: Samples, simulation: Simulation) -> list[_Step]:
    candidates = {op: ladder[:-1] for unit in units for op, ladder in unit.ladders.items()}
    forms = FormBuilder(planner.policy.block_size, gathered_weights(planner.sites))
    budget, used = planner.policy.budget, Counter[str]()
    is_relative = budget is not None and (budget.min_cosine is not None or budget.metric is not None)
    scores: dict[tuple[Op, int], float] = defaultdict(float)
    with progress("scoring the ops", len(samples)) as advance:
        for entry, inputs in samples:
            used[entry] += 1
            if used[entry] <= _SCORED_SAMPLES:
                graph = planner.module.entry_points[entry].graph
                for candidate, score in disturbances(graph, inputs, candidates, forms, simulation, is_relative).items():
                    scores[candidate] += score
            advance(1)
    errors = {unit: [sum(scores[op, rung] for op in unit.ladders) for rung in range(len(unit.costs))] for unit in units}
    total = sum(ladder[0] for ladder in errors.values() if math.isfinite(ladder[0])) or 1.0
    ranked: list[tuple[float, _Step]] = []
    for unit, ladder in errors.items():
        worth = math.inf
        for rung, (below, above) in enumerate(pairwise(ladder), 1):
            gain = math.inf if math.isinf(below) else below - above
            cost = max(unit.costs[rung] - unit.costs[rung - 1], 1e-9)
            # A step is worth as much as the best climb that it begins, and comes after the steps beneath it.
            climbs = (
                (below - ladder[top]) / max(unit.costs[top] - unit.costs[rung - 1], 1e-9)
                for top in range(rung, len(ladder))
            )
            worth = min(worth, math.inf if math.isinf(below) else max(climbs))
            ranked.append((worth, _Step(unit, rung, gain, cost, below / total)))
    return [step for _, step in sorted(ranked, key=lambda pair: -pair[0])]
