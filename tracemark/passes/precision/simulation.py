"""Runs IR in its true precisions, and measures the outputs against a budget.

ONNX Runtime cannot serve for this on a CPU, where it computes 16-bit ops in float32 and so hides overflow.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from tracemark.errors import UsageError
from tracemark.ir import Op
from tracemark.ir.constants import Constant, Recipe
from tracemark.ir.interpreter import Tensors
from tracemark.ir.ops.quantization import Dequantize, kernel_block
from tracemark.ir.types import is_half
from tracemark.passes.precision.policy import Budget

_ACCUMULATING = ("matmul", "linear", "conv", "conv_transpose")


class Simulation:
    """A hook for the interpreter. With `remember`, it computes each derived weight once for all its runs."""

    def __init__(self, remember: bool = False) -> None:
        self._weights: dict[Constant, torch.Tensor] | None = {} if remember else None

    def __call__(self, op: Op, operands: Tensors, compute: Callable[..., Tensors]) -> Tensors:
        if op.kind == "constant" and self._weights is not None and isinstance(weight := op["value"], Recipe):
            if weight not in self._weights:
                self._weights[weight] = weight.tensor()
            return (self._weights[weight],)
        if op.kind in _ACCUMULATING and is_half(op.result.dtype):
            # Kernels accumulate in float32 and round once. So does this, and faster than torch's 16-bit CPU kernels.
            return (compute(*(operand.float() for operand in operands))[0].to(op.result.dtype),)
        if op.kind == "quantized_linear" and op["activations"] == "float":
            x, codes, scales, *bias = operands
            weight = Dequantize.evaluate(codes, scales, axis=scales.ndim - 1, bits=op["bits"])
            block = kernel_block(op.operands[1].type, op.operands[2].type) if codes.dtype == torch.int8 else None
            given = _rounded_by_block(x.float(), block) if block else x.float()
            return (torch.nn.functional.linear(given, weight.float(), *(one.float() for one in bias)).to(x.dtype),)
        return compute(*operands)


@dataclass(frozen=True, slots=True)
class Accuracy:
    budget: Budget
    cosine: float
    error: float

    @property
    def holds(self) -> bool:
        least, most = self.budget.min_cosine, self.budget.max_error
        return (least is None or self.cosine >= least) and (most is None or self.error <= most)

    def __str__(self) -> str:
        least, most = self.budget.min_cosine, self.budget.max_error
        figures = [] if least is None else [f"cosine {self.cosine:.6f} (at least {least:g})"]
        figures += [] if most is None else [f"error {self.error:.4g} (at most {most:g})"]
        return " and ".join(figures)


def measure(
    budget: Budget, entries: Sequence[str], outputs: Sequence[Tensors], expected: Sequence[Tensors]
) -> Accuracy:
    """Score the outputs, given each sample's entry point. The cosine is the worst output's, over all its vectors."""
    cosines: dict[tuple[str, int], list[torch.Tensor]] = {}
    errors = []
    for entry, gots, wants in zip(entries, outputs, expected, strict=True):
        gots = tuple(got.to(want.dtype) for got, want in zip(gots, wants, strict=True))
        if budget.metric:
            errors.append(_call_metric(budget, gots, wants))
        for index, (got, want) in enumerate(zip(gots, wants, strict=True)):
            if budget.max_error is not None and not budget.metric:
                errors.append(_largest_difference(got, want))
            if budget.min_cosine is not None and want.numel():
                cosines.setdefault((entry, index), []).append(_cosines(got, want))
    cosine = min((float(torch.cat(rows).mean()) for rows in cosines.values()), default=1.0)
    return Accuracy(budget, cosine, fmean(errors) if budget.metric else max(errors, default=0.0))


def _call_metric(budget: Budget, got: Tensors, want: Tensors) -> float:
    assert budget.metric is not None
    try:
        error = float(budget.metric(got, want))
    except Exception as failure:
        raise UsageError(f"the budget's metric raised {type(failure).__name__}: {failure}") from failure
    return math.inf if math.isnan(error) else error


def _agreeing(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    return (got == want) | (got.isnan() & want.isnan())


def _largest_difference(got: torch.Tensor, want: torch.Tensor) -> float:
    if got.shape != want.shape:
        return math.inf
    differences = (got.double() - want.double()).abs().nan_to_num(math.inf, math.inf)
    return float(differences.masked_fill(_agreeing(got, want), 0).max()) if want.numel() else 0.0


def _cosines(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    """Return the cosine of each vector along the last axis. Integers score 1 where they agree and 0 elsewhere."""
    if got.shape != want.shape:
        return torch.zeros(1, dtype=torch.float64)
    if not want.is_floating_point():
        return (got == want).double().flatten()
    # A score or a logit alone on its axis has no direction of its own.
    width = want.shape[-1] if want.ndim and want.shape[-1] > 1 else want.numel()
    ignored = _agreeing(got, want) & ~want.isfinite()
    ours, theirs = (one.masked_fill(ignored, 0).reshape(-1, width).double() for one in (got, want))
    cosines: torch.Tensor = ((ours * theirs).sum(1) / (ours.norm(dim=1) * theirs.norm(dim=1))).nan_to_num(0, 0, 0)
    return cosines.masked_fill((ours == theirs).all(1), 1)


def _rounded_by_block(x: torch.Tensor, block: int) -> torch.Tensor:
    """Round activations as ONNX Runtime's kernel for integer weights does, so that a budget allows for that."""
    blocks = x.unflatten(-1, (x.shape[-1] // block, block))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return torch.flatten((blocks / scales).round() * scales, -2)
