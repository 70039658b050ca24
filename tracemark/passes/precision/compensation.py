"""Rounds int4 weights so that each layer keeps its results on the samples, in the manner of GPTQ.

A row of errors `e` changes a layer's result by `e · x`, whose mean square is `e H eᵀ` if `H` holds the second moments
of the inputs `x`. With `H = L Lᵀ` that is `|e L|²`. `L` is triangular, so the channels can be rounded one at a time,
each to the code that best cancels what the channels before it left.

The samples run side by side, an op at a time. So a layer's moments are dropped before the next layer's are gathered.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tracemark.ir import Graph, Op, interpreter
from tracemark.ir.constants import Constant, Stored
from tracemark.ir.interpreter import Tensors
from tracemark.passes.precision.calibration import Samples
from tracemark.passes.precision.formats import FLOATS, Choice, Rounding
from tracemark.passes.precision.planning import Planner
from tracemark.passes.precision.quantizers import INT4_CODES, fitted_scales, int4_block
from tracemark.passes.precision.simulation import Simulation
from tracemark.passes.precision.survey import with_inner_ops
from tracemark.support.terminal import progress

_LEAST_DAMPING, _DAMPING_BY_SCARCITY = 0.05, 0.1
"""Every channel is credited with some of the mean power, and with more when there are few rows for so many channels."""
_CHANNELS_AT_ONCE = 64
_CHUNK_ELEMENTS = 1 << 24


@dataclass(eq=False)
class _Layer:
    """A weight, with the sum of the outer products of the rows that its readers have been given so far."""

    weight: Constant
    readers: Sequence[Op]
    products: Tensor | None = None
    rows: int = 0

    def add(self, x: Tensor) -> None:
        rows = x.reshape(-1, x.shape[-1]).float().nan_to_num(0, 0, 0)
        self.products = rows.T @ rows if self.products is None else self.products.addmm_(rows.T, rows)
        self.rows += len(rows)

    def take_moments(self) -> Tensor | None:
        """Return the damped moments, in units of their mean power, or None if the samples showed nothing."""
        products, self.products = self.products, None
        if products is None or not 0 < (power := products.diagonal().mean()) < torch.inf:
            return None
        products.div_(power).diagonal().add_(_LEAST_DAMPING + _DAMPING_BY_SCARCITY * len(products) / self.rows)
        return products


def with_compensation(planner: Planner, choices: Mapping[Op, Choice], samples: Samples) -> dict[Op, Choice]:
    """Return the choices, with compensated codes for each linear layer in int4 that the samples reach."""
    layers, chosen = list(_layers(planner, choices)), dict(choices)
    if not layers or not samples:
        return chosen
    block = int4_block(planner.policy.block_size)
    with progress("rounding the weights", len(layers)) as advance:
        for layer in _as_measured(planner, layers, samples):
            if (moments := layer.take_moments()) is not None:
                stored = _compensated(layer.weight, moments, block, FLOATS[choices[layer.readers[0]].floats])
                for op in layer.readers:
                    chosen[op] = replace(choices[op], rounding=Rounding.COMPENSATED, compensated=stored)
            advance(1)
    return chosen


def _layers(planner: Planner, choices: Mapping[Op, Choice]) -> Iterator[_Layer]:
    """Yield the weights whose readers all multiply by them alike. Looking up a row needs its nearest codes."""
    for ops in planner.readers.values():
        site, floats = planner.sites[ops[0]], choices[ops[0]].floats
        uses = {
            (planner.sites[op].kind, planner.sites[op].weight, choices[op].precision, choices[op].floats) for op in ops
        }
        if uses == {("linear", site.weight, "int4", floats)}:
            yield _Layer(site.weight, ops)


def _as_measured(planner: Planner, layers: Sequence[_Layer], samples: Samples) -> Iterator[_Layer]:
    """Run the samples, and yield each layer as soon as its last reader has seen them all."""
    by_reader, simulation = {op: layer for layer in layers for op in layer.readers}, Simulation()
    passed: set[Op] = set()

    def hook(op: Op, operands: Tensors, compute: Callable[..., Tensors]) -> Tensors:
        if op in by_reader:
            by_reader[op].add(operands[0])
        return simulation(op, operands, compute)

    for name, entry in planner.module.entry_points.items():
        for op in _side_by_side(entry.graph, [inputs for sampled, inputs in samples if sampled == name], hook):
            for reader in filter(by_reader.__contains__, with_inner_ops(op)):
                passed.add(reader)
                if passed.issuperset(by_reader[reader].readers):
                    yield by_reader[reader]


def _side_by_side(graph: Graph, calls: Sequence[Tensors], hook: interpreter.Hook) -> Iterator[Op]:
    """Run the graph on all the calls, and yield each op once every call has run it. Each weight is read once."""
    read: dict[Op, Tensors] = {}

    def sharing(op: Op, operands: Tensors, compute: Callable[..., Tensors]) -> Tensors:
        if op.kind != "constant":
            return hook(op, operands, compute)
        if op not in read:
            read[op] = compute()
        return read[op]

    runs = [interpreter.steps(graph, inputs, sharing) for inputs in calls]
    for op in graph:
        for run in runs:
            next(run)
        read.clear()
        yield op


def _compensated(weight: Constant, moments: Tensor, block: int, floats: torch.dtype) -> tuple[Constant, Constant]:
    """Return a weight's codes and scales."""
    values, power = weight.tensor(), moments.diagonal()
    scales = fitted_scales(weight.name, block, floats, values, power)
    # Rounding goes from the last channel to the first, so the strongest have the most others to make up for them.
    order = power.argsort(stable=True)
    factor = torch.linalg.cholesky(moments[order][:, order])
    carry = (factor / factor.diagonal()).T.contiguous()
    codes, rows = torch.empty(values.shape, dtype=torch.int8), max(1, _CHUNK_ELEMENTS // len(order))
    for part, steps, into in zip(values.split(rows), scales.split(rows), codes.split(rows), strict=True):
        into.T[order] = _rounded_in_turn(part.T[order].float(), steps.T[order // block].float(), carry)
    return Stored(codes, weight.name), Stored(scales, weight.name and f"{weight.name}.scales")


def _rounded_in_turn(channels: Tensor, steps: Tensor, carry: Tensor) -> Tensor:
    """Round a weight that has a row for each input channel. Row `i` takes on `carry[i, j]` of a later row's error."""
    codes, errors = torch.empty_like(channels), torch.empty_like(channels)
    for end in range(len(channels), 0, -_CHANNELS_AT_ONCE):
        start = max(0, end - _CHANNELS_AT_ONCE)
        # One product brings in the errors of all the groups that are done.
        aims = channels[start:end].addmm(carry[start:end, end:], errors[end:])
        for row in reversed(range(start, end)):
            aim, step = aims[row - start].addmv_(errors[row + 1 : end].T, carry[row, row + 1 : end]), steps[row]
            codes[row] = aim.div_(step).round_().clamp_(*INT4_CODES)
            torch.addcmul(channels[row], aim, step, value=-1, out=errors[row])
    return codes.to(torch.int8)
