"""The ops whose values would overflow or vanish in a narrower form, each with the reason."""

from collections.abc import Iterable, Mapping

import torch

from tracemark.ir import Graph, Op, Value
from tracemark.passes.precision.formats import dtype_label
from tracemark.passes.precision.survey import is_heavy

_BOUNDED = ("softmax", "sigmoid", "tanh", "attention", "layer_norm", "rms_norm", "instance_norm", "clip")
_LEAST_FILL = 1e4
_HEADROOM = 2
_FOOTROOM = 16
"""A tensor whose largest element is within this of the least normal number has most of the others below it."""


def finite_peak(tensor: torch.Tensor) -> float:
    """The largest finite magnitude. An infinity is one in every dtype."""
    if not tensor.numel():
        return 0.0
    ends = torch.stack(torch.aminmax(tensor)).abs()
    return float((ends if ends.isfinite().all() else tensor.nan_to_num(0, 0, 0).abs()).max())


def filled_tables(gathers: Iterable[Op]) -> dict[Op, str]:
    """One scale cannot serve both a mask's fill and the values beside it."""
    tables = ((op, op.operands[0].constant) for op in gathers)
    return {
        op: "its table holds a mask's fill"
        for op, table in tables
        if table and not all(abs(end) < _LEAST_FILL for end in torch.aminmax(table.tensor()))
    }


class RangeCheck:
    """Of the ops that are `wanted` in 16 bits. `peaks` has the largest magnitudes that samples gave, if any."""

    def __init__(self, graph: Graph, wanted: Mapping[Op, torch.dtype], peaks: Mapping[Value, float]) -> None:
        self.hazards: dict[Op, str] = {}
        self._wanted, self._peaks = wanted, peaks
        self._huge: dict[Value, str] = {}
        self._check_graph(graph)

    def _check_graph(self, graph: Graph) -> None:
        for op in (op for op in graph if op.kind != "constant"):
            dtype = self._wanted.get(op, torch.float16)
            # Attention takes a float32 mask beside 16-bit operands.
            operands = op.operands[:3] if op.kind == "attention" else op.operands
            for operand in operands:
                self._check_constant(op, operand, dtype)
            self._pass_on(op, operands)
            for value in (*operands, *op.results):
                self._check_samples(op, self._peaks.get(value, 0.0), dtype)

    def _check_constant(self, op: Op, operand: Value, dtype: torch.dtype) -> None:
        constant, limits = operand.constant, torch.finfo(dtype)
        if constant is None or not operand.dtype.is_floating_point:
            return
        # Reading a weight takes time, and no trained one leaves the range of bfloat16.
        if not constant.is_small and (op not in self._wanted or (dtype == torch.bfloat16 and is_heavy(op))):
            return
        peak, label = finite_peak(constant.tensor()), dtype_label(dtype)
        if peak > limits.max:
            self._huge[operand] = f"the constant {peak:.3g} at {op.origins[-1].source_location} overflows {label}"
        elif 0 < peak < limits.smallest_normal * (1 if constant.is_small else _FOOTROOM):
            self.hazards[op] = f"its constant {peak:.3g} would vanish or lose digits in {label}"

    def _pass_on(self, op: Op, operands: Iterable[Value]) -> None:
        """A huge value, such as a mask's fill, stays wide until an op with a bounded result absorbs it."""
        reason = self._first_huge(operands)
        for region in op.regions:
            self._mark(region.arguments, reason)
            self._check_graph(region)
            reason = reason or self._first_huge(region.results)
        if reason:
            self.hazards[op] = reason
            self._mark(() if op.kind in _BOUNDED else op.results, reason)

    def _first_huge(self, values: Iterable[Value]) -> str | None:
        return next((self._huge[value] for value in values if value in self._huge), None)

    def _mark(self, values: Iterable[Value], reason: str | None) -> None:
        self._huge |= {value: reason for value in values if reason and value.dtype.is_floating_point}

    def _check_samples(self, op: Op, peak: float, dtype: torch.dtype) -> None:
        limits = torch.finfo(dtype)
        if peak and not limits.smallest_normal * _FOOTROOM <= peak <= limits.max / _HEADROOM:
            reason = f"its values reach {peak:.3g} on the samples, at an end of the range of {dtype_label(dtype)}"
            self.hazards.setdefault(op, reason)
