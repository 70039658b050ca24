"""Runs the samples through the model as it is, and measures what the other precisions will have to hold."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from tracemark.errors import ConversionError, InputError
from tracemark.ir import EntryPoint, Module, Op, Value, interpreter
from tracemark.ir.interpreter import Tensors
from tracemark.passes.precision.formats import QUANTIZATIONS, Calibration
from tracemark.passes.precision.hazards import finite_peak
from tracemark.passes.precision.planning import Planner
from tracemark.passes.precision.simulation import Simulation
from tracemark.passes.precision.survey import Site
from tracemark.signatures.size_checker import SizeChecker
from tracemark.support.terminal import progress

Samples: TypeAlias = Sequence[tuple[str, Tensors]]
"""Example calls, each as an entry point's name with a tensor for each of its arguments, states included."""

_MIGRATION = 0.55
"""How much of a channel's excess moves from the activations into the weights."""
_LEAST_SPREAD = 2.0
_MOST_BALANCE = 64.0


@dataclass
class Observations:
    outputs: list[Tensors] = field(default_factory=list)
    peaks: dict[Value, float] = field(default_factory=dict)
    channels: dict[Value, "_Channels"] = field(default_factory=dict)
    cache_peaks: dict[Value, torch.Tensor] = field(default_factory=dict)
    """The peak of each head's features, in the keys and values that are asked for in int8."""


@dataclass(frozen=True, slots=True)
class _Channels:
    peaks: torch.Tensor
    sums: torch.Tensor
    rows: int


def with_carried_states(module: Module, samples: Samples) -> Samples:
    """Start each sample from the state that those before it left, as calls on one session do, if it fits that."""
    states: dict[str, torch.Tensor] = {}
    carried = []
    for name, inputs in samples if module.states else ():
        entry = module.entry_points[name]
        continued = tuple(states.get(one, given) for one, given in zip(entry.input_names, inputs, strict=True))
        inputs = continued if _fits(entry, continued) else inputs
        results = zip(entry.outputs, interpreter.run(entry.graph, inputs), strict=True)
        states |= {output.updates: result for output, result in results if output.updates in module.states}
        carried.append((name, inputs))
    return carried or samples


def _fits(entry: EntryPoint, inputs: Tensors) -> bool:
    shapes = {name: tuple(tensor.shape) for name, tensor in zip(entry.input_names, inputs, strict=True)}
    try:
        SizeChecker(entry.signature()).check(shapes, {})
    except InputError:
        return False
    return True


def needs_observing(planner: Planner) -> bool:
    """Return whether any decision depends on what `observe` records."""
    asked = {op: one.choice for op, one in planner.requests.items()}
    forms = (QUANTIZATIONS[choice.quantization] for choice in asked.values() if choice.quantization)
    narrows = any(planner.narrows(op, choice) for op, choice in asked.items())
    has_ranges = bool(planner.cache_requests) or any(form.activations != "float" for form in forms)
    return planner.policy.budget is not None or narrows or has_ranges


def observe(planner: Planner, samples: Samples, simulation: Simulation) -> Observations:
    """Run the samples, and record the outputs, each value's peak, and the channels of each linear layer's input."""
    seen = Observations()
    watched = {op.operands[0] for op, site in planner.sites.items() if site.kind == "linear"}
    caches = {cache for op in planner.cache_requests for cache in op.operands[1:3]}

    def record(tensors: Iterable[tuple[Value, torch.Tensor]]) -> None:
        for value, tensor in tensors:
            if not value.dtype.is_floating_point or not tensor.numel():
                continue
            seen.peaks[value] = max(seen.peaks.get(value, 0.0), finite_peak(tensor))
            if value in caches:
                peaks = tensor.float().nan_to_num(0, 0, 0).abs().amax((0, 2))
                seen.cache_peaks[value] = seen.cache_peaks.get(value, peaks).maximum(peaks)
            if value in watched:
                rows = tensor.flatten(0, -2).float().nan_to_num(0, 0, 0)
                new = _Channels(rows.abs().amax(0), rows.sum(0), len(rows))
                old = seen.channels.get(value)
                seen.channels[value] = (
                    _Channels(old.peaks.maximum(new.peaks), old.sums + new.sums, old.rows + new.rows) if old else new
                )

    def hook(op: Op, operands: Tensors, compute: Callable[..., Tensors]) -> Tensors:
        results = simulation(op, operands, compute)
        record((value, tensor) for value, tensor in zip(op.operands, operands, strict=True) if value.op is None)
        if op.kind != "constant" or op.result in watched:
            record(zip(op.results, results, strict=True))
        return results

    with progress("running the samples", len(samples)) as advance:
        for entry, inputs in samples:
            seen.outputs.append(interpreter.run(planner.module.entry_points[entry].graph, inputs, hook))
            advance(1)
    return seen


