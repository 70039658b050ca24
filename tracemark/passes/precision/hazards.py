"""Finds hazards: the ops that are not safe in a lower precision, from their kind or the range of their values."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from tracemark.ir import Graph, Op, Value
from tracemark.ir.matching import REARRANGING, before_rearranging, producer
from tracemark.ir.types import is_integer
from tracemark.passes.precision.formats import dtype_label
from tracemark.passes.precision.survey import Site, float_dtype, is_heavy

_SENSITIVE = {
    "it accumulates many terms": "reduce_sum reduce_mean reduce_prod cumsum cumprod avg_pool",
    "a norm sums squares, which overflow": "layer_norm rms_norm instance_norm batch_norm",
    "a softmax sums exponentials": "softmax log_softmax",
    "its result can leave the 16-bit range": "exp pow reciprocal sinh cosh softplus",
    "it magnifies rounding errors": "log sqrt sin cos tan asin acos acosh atanh floor ceil round fmod grid_sample",
    "the corners of boxes need every digit": "nms roi_align roi_pool",
}
_REASONS = {kind: reason for reason, kinds in _SENSITIVE.items() for kind in kinds.split()}
_NEED_EXACT_OPERANDS = ("sin", "cos", "tan", "floor", "ceil", "round", "fmod", "nms", "roi_align", "roi_pool")
_LAYERS = ("linear", "conv", "conv_transpose", "attention", "recurrent")

_BOUNDED = ("softmax", "sigmoid", "tanh", "attention", "layer_norm", "rms_norm", "instance_norm", "clip")
_LEAST_FILL = 1e4
_HEADROOM = 2
_FOOTROOM = 16
"""A tensor whose largest element is within this of the least normal number has most of the others below it."""


def needing_every_digit(ops: Sequence[Op], author_casts: Collection[str]) -> dict[Op, str]:
    """Return the ops that take neither 16 bits nor quantised weights, each with the reason."""
    found = _feeding_exact_ops(ops)
    found |= dict.fromkeys(_position_arithmetic(ops), "position arithmetic needs every digit")
    return found | {op: "the model casts to float32 for it" for op in ops if _is_authors(op, author_casts)}


def sensitive_ops(ops: Sequence[Op]) -> dict[Op, str]:
    """Return the ops whose kind makes them unsafe in 16 bits, each with the reason."""
    return {op: reason for op in ops if (reason := _inherent(op))}


def rotation_tables(ops: Sequence[Op]) -> dict[Op, str]:
    """Return the gathers of a rotary embedding's sines and cosines, which as codes would not make a rotation."""
    found = {}
    for table in (table for op in ops if op.kind == "rotary_embedding" for table in op.operands[1:]):
        while cast := producer(before_rearranging(table), "cast"):
            table = cast.operands[0]
        if gather := producer(before_rearranging(table), "gather"):
            found[gather] = "its table holds the angles of a rotary embedding"
    return found


def filled_tables(gathers: Iterable[Op]) -> dict[Op, str]:
    """Return the gathers whose table holds a mask's fill. One scale cannot serve both it and the other values."""
    tables = ((op, op.operands[0].constant) for op in gathers)
    return {
        op: "its table holds a mask's fill"
        for op, table in tables
        if table and not all(abs(end) < _LEAST_FILL for end in torch.aminmax(table.tensor()))
    }


def with_their_siblings(ops: Sequence[Op], hazards: dict[Op, str]) -> dict[Op, str]:
    """Extend each hazard to the ops from the same torch op, which eager computes in float32 throughout."""
    # A fusion's ops share their origins too, and that it reshapes a wide table says nothing of how it computes.
    whole = {
        op.origins[-1]: reason for op, reason in hazards.items() if not is_heavy(op) and op.kind not in REARRANGING
    }
    return {op: whole[op.origins[-1]] for op in ops if op.origins[-1] in whole and not is_heavy(op)} | hazards


class RangeCheck:
    """The `hazards` among the ops `wanted` in 16 bits: values that would overflow or vanish. Samples give `peaks`."""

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
        """Keep a huge value, such as a mask's fill, wide until an op with a bounded result absorbs it."""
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


def finite_peak(tensor: torch.Tensor) -> float:
    """Return the largest finite magnitude in the tensor. An infinity fits in every dtype."""
    if not tensor.numel():
        return 0.0
    ends = torch.stack(torch.aminmax(tensor)).abs()
    return float((ends if ends.isfinite().all() else tensor.nan_to_num(0, 0, 0).abs()).max())


def is_product(torch_op: str) -> bool:
    name = torch_op.split(".")[1] if "." in torch_op else torch_op
    return name.endswith(("mm", "matmul", "linear", "einsum", "attention")) or name.startswith("conv")


def _inherent(op: Op) -> str | None:
    if op.kind == "div" and not op.operands[1].constant:
        return _REASONS["reciprocal"]
    return _REASONS["pow"] if op.kind == "mul" and op.operands[0] is op.operands[1] else _REASONS.get(op.kind)


def _is_authors(op: Op, author_casts: Collection[str]) -> bool:
    """Return whether the model casts to float32 for the op. For a fused product, only the product's origins count."""
    own = [one for one in op.origins if not is_heavy(op) or is_product(one.torch_op)]
    return any(origin.fx_node in author_casts for origin in own)


def _is_layer(op: Op) -> bool:
    return op.kind in _LAYERS or (op.kind == "matmul" and Site.of(op) is not None)


def _position_arithmetic(ops: Sequence[Op]) -> list[Op]:
    """Return the ops on floats made from integers and constants alone. Pixels that a layer reads are data again."""
    found: dict[Op, None] = {}
    for op in ops:
        floats = [one for one in op.operands if one.dtype.is_floating_point and not before_rearranging(one).constant]
        starts = op.kind == "cast" and is_integer(op.operands[0].dtype)
        continues = floats and all(operand.op in found for operand in floats) and not _is_layer(op)
        if float_dtype(op) and (starts or continues):
            found[op] = None
    return list(found)


def _feeding_exact_ops(ops: Sequence[Op]) -> dict[Op, str]:
    """Return the steps since the last layer or norm that lead to an angle or an index, which rounding would spoil."""
    found: dict[Op, str] = {}
    for op in reversed(ops):
        needs_exact = op.kind in _NEED_EXACT_OPERANDS or (op.kind == "cast" and is_integer(op.result.dtype))
        if needs_exact or (op in found and not op.kind.endswith("_norm")):
            reason = found.get(op) or f"it feeds the {op.kind} at {op.origins[-1].source_location}"
            makers = (one.op for one in op.operands if one.op and one.dtype.is_floating_point)
            found |= {maker: reason for maker in makers if not _is_layer(maker) and maker not in found}
    return found
