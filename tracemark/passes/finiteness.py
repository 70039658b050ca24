"""Proves that a tensor can hold no NaN and no infinity, by bounding its magnitude from the weights on.

Some quick kernels turn a NaN into a number, so the graph puts it back, at the cost of a few nodes for each. A model
that reads tokens seldom needs those: its table is finite, each norm bounds its result, and no layer can then overflow.
"""

import math
from collections.abc import Callable, Collection
from functools import partial

import torch

from tracemark.ir import Builder, Module, Op, Rewriter, Value
from tracemark.ir.matching import REARRANGING, uniform_number

_LARGEST_CACHED = 1e10
"""The bound that is tried for the states. It holds if they start within it, and no call can then take them beyond."""
_ROUNDING = 1.01
_LARGEST_TO_CENTRE = 1e15
"""Up to here the squares of a layer norm cannot overflow, which would leave it the difference of two infinities."""


def prove_finite(module: Module, rewriter: Rewriter) -> None:
    """Mark each `quantized_linear` whose input is certain to be finite, so that it need not restore a NaN.

    Before:
        rows = gather(table, ids, axis=0)
        y = quantized_linear(rows, codes, scales, bits=8, ...)
    After:
        y = quantized_linear(rows, codes, scales, bits=8, ..., is_finite=True)
    """
    finite = finite_values(module)
    for op in [op for op in module.walk() if _drops_nan(op) and op.operands[0] in finite]:
        rewriter.rewrite(op, _marked)


def finite_values(module: Module) -> set[Value]:
    """Return the values that are certain to be finite. This reads the weights, which pays only if some are codes."""
    if not any(_drops_nan(op) or op.kind == "round_cache" for op in module.walk()):
        return set()
    states = {name for name, initial in module.states.items() if initial.peak <= _LARGEST_CACHED}
    bounds = _bounds(module, states)
    updates = (zip(entry.outputs, entry.graph.results, strict=True) for entry in module.entry_points.values())
    written = (result for pairs in updates for output, result in pairs if output.updates in states)
    # The parts of a partitioned module may pass a state on under another name.
    if module.routes or not all(bounds.get(result, math.inf) <= _LARGEST_CACHED for result in written):
        bounds = _bounds(module, ())
    return set(bounds)


def _drops_nan(op: Op) -> bool:
    return op.kind == "quantized_linear" and op["activations"] == "float"


def _marked(b: Builder, op: Op) -> Value:
    return b.build(op.kind, *op.operands, **{**op.attributes, "is_finite": True}).result


def _bounds(module: Module, states: Collection[str]) -> dict[Value, float]:
    """Return a bound on the magnitude of each float that has one, given that these states are within theirs."""
    bounds: dict[Value, float] = {}

    def bound_of(value: Value) -> float:
        if value.dtype.is_floating_point:
            return value.constant.peak if value.constant else bounds.get(value, math.inf)
        return 1.0 if value.dtype == torch.bool else 2.0 ** (8 * value.dtype.itemsize)

    for graph in module.graphs():
        bounds |= {one: _LARGEST_CACHED for one in graph.arguments if one.name in states}
        for op in graph:
            if op.kind not in _RULES or not op.result.dtype.is_floating_point:
                continue
            # Constants come last, so that a weight is read only if the rest is finite.
            if all(bound_of(one) < math.inf for one in sorted(op.operands, key=lambda one: bool(one.constant))):
                bound = _RULES[op.kind](op, *map(bound_of, op.operands))
                if bound < torch.finfo(op.result.dtype).max:
                    bounds[op.result] = bound
    return bounds


def _terms(value: Value, axes: int = 1) -> float:
    """Return the number of elements on a value's last axes, or infinity if that is not fixed."""
    return math.prod(size if isinstance(size, int) else math.inf for size in value.shape[-axes:])


def _product(op: Op, x: float, weight: float, bias: float = 0.0) -> float:
    return _ROUNDING * (_terms(op.operands[0]) * x * weight + bias)


def _quantized_product(op: Op, x: float, codes: float, scales: float, bias: float = 0.0) -> float:
    return _product(op, x, codes * scales, bias) if _drops_nan(op) else math.inf


def _norm(largest: float, op: Op, x: float, weight: float, bias: float = 0.0) -> float:
    if x > largest or op["epsilon"] < torch.finfo(torch.float32).tiny:
        return math.inf
    return _ROUNDING * (math.sqrt(_terms(op.operands[1], op.operands[1].rank)) * weight + bias)


def _attention(op: Op, q: float, k: float, v: float, *mask: float) -> float:
    """Bound a mean of the values. A query that sees no key must give zeros, and not NaN."""
    is_plain = not mask or (op.operands[3].dtype == torch.bool and op["zero_blind_rows"])
    scores = _product(op, q, k) * max(1.0, abs(op["scale"]))
    return _ROUNDING * v if is_plain and scores < torch.finfo(op.result.dtype).max / 2 else math.inf


def _quotient(op: Op, x: float, _: float) -> float:
    divisor = uniform_number(op.operands[1])
    return _ROUNDING * x / abs(divisor) if divisor else math.inf


_RULES: dict[str, Callable[..., float]] = {
    **dict.fromkeys((*REARRANGING, "gather", "neg", "relu", "gelu"), lambda op, x, *_: x),
    **dict.fromkeys(("sigmoid", "tanh", "sin", "cos"), lambda op, x: _ROUNDING),
    **dict.fromkeys(("add", "sub"), lambda op, a, b: _ROUNDING * (a + b)),
    **dict.fromkeys(("linear", "matmul"), _product),
    "round_cache": lambda op, x: 2 * x,
    "cast": lambda op, x: _ROUNDING * x,
    "concat": lambda op, *parts: max(parts),
    "where": lambda op, _, a, b: max(a, b),
    "mul": lambda op, a, b: _ROUNDING * a * b,
    "div": _quotient,
    "quantized_linear": _quantized_product,
    "quantized_gather": lambda op, _, codes, scales: _ROUNDING * codes * scales,
    "rms_norm": partial(_norm, math.inf),
    "layer_norm": partial(_norm, _LARGEST_TO_CENTRE),
    "rotary_embedding": lambda op, x, cos, sin: _ROUNDING * x * max(1.0, cos + sin),
    "attention": _attention,
}
"""Each takes an op and a finite bound for each operand, and gives one for the result."""