def calibrate(planner: Planner, seen: Observations) -> dict[Op, Calibration]:
    """Return the calibration of each op whose activations are to be quantised."""
    asked = {
        op: QUANTIZATIONS[name]
        for op, one in planner.requests.items()
        if (name := planner.safe(op, one.choice).quantization)
    }
    forms = {op: form for op, form in asked.items() if form.activations != "float" and op.kind != "gather"}
    if blind := [
        op for op, form in forms.items() if form.activations == "static" and not seen.peaks.get(op.operands[0])
    ]:
        name = planner.requests[blind[0]].choice.quantization
        if not seen.outputs:
            raise ConversionError(
                f"{name} takes its ranges from samples, and no samples were given; give real inputs as the policy's "
                "samples (--inputs, or --sample-text for an hf: model)"
            )
        raise ConversionError(
            f"{name} takes its ranges from samples, and none gives more than zeros to {blind[0].origins[-1]} in the "
            f"entry point {planner.entries[blind[0]]!r}; give samples that do, or a rule with another precision for it"
        )
    balances = _balances(planner, seen, [op for op, form in forms.items() if form.codes == torch.int8])
    calibrations = {}
    for op in (op for op in forms if op.operands[0] in seen.peaks):
        peak, means, balance = seen.peaks[op.operands[0]], None, balances.get(op)
        if planner.sites[op].kind == "linear":
            channels = seen.channels[op.operands[0]]
            means = _storable(channels.sums / channels.rows)
            peak = peak if balance is None else float((channels.peaks / balance).max())
        calibrations[op] = Calibration(
            peak, _useful_peak(op.result, seen.peaks), weight_norm(planner.sites[op]), means, balance
        )
    return calibrations


def weight_norm(site: Site) -> float:
    """Return a weight's norm, which tells retrained weights apart and, unlike a digest, is the same on any machine."""
    return float(site.weight.tensor().float().norm())


def _useful_peak(value: Value, peaks: Mapping[Value, float]) -> float:
    """Return the largest magnitude that the value must keep. What a ReLU is about to discard may as well saturate."""
    (reader, *others) = value.users or [None]
    return peaks.get(reader.result if isinstance(reader, Op) and reader.kind == "relu" and not others else value, 0.0)


def _balances(planner: Planner, seen: Observations, ops: Iterable[Op]) -> dict[Op, torch.Tensor]:
    """Return each layer's balance. Readers of one input share it, to quantise once. Tied weights get none."""
    groups: dict[Value, list[Op]] = {}
    for op in ops:
        if (
            op.operands[0] in seen.channels
            and op.kind != "conv"
            and len(planner.readers[planner.sites[op].stored]) == 1
        ):
            groups.setdefault(op.operands[0], []).append(op)
    balances: dict[Op, torch.Tensor] = {}
    for value, group in groups.items():
        peaks = seen.channels[value].peaks.clamp(min=1e-6)
        weights = torch.stack([planner.sites[op].weight.tensor().abs().amax(0).float() for op in group]).amax(0)
        balance = peaks**_MIGRATION / weights.clamp(min=1e-6) ** (1 - _MIGRATION)
        if peaks.max() > _LEAST_SPREAD * peaks.median():
            balance = (balance / balance.median()).clamp(1 / _MOST_BALANCE, _MOST_BALANCE)
            balances |= dict.fromkeys(group, _storable(balance))
    return balances


def _storable(vector: torch.Tensor) -> torch.Tensor:
    """Round a vector as a plan stores it, so that the saved plan gives the same bytes."""
    return vector.bfloat16().float()
