"""The whole of precision assignment, around the fusion pass."""

import warnings
from collections.abc import Collection, Mapping
from functools import partial

import torch

from tracemark.errors import ConversionError, TracemarkWarning, UsageError
from tracemark.ir import Module, Op, Rewriter, interpreter
from tracemark.passes.dead_code import remove_dead_code
from tracemark.passes.manager import Pass
from tracemark.passes.precision.accuracy import Accuracy, measure
from tracemark.passes.precision.application import apply_choices, note_the_rest
from tracemark.passes.precision.calibration import Samples, calibrate, observe
from tracemark.passes.precision.choice import Choice
from tracemark.passes.precision.formats import FLOATS, QUANTIZATIONS, dtype_label
from tracemark.passes.precision.plan_format import Decision, PlanContents, encode_plan
from tracemark.passes.precision.planning import Planner, forced_choices
from tracemark.passes.precision.policy import Policy
from tracemark.passes.precision.quantizers import block_for
from tracemark.passes.precision.rule_checks import check_rules
from tracemark.passes.precision.search import search
from tracemark.passes.precision.simulation import Simulation
from tracemark.passes.precision.survey import Site, float_dtype, is_retypable, named_ops, own_dtype

_ASSIGN = "assign-precision"


def _note_as_written(module: Module, rewriter: Rewriter) -> None:
    note_the_rest(module, rewriter, own_dtype(module))


NOTE_PRECISION = Pass("note-precision", _note_as_written)


class Assignment:
    """Two passes: `force` goes before fusion, and `assign` after it."""

    def __init__(
        self, wanted: Policy | PlanContents, samples: Samples, author_casts: Mapping[str, Collection[str]]
    ) -> None:
        self._plan = wanted if isinstance(wanted, PlanContents) else None
        self._policy = wanted.policy if isinstance(wanted, PlanContents) else wanted
        self._samples, self._author_casts = samples, author_casts
        self.force, self.assign = Pass("force-precision", self._force), Pass(_ASSIGN, self._assign)

    def _force(self, module: Module, rewriter: Rewriter) -> None:
        self._own = own_dtype(module)
        if self._own not in FLOATS.values():
            raise ConversionError(
                f"{self._policy.precision} is not applied to a model in {dtype_label(self._own)}, whose author chose "
                "that range; call .float() on the model and its inputs first"
            )
        forced = [rule for rule in self._policy.rules if rule.force]
        self._spent = [rule for rule in forced if any(rule.matches(entry, op) for entry, _, op in named_ops(module))]
        # A budget counts the harm that forcing does, so it needs the outputs from before.
        budgeted = self._samples if self._spent and self._policy.budget else ()
        self._expected = [interpreter.run(module.entry_points[entry].graph, inputs) for entry, inputs in budgeted]
        apply_choices(module, rewriter, forced_choices(module, self._policy.rules if forced else (), self._own))

    def _assign(self, module: Module, rewriter: Rewriter) -> None:
        plan = self._plan or self._make_plan(module)
        self._apply(module, rewriter, _planned_choices(module, plan))
        note_the_rest(module, rewriter, self._own)
        module.precision_plan = encode_plan(plan)

    def _apply(self, module: Module, rewriter: Rewriter, choices: Mapping[Op, Choice]) -> None:
        policy = self._policy
        interface = (self._own, FLOATS[policy.precision]) if policy.convert_io else None
        apply_choices(
            module, rewriter, choices, policy.block_size, interface if len(set(interface or ())) > 1 else None
        )
        remove_dead_code(module, rewriter)

    def _make_plan(self, module: Module) -> PlanContents:
        policy, simulation = self._policy, Simulation(remember=self._policy.budget is not None)
        planner = Planner(module, policy, self._own, self._author_casts)
        seen = observe(planner, self._samples, simulation)
        planner.find_hazards(seen.peaks)
        check_rules(planner, [rule for rule in policy.rules if rule not in self._spent])
        calibrations = calibrate(planner, seen)
        choices, accuracy = planner.choices(calibrations, {}), None
        if policy.budget:
            trial = partial(self._trial, module, simulation, self._expected or seen.outputs)
            choices, accuracy = search(planner, calibrations, self._samples, simulation, trial)
        decisions = {}
        for _, key, op in named_ops(module):
            asked = planner.requests[op].choice if op in planner.requests else choices[op]
            where = op.origins[-1].source_location
            decisions[key] = Decision(choices[op], asked.precision, f"{where.file_name}:{where.line}" if where else "")
        if not policy.rules and not any(one.precision == policy.precision for one in choices.values()):
            message = f"no op takes {policy.precision}; print(program.precision_plan) says why"
            warnings.warn(message, TracemarkWarning, stacklevel=6)
        return PlanContents(policy, decisions, str(accuracy or ""))

    def _trial(
        self,
        module: Module,
        simulation: Simulation,
        expected: list[interpreter.Tensors],
        choices: Mapping[Op, Choice],
    ) -> Accuracy:
        assert self._policy.budget is not None
        copy = module.clone()
        twins = zip(named_ops(module), named_ops(copy), strict=True)
        self._apply(copy, Rewriter(_ASSIGN), {twin: choices[op] for (_, _, op), (_, _, twin) in twins})
        outputs, wanted = [], []
        for (name, inputs), reference in zip(self._samples, expected, strict=True):
            entry = copy.entry_points[name]
            given = [tensor.to(argument.dtype) for tensor, argument in zip(inputs, entry.graph.arguments, strict=True)]
            own = sum(output.updates is None for output in entry.outputs) or None
            outputs.append(interpreter.run(entry.graph, given, simulation)[:own])
            wanted.append(reference[:own])
        return measure(self._policy.budget, [name for name, _ in self._samples], outputs, wanted)


