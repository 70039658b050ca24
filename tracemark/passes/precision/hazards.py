"""The ops that are not safe in 16 bits, each with the reason."""

from collections.abc import Collection, Mapping

import torch

from tracemark.ir import Graph, Op, Value
from tracemark.ir.types import is_integer
from tracemark.passes.precision.survey import Site, float_dtype, is_heavy

_SENSITIVE = {
    "it accumulates many terms": "reduce_sum reduce_mean reduce_prod cumsum cumprod",
    "a norm sums squares, which overflow": "layer_norm rms_norm instance_norm batch_norm",
    "a softmax sums exponentials": "softmax log_softmax",
    "its result can leave the 16-bit range": "exp pow reciprocal sinh cosh softplus",
    "it magnifies rounding errors": "log sqrt sin cos tan asin acos acosh atanh floor ceil round fmod grid_sample",
}
_REASONS = {kind: reason for reason, kinds in _SENSITIVE.items() for kind in kinds.split()}
_NEED_EXACT_OPERANDS = ("sin", "cos", "tan", "floor", "ceil", "round", "fmod")
_BOUNDED = ("softmax", "sigmoid", "tanh", "attention", "layer_norm", "rms_norm", "instance_norm", "clip")


def find_hazards(
    graph: Graph, wanted: Mapping[Op, torch.dtype], author_casts: Collection[str], peaks: Mapping[Value, float]
) -> dict[Op, str]:
    """Among the ops that are `wanted` in 16 bits. `peaks` has the largest magnitudes that samples gave, if any."""
    ops = [op for op in graph.walk() if op.kind != "constant"]
    hazards = _out_of_range(ops, wanted, peaks)
    hazards |= {op: reason for op in ops if (reason := _inherent(op))}
    hazards |= dict.fromkeys(_position_arithmetic(ops), "position arithmetic needs every digit")
    hazards |= {op: "the model casts to float32 for it" for op in ops if _is_authors(op, author_casts)}
    hazards = _feeding_exact_ops(ops) | hazards
    # Eager computes one torch op in float32 throughout, however many ops it becomes here.
    whole = {op.origins[-1]: reason for op, reason in hazards.items() if not is_heavy(op)}
    hazards = {op: whole[op.origins[-1]] for op in ops if op.origins[-1] in whole and not is_heavy(op)} | hazards
    return {op: reason for op, reason in hazards.items() if op in wanted}


def _inherent(op: Op) -> str | None:
    if op.kind == "div" and not op.operands[1].constant:
        return _REASONS["reciprocal"]
    return _REASONS["pow"] if op.kind == "mul" and op.operands[0] is op.operands[1] else _REASONS.get(op.kind)


def _is_authors(op: Op, author_casts: Collection[str]) -> bool:
    """A fused product also lists the ops around it, whose casts are not about the product."""
    own = [one for one in op.origins if not is_heavy(op) or is_product(one.torch_op)]
    return any(origin.fx_node in author_casts for origin in own)


def is_product(torch_op: str) -> bool:
    name = torch_op.split(".")[1] if "." in torch_op else torch_op
    return name.endswith(("mm", "matmul", "linear", "einsum", "attention")) or name.startswith("conv")


def _position_arithmetic(ops: list[Op]) -> list[Op]:
    """Floats made from integers and constants alone. Pixels that a layer reads are data again."""
    found: dict[Op, None] = {}
    for op in ops:
        floats = [operand for operand in op.operands if operand.dtype.is_floating_point and not _is_fixed(operand)]
        starts = op.kind == "cast" and is_integer(op.operands[0].dtype)
        continues = floats and all(operand.op in found for operand in floats) and not Site.of(op)
        if float_dtype(op) and (starts or (continues and op.kind not in ("conv", "linear"))):
            found[op] = None
    return list(found)


def _is_fixed(value: Value) -> bool:
    while value.op and value.op.kind in ("reshape", "expand", "transpose", "slice"):
        value = value.op.operands[0]
    return value.constant is not None


def _feeding_exact_ops(ops: list[Op]) -> dict[Op, str]:
    """An angle or a number that becomes an index is spoiled by rounding at any step on the way to it."""
    found: dict[Op, str] = {}
    for op in reversed(ops):
        needs_exact = op.kind in _NEED_EXACT_OPERANDS or (op.kind == "cast" and is_integer(op.result.dtype))
        if needs_exact or op in found:
            reason = found.get(op) or f"it feeds the {op.kind} at {op.origins[-1].source_location}"
            makers = (one.op for one in op.operands if one.op and one.dtype.is_floating_point)
            found |= {maker: reason for maker in makers if not is_heavy(maker) and maker not in found}
    return found


def _out_of_range(ops: list[Op], wanted: Mapping[Op, torch.dtype], peaks: Mapping[Value, float]) -> dict[Op, str]:
    """A huge value, such as a mask's fill, stays wide until an op with a bounded result absorbs it."""
    found: dict[Op, str] = {}
    huge: dict[Value, str] = {}
    for op in ops:
        limits = torch.finfo(wanted.get(op, torch.float16))
        # Attention takes a float32 mask beside 16-bit operands.
        operands = op.operands[:3] if op.kind == "attention" else op.operands
        for operand in operands:
            constant, label = operand.constant, _label(limits)
            if constant and operand.dtype.is_floating_point and (op in wanted or constant.is_small):
                peak = (
                    finite_peak(constant.tensor()) if constant.is_small or limits.max < 1e6 or not is_heavy(op) else 1.0
                )
                if peak > limits.max:
                    huge[operand] = f"the constant {peak:.3g} at {op.origins[-1].source_location} overflows {label}"
                elif 0 < peak < limits.smallest_normal * (1 if constant.is_small else 16):
                    found[op] = f"its constant {peak:.3g} would vanish or lose digits in {label}"
            if operand in huge:
                found[op] = huge[operand]
                passed_on = [one for one in op.results if one.dtype.is_floating_point and op.kind not in _BOUNDED]
                huge |= dict.fromkeys(passed_on, huge[operand])
        for value in (*operands, *op.results):
            if peaks.get(value, 0) > limits.max / 2:
                found.setdefault(op, f"the samples take it to {peaks[value]:.3g}, too near the top of {_label(limits)}")
    return found


def _label(limits: torch.finfo) -> str:
    return "fp16" if limits.dtype == "float16" else "bf16"


def finite_peak(tensor: torch.Tensor) -> float:
    """The largest finite magnitude. An infinity is one in every dtype."""
    if not tensor.numel():
        return 0.0
    ends = torch.stack(torch.aminmax(tensor)).abs()
    return float((ends if ends.isfinite().all() else tensor.nan_to_num(0, 0, 0).abs()).max())
