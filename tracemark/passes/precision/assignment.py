"""Runs the passes that give ops their precision: `force-precision` before fusion, and `assign-precision` after.

The first applies the rules that have `force`. The second plans the other ops, and applies that plan. Both rewrite ops
through `application`. This is "int8" on one layer.

Before:

    t0 = constant(value=weight(float32[64, 64], 'a.weight'))
    t2 = linear(x, t0)

After:

    t0 = constant(value=weight(int8[64, 64], 'a.weight'))
    t1 = constant(value=weight(float32[64, 1], 'a.weight.scales'))
    t2 = quantized_linear(x, t0, t1, bits=8, activations='float', input_scale=0.0, tied=False)
"""

from collections.abc import Collection, Mapping
from functools import partial
from itertools import compress

import torch

from tracemark.errors import ConversionError, UsageError, warn
from tracemark.ir import Module, Op, Rewriter, interpreter
from tracemark.passes.cleanup import remove_dead_code
from tracemark.passes.manager import Pass
from tracemark.passes.precision.application import apply_choices
from tracemark.passes.precision.caches import cache_choices
from tracemark.passes.precision.calibration import Samples, calibrate, needs_observing, observe, with_carried_states
from tracemark.passes.precision.compensation import with_compensation
from tracemark.passes.precision.formats import FLOATS, Choice
from tracemark.passes.precision.plan import Decision, PlanContents, encode_plan
from tracemark.passes.precision.planning import OwnDtypes, Planner, check_rules, forced_choices
from tracemark.passes.precision.policy import Policy, Rule, matches
from tracemark.passes.precision.reapplication import planned_choices
from tracemark.passes.precision.search import search
from tracemark.passes.precision.simulation import Accuracy, Simulation, measure
from tracemark.passes.precision.survey import named_ops, own_dtype

_ASSIGN = "assign-precision"


class Assignment:
    """The passes `force` and `assign` for one conversion, with what the first finds out for the second."""

    def __init__(
        self, wanted: Policy | PlanContents, samples: Samples, author_casts: Mapping[str, Collection[str]]
    ) -> None:
        self._plan = wanted if isinstance(wanted, PlanContents) else None
        self._policy = wanted.policy if isinstance(wanted, PlanContents) else wanted
        self._samples, self._author_casts = samples, author_casts
        self._own: OwnDtypes = {}
        self._forcing: list[Rule] = []
        self._expected: list[interpreter.Tensors] = []
        self.force, self.assign = Pass("force-precision", self._force), Pass(_ASSIGN, self._assign)

    def _force(self, module: Module, rewriter: Rewriter) -> None:
        policy, self._own = self._policy, {name: own_dtype(entry.graph) for name, entry in module.entry_points.items()}
        if torch.float64 in self._own.values():
            raise ConversionError(
                f"{policy.precision} is not applied to a model in fp64, whose author chose that range; "
                "call .float() on the model and its inputs first"
            )
        if policy.budget and (unsampled := module.entry_points.keys() - {name for name, _ in self._samples}):
            raise UsageError(f"a budget needs samples for every entry point, and {min(unsampled)!r} has none")
        self._samples = with_carried_states(module, self._samples)
        forced = (rule for rule in policy.rules if rule.force)
        self._forcing = [rule for rule in forced if any(matches(rule, entry, op) for entry, _, op in named_ops(module))]
        if self._forcing and policy.budget:
            # A budget counts the harm that forcing does, so it needs the outputs from before.
            self._expected = [interpreter.run(module.entry_points[name].graph, given) for name, given in self._samples]
        apply_choices(module, rewriter, forced_choices(module, policy.rules, self._own))

    def _assign(self, module: Module, rewriter: Rewriter) -> None:
        plan, choices = (self._plan, planned_choices(module, self._plan)) if self._plan else self._make_plan(module)
        self._apply(module, rewriter, choices)
        module.precision_plan = encode_plan(plan)

    def _apply(self, module: Module, rewriter: Rewriter, choices: Mapping[Op, Choice]) -> None:
        interface = (self._own, FLOATS[self._policy.precision]) if self._policy.convert_io else None
        apply_choices(module, rewriter, choices, self._policy.block_size, interface)
        remove_dead_code(module, rewriter)

    def _make_plan(self, module: Module) -> tuple[PlanContents, dict[Op, Choice]]:
        policy, simulation = self._policy, Simulation(remember=self._policy.budget is not None)
        planner = Planner(module, policy, self._own)
        seen = observe(planner, self._samples if needs_observing(planner) else (), simulation)
        planner.find_hazards(self._author_casts, seen.peaks)
        check_rules(planner, [rule for rule in policy.rules if rule not in self._forcing])
        calibrations, planner.caches = calibrate(planner, seen), cache_choices(planner, seen.cache_peaks)
        if policy.budget:
            # Codes that were fitted to the samples would flatter a budget, which is measured on the same ones.
            trial = partial(self._trial, module, simulation, self._expected or seen.outputs)
            choices, accuracy = search(planner, calibrations, self._samples, simulation, trial)
        else:
            choices, accuracy = planner.choices(calibrations, planner.sensitive_overrides()), None
            choices = with_compensation(planner, choices, self._samples)
        decisions = {}
        for _, key, op in named_ops(module):
            asked = planner.requests[op] if op in planner.requests else choices[op]
            where = op.origins[-1].source_location
            decisions[key] = Decision(choices[op], asked.precision, f"{where.file_name}:{where.line}" if where else "")
        if not policy.rules and not any(one.precision == policy.precision for one in choices.values()):
            warn(f"no op takes {policy.precision}; print(program.precision_plan) says why")
        return PlanContents(policy, decisions, str(accuracy or "")), choices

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
            own = [output.updates is None for output in entry.outputs]
            scored = own if any(own) else [True] * len(own)
            outputs.append(tuple(compress(interpreter.run(entry.graph, given, simulation), scored)))
            wanted.append(tuple(compress(reference, scored)))
        return measure(self._policy.budget, [name for name, _ in self._samples], outputs, wanted)