def _planned_choices(module: Module, plan: PlanContents) -> dict[Op, Choice]:
    ops = {key: op for _, key, op in named_ops(module)}
    planned = [key for key in plan.decisions if key.partition("/")[0] in module.entry_points]
    if unplanned := [key for key in ops if key not in plan.decisions]:
        raise UsageError(
            f"the precision plan is for another model: it lacks {unplanned[0]}, at {ops[unplanned[0]].origins[-1]}"
        )
    if absent := [key for key in planned if key not in ops]:
        raise UsageError(f"the precision plan is for another model: this one has no {absent[0]}")
    for key, op in ops.items():
        if problem := _misfit(op, plan.decisions[key].choice, plan.policy):
            raise UsageError(f"the precision plan does not fit {key}, at {op.origins[-1]}: {problem}")
    return {op: plan.decisions[key].choice for key, op in ops.items()}


def _misfit(op: Op, choice: Choice, policy: Policy) -> str | None:
    """A plan may have been edited, or the model's sizes changed."""
    is_unchanged = choice.precision == dtype_label(float_dtype(op) or torch.float32)
    if not is_unchanged and not (is_retypable(op) and choice.floats in FLOATS):
        return f"it cannot take {choice.precision}"
    if choice.quantization is None:
        return None
    site, form, seen = Site.of(op), QUANTIZATIONS[choice.quantization], choice.calibration
    if site is None or (site.kind == "conv" and (form.bits == 4 or form.activations in ("row", "tensor"))):
        return f"it cannot take {choice.precision}"
    if form.activations == "static" and site.kind != "gather" and seen is None:
        return f"{choice.precision} needs ranges from samples"
    width, block = site.weight.type.shape[1], block_for(form, policy.block_size)
    if block and site.kind != "conv" and width % block:
        return f"its rows of {width} do not divide into blocks of {block}"
    lengths = {len(vector) for vector in (seen.means, seen.balance) if vector is not None} if seen else set()
    return f"it has {width} input channels, and the plan {min(lengths - {width})}" if lengths - {width} else None
