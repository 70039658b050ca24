"""Finds, without running the model, the weights that int4 would harm most for the space that it saves.

Rounding adds noise to a layer's result, and outliers in the weight add more. Where that result is later mixed with
those of other layers, as in a residual stream, it is one of `n` terms, and so causes about `1 / n²` of the squared
error that it would cause alone. That harm, divided by the number of weights, is what a byte spent on int8 would buy.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from tracemark.ir import Graph, Module, Op, Value
from tracemark.passes.precision.survey import Site, with_inner_ops

_USUAL_QUANTILE = 0.25
_LEAST_EXCESS = 6
"""How many times the usual harm makes a weight sensitive. The usual layers of a transformer differ by up to 5 times."""
_MOST_SHARE = 0.5
"""The share of the weights that may be called sensitive."""
_MEASURED_ROWS = 256


@dataclass(frozen=True, slots=True)
class _Weight:
    readers: Sequence[Op]
    size: int
    noise: float
    exposure: float
    """The share of its noise that reaches the outputs."""

    @property
    def harm(self) -> float:
        return self.noise * self.exposure / self.size

    def cause(self, usual: "_Weight") -> str:
        """Name what sets it apart most. Layers that get the same words can be packed into one product."""
        factors = {
            "few other layers dilute its error": self.exposure / usual.exposure,
            "it is small, so int8 costs little": usual.size / self.size,
            "its weight has outliers": self.noise / usual.noise,
        }
        return max(factors, key=factors.__getitem__)


def sensitive_layers(
    module: Module, sites: Mapping[Op, Site], candidates: Collection[Sequence[Op]], block: int
) -> dict[Op, str]:
    """Return the ops that should have int8, each with the reason. Each candidate is all the readers of one weight."""
    terms: dict[Op, int] = {}
    for entry in module.entry_points.values() if candidates else ():
        terms |= _terms_mixed_with(entry.graph, sites)
    measured = (
        _Weight(ops, sites[ops[0]].stored.numel, _noise(sites[ops[0]], block), min(terms[op] for op in ops) ** -2)
        for ops in candidates
    )
    weights = sorted((one for one in measured if 0 < one.noise < math.inf), key=lambda one: one.harm)
    if not weights:
        return {}
    # Each weight counts once here, or a huge table would make every layer look small.
    usual = weights[int(_USUAL_QUANTILE * len(weights))]
    room = _MOST_SHARE * sum(one.size for one in weights)
    reasons: dict[Op, str] = {}
    for one in reversed(weights):
        if one.harm >= _LEAST_EXCESS * usual.harm and one.size <= room:
            room -= one.size
            reasons |= dict.fromkeys(one.readers, f"int4 would harm it most for its size: {one.cause(usual)}")
    return reasons


def _noise(site: Site, block: int) -> float:
    """Return the power of the rounding error beside the weight's own, up to a factor. Steps follow a block's peak."""
    weight = site.weight.tensor()
    blocks = weight[:: max(1, len(weight) // _MEASURED_ROWS)].double().square().reshape(-1, block)
    return float(blocks.amax(1).mean() / blocks.mean())


def _terms_mixed_with(graph: Graph, sites: Collection[Op]) -> dict[Op, int]:
    """Return, for each op, the most layers whose results meet in one tensor that depends on the op."""
    # A set of layers is an int with a bit for each. A branch or a loop with layers inside counts as one layer.
    layers: dict[Value, int] = {}
    for index, op in enumerate(graph):
        mixed = 0 if op in sites else reduce(or_, (layers.get(value, 0) for value in op.reads()), 0)
        is_layer = any(one in sites for one in with_inner_ops(op))
        layers |= dict.fromkeys(op.results, mixed | is_layer << index)
    most = {value: mixed.bit_count() for value, mixed in layers.items()}
    terms: dict[Op, int] = {}
    for op in reversed(list(graph)):
        count = max((most[value] for value in op.results), default=0)
        most |= {value: max(most.get(value, 0), count) for value in op.reads()}
        terms |= dict.fromkeys(with_inner_ops(op), max(count, 1))
    return terms
