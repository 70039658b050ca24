"""Finds the cheapest precisions that keep the outputs within a budget.

To first order, an error `d` in an op's result moves a random projection of the outputs by `g · d`, where `g` is the
gradient. So every op is scored at once, where trying each in turn would take a run of the model apiece.

Each way of widening an op is ranked by the error it would remove for what it costs. Real runs then decide how far down
that ranking to go, and which of the steps taken can be given back.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch

from tracemark.errors import ConversionError
from tracemark.ir import Builder, Graph, Op, Value, dims, interpreter
from tracemark.ir.interpreter import Tensors
from tracemark.passes.precision.application import FormBuilder, gathered_weights
from tracemark.passes.precision.calibration import Samples
from tracemark.passes.precision.formats import FLOATS, QUANTIZATIONS, Calibration, Choice
from tracemark.passes.precision.planning import Planner
from tracemark.passes.precision.simulation import Accuracy, Simulation
from tracemark.passes.precision.survey import is_heavy
from tracemark.support.terminal import progress

_PROBES = 2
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
    """The share that this unit causes, at the rung below, of the error of all ops together at their cheapest."""


def search(
    planner: Planner,
    calibrations: Mapping[Op, Calibration],
    samples: Samples,
    simulation: Simulation,
    trial: Callable[[Mapping[Op, Choice]], Accuracy],
) -> tuple[dict[Op, Choice], Accuracy]:
    """Return the cheapest choices that keep to the budget, and their accuracy. `trial` measures any set of choices."""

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
    """Yield the groups of ops that the search may widen. What a rule names is left as the rule has it."""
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
                for candidate, score in _error_scores(
                    graph, inputs, candidates, forms, simulation, is_relative
                ).items():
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


def _error_scores(
    graph: Graph,
    inputs: Tensors,
    candidates: Mapping[Op, Sequence[Choice]],
    forms: FormBuilder,
    simulation: Simulation,
    is_relative: bool,
) -> dict[tuple[Op, int], float]:
    """Estimate, from backward passes, how much each op's rounding in each candidate would disturb the outputs."""
    # Scores are by op and candidate's index. With `is_relative`, each output vector counts by its direction.
    calls: list[tuple[Op, Tensors, torch.Tensor]] = []

    def hook(op: Op, operands: Tensors, compute: Callable[..., Tensors]) -> Tensors:
        results = simulation(op, operands, compute)
        if op in candidates:
            results = (results[0] if results[0].requires_grad else results[0].detach().requires_grad_(), *results[1:])
            calls.append((op, tuple(operand.detach() for operand in operands), results[0]))
        return results

    with torch.inference_mode(False), torch.enable_grad():
        outputs = interpreter.run(graph, [one.clone() for one in inputs], hook)
        weights = _squared_gradients(outputs, [result for _, _, result in calls], is_relative)
    scores: dict[tuple[Op, int], float] = defaultdict(float)
    for (op, operands, exact), weight in zip(calls, weights, strict=True):
        for index, choice in enumerate(candidates[op]):
            build = partial(_at_precision, forms, op, choice)
            rounded = interpreter.evaluate_built(build, op.origins, operands, simulation)[0]
            error = (rounded.float() - exact.detach().float()).masked_fill(~exact.isfinite(), 0)
            score = float((error.square() * weight).sum())
            scores[op, index] += math.inf if math.isnan(score) else score
    return scores


def _at_precision(forms: FormBuilder, op: Op, choice: Choice, b: Builder, *arguments: Value) -> Sequence[Value]:
    pairs = zip(op.operands, arguments, strict=True)
    return forms.build(b, op, [b.constant(old.constant) if old.constant else new for old, new in pairs], choice)


def _squared_gradients(outputs: Tensors, results: Sequence[torch.Tensor], is_relative: bool) -> list[torch.Tensor]:
    """Return a weight for each result's error. With no gradient, as before an argmax, its relative error counts."""
    ends = [output for output in outputs if output.requires_grad and output.numel()]
    generator = torch.Generator().manual_seed(0)
    totals: list[torch.Tensor | None] = [None] * len(results)
    for _ in range(_PROBES if ends and results else 0):
        probes = [_probe(end.detach(), generator, is_relative) for end in ends]
        try:
            gradients = torch.autograd.grad(ends, results, probes, retain_graph=True, allow_unused=True)
        except RuntimeError:  # some op has no derivative; the ranking suffers, but real runs still judge the result
            break
        for index, (total, gradient) in enumerate(zip(totals, gradients, strict=True)):
            if gradient is not None:
                square = gradient.float().nan_to_num(0, 0, 0).square() / _PROBES
                totals[index] = square if total is None else total + square
    return [
        1 / result.detach().float().nan_to_num(0, 0, 0).square().sum().clamp(min=1e-30) if total is None else total
        for result, total in zip(results, totals, strict=True)
    ]


def _probe(output: torch.Tensor, generator: torch.Generator, is_relative: bool) -> torch.Tensor:
    signs = torch.randint(2, output.shape, generator=generator) * 2.0 - 1
    if is_relative:
        vectors = torch.atleast_1d(output).float().nan_to_num(0, 0, 0)
        lengths = vectors.norm(dim=-1, keepdim=True) if vectors.shape[-1] > 1 else vectors.norm()
        signs = (signs / (lengths.clamp(min=1e-12) * math.sqrt(lengths.numel()))).reshape(output.shape)
    return signs.to(output.dtype)
