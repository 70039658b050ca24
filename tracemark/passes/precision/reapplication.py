"""Fits a stored plan to a module. The plan may have been edited, and the model or its weights changed."""

import math

import torch

from tracemark.errors import UsageError
from tracemark.ir import Module, Op
from tracemark.ir.types import is_half
from tracemark.passes.fusion.caches import own_caches
from tracemark.passes.precision.calibration import weight_norm
from tracemark.passes.precision.formats import FLOATS, INT8_CACHE, QUANTIZATIONS, Choice, dtype_label
from tracemark.passes.precision.hazards import RangeCheck
from tracemark.passes.precision.plan import PlanContents
from tracemark.passes.precision.policy import matches
from tracemark.passes.precision.quantizers import misfit
from tracemark.passes.precision.survey import Site, float_dtype, is_retypable, named_ops

_SAME_WEIGHT = 1e-4


def planned_choices(module: Module, plan: PlanContents) -> dict[Op, Choice]:
    ops = {key: op for _, key, op in named_ops(module)}
    if unplanned := next((key for key in ops if key not in plan.decisions), None):
        where = ops[unplanned].origins[-1]
        raise UsageError(f"the precision plan is for another model: it lacks {unplanned}, at {where}")
    planned = (key for key in plan.decisions if key.partition("/")[0] in module.entry_points)
    if absent := next((key for key in planned if key not in ops), None):
        raise UsageError(f"the precision plan is for another model: this one has no {absent}")
    choices = {op: plan.decisions[key].choice for key, op in ops.items()}
    faults = _out_of_range(module, plan, choices) | _unfit_caches(module, choices)
    for key, op in ops.items():
        if problem := _problem(op, choices[op], plan.policy.block_size) or faults.get(op):
            raise UsageError(f"the precision plan does not fit {key}, at {op.origins[-1]}: {problem}")
    return choices


def _out_of_range(module: Module, plan: PlanContents, choices: dict[Op, Choice]) -> dict[Op, str]:
    forcing = [rule for rule in plan.policy.rules if rule.force]
    wanted = {}
    for entry, _, op in named_ops(module):
        dtype = FLOATS.get(choices[op].floats, torch.float32)
        if is_half(dtype) and dtype != float_dtype(op) and not any(matches(rule, entry, op) for rule in forcing):
            wanted[op] = dtype
    checks = (RangeCheck(graph, wanted, {}) for graph in module.graphs() if wanted)
    return {op: reason for check in checks for op, reason in check.hazards.items() if op in wanted}


def _unfit_caches(module: Module, choices: dict[Op, Choice]) -> dict[Op, str]:
    ranges = {op: one.cache_ranges for op, one in choices.items() if one.cache_ranges is not None}
    faults = dict.fromkeys(ranges, f"it cannot take {INT8_CACHE} with these ranges")
    for ops in own_caches(module) if ranges else ():
        _, heads, _, features = ops[0].operands[1].shape
        are_alike = all(op in ranges and ranges[op].equal(ranges[ops[0]]) for op in ops)
        if are_alike and len(ranges[ops[0]]) == 2 * heads * features:
            faults = {op: fault for op, fault in faults.items() if op not in ops}
    return faults


def _problem(op: Op, choice: Choice, block_size: int | None) -> str | None:
    is_unchanged = choice.precision == dtype_label(float_dtype(op) or torch.float32)
    if not is_unchanged and not (is_retypable(op) and choice.floats in FLOATS):
        return f"it cannot take {choice.precision}"
    if choice.quantization is None:
        return None
    if (site := Site.of(op)) is None:
        return f"it cannot take {choice.precision}"
    if QUANTIZATIONS[choice.quantization].activations == "static" and site.kind != "gather" and not choice.calibration:
        return f"{choice.precision} needs ranges from samples"
    if choice.is_compensated:
        return (
            "its codes were fitted to samples, which a plan does not hold; convert with the policy and its samples "
            'again, or accept other codes by changing "compensated" to "nearest" in the plan'
        )
    if seen := choice.calibration:
        lengths = {len(vector) for vector in (seen.means, seen.balance) if vector is not None}
        is_same = math.isclose(weight_norm(site), seen.weight_norm, rel_tol=_SAME_WEIGHT)
        if not is_same or lengths - {site.weight.type.shape[1]}:
            return "its ranges were measured with other weights; give the samples again"
    return misfit(site, choice.quantization, block_size)
