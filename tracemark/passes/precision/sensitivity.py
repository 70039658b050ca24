"""Estimates, from one backward pass a sample, how much each op's rounding would disturb the outputs.

To first order, an error `d` in an op's result moves a random projection of the outputs by `g · d`, where `g` is the
gradient. So every op is scored at once, where trying each in turn would take a run of the model apiece.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from tracemark.ir import Builder, Graph, Op, Value, interpreter
from tracemark.ir.interpreter import Tensors
from tracemark.passes.precision.choice import Choice
from tracemark.passes.precision.forms import FormBuilder
from tracemark.passes.precision.simulation import Simulation

_PROBES = 2


def disturbances(
    graph: Graph,
    inputs: Tensors,
    candidates: Mapping[Op, Sequence[Choice]],
    forms: FormBuilder,
    simulation: Simulation,
    is_relative: bool,
) -> dict[tuple[Op, int], float]:
    """By op and by the index of its candidate. With `is_relative`, each output vector counts by its direction."""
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
    """Where no gradient gets through, as before an argmax, an op is scored by its own relative error."""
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
