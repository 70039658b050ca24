"""Turns a policy into a choice for each op."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from tracemark.ir import Module, Op, Value
from tracemark.ir.constants import Constant
from tracemark.ir.types import is_half
from tracemark.passes.precision.application import AS_WRITTEN
from tracemark.passes.precision.boundaries import cheaper_narrow
from tracemark.passes.precision.choice import Calibration, Choice
from tracemark.passes.precision.formats import FLOATS, QUANTIZATIONS, dtype_label
from tracemark.passes.precision.hazards import find_hazards
from tracemark.passes.precision.policy import Policy, Rule
from tracemark.passes.precision.quantizers import block_for
from tracemark.passes.precision.survey import Site, float_dtype, is_heavy, is_retypable, named_ops


def forced_choices(module: Module, rules: Iterable[Rule], own: torch.dtype) -> dict[Op, Choice]:
    """To apply before fusion, which would hide a norm's steps inside a kernel that computes in float32."""
    rules, choices = list(rules), {}
    for entry, _, op in named_ops(module):
        rule = next((rule for rule in reversed(rules) if rule.matches(entry, op)), None)
        if rule and rule.force and rule.precision in FLOATS and is_retypable(op) and float_dtype(op) == own:
            choices[op] = Choice(rule.precision, _asked_by(rule))
    return choices


def _asked_by(rule: Rule | None) -> str:
    return f"the rule {rule} asks for it" if rule else "the policy asks for it"


@dataclass(frozen=True, slots=True)
class Request:
    """What the policy asks of one op."""

    choice: Choice
    rule: Rule | None


class Planner:
    def __init__(
        self, module: Module, policy: Policy, own: torch.dtype, author_casts: Mapping[str, Collection[str]]
    ) -> None:
        self.module, self.policy, self.own = module, policy, own
        self._author_casts = author_casts
        self.entries = {op: entry for entry, _, op in named_ops(module)}
        self.requests = {op: self._request(entry, op) for op, entry in self.entries.items() if self._is_open(op)}
        self.sites = {op: site for op in self.entries if (site := Site.of(op))}
        self.readers: dict[Constant, list[Op]] = defaultdict(list)
        for op, site in self.sites.items():
            self.readers[site.stored].append(op)
        self.hazards: dict[Op, str] = {}

    def _is_open(self, op: Op) -> bool:
        """An op in another dtype than the model's own is the author's choice, or has been forced already."""
        return is_retypable(op) and float_dtype(op) == self.own and not op.notes

    def _request(self, entry: str, op: Op) -> Request:
        rules = [rule for rule in self.policy.rules if rule.matches(entry, op)]
        names = [dtype_label(self.own), self.policy.precision, *(rule.precision for rule in rules)]
        floats, rule = next(name for name in reversed(names) if name in FLOATS), rules[-1] if rules else None
        if names[-1] in QUANTIZATIONS and Site.of(op):
            return Request(Choice(floats, _asked_by(rule), names[-1]), rule)
        rule = next((rule for rule in reversed(rules) if rule.precision in FLOATS), None)
        is_asked = rule is not None or self.policy.precision in FLOATS
        return Request(Choice(floats, _asked_by(rule) if is_asked else "it has no weight to quantise"), rule)

    def find_hazards(self, peaks: Mapping[Value, float]) -> None:
        wanted = {op: dtype for op, one in self.requests.items() if self._narrows(dtype := FLOATS[one.choice.floats])}
        for name, entry in self.module.entry_points.items() if wanted else ():
            found = find_hazards(entry.graph, wanted, self._author_casts.get(name, ()), peaks)
            self.hazards |= {op: why for op, why in found.items() if not ((r := self.requests[op].rule) and r.force)}

    def _narrows(self, dtype: torch.dtype) -> bool:
        return is_half(dtype) and dtype != self.own

    def safe(self, op: Op, choice: Choice) -> Choice:
        """The nearest to a choice that the op can take."""
        if op in self.hazards:
            choice = replace(choice, floats="fp32", reason=choice.reason if choice.quantization else self.hazards[op])
        if choice.quantization is None:
            return choice
        site, form = self.sites[op], QUANTIZATIONS[choice.quantization]
        if site.kind == "gather" and form.activations != "float" and len(self.readers[site.stored]) == 1:
            return replace(choice, quantization=form.weights_only, reason="a table has no activations to quantise")
        if site.kind == "conv" and (form.bits == 4 or form.activations in ("row", "tensor")):
            return replace(choice, quantization="int8", reason=f"{choice.quantization} has no form for a convolution")
        block = block_for(form, self.policy.block_size)
        if block and site.kind != "conv" and site.weight.type.shape[1] % block:
            reason = f"its rows of {site.weight.type.shape[1]} do not divide into blocks of {block}"
            is_blockwise = self.policy.block_size is not None
            return replace(choice, quantization=None if is_blockwise else "int8", reason=reason)
        return choice

    def choices(self, calibrations: Mapping[Op, Calibration], overrides: Mapping[Op, Choice]) -> dict[Op, Choice]:
        """A choice for every op that computes floats."""
        choices = {op: self.safe(op, overrides.get(op, one.choice)) for op, one in self.requests.items()}
        self._keep_ties(choices)
        self._spare_casts(choices)
        return {
            op: replace(choices[op], calibration=calibrations.get(op) if choices[op].quantization else None)
            if op in choices
            else Choice(dtype_label(float_dtype(op) or self.own), dict(op.notes).get("precision_reason", AS_WRITTEN))
            for op in self.entries
        }

    def _keep_ties(self, choices: dict[Op, Choice]) -> None:
        """A weight is stored once, so its readers take the finest form that any of them has."""

        def fineness(op: Op) -> tuple[float, int]:
            name = choices[op].quantization if op in choices else None
            return (QUANTIZATIONS[name].bits, QUANTIZATIONS[name].largest_code) if name else (float("inf"), 0)

        for weight, ops in self.readers.items():
            finest = max(ops, key=fineness)
            for op in ops:
                if fineness(op) < fineness(finest):
                    reason = f"it shares {weight.name or 'its weight'} with {finest.origins[-1]}"
                    name = choices[finest].quantization if finest in choices else None
                    choices[op] = replace(choices[op], quantization=name, reason=reason)

    def _spare_casts(self, choices: dict[Op, Choice]) -> None:
        wanted = {op for op, choice in choices.items() if self._narrows(FLOATS[choice.floats])}
        named = {op for op in wanted if (rule := self.requests[op].rule) and (rule.force or rule.kind or rule.line)}
        free = {op for op in wanted - named if not is_heavy(op)}
        narrow = (wanted - free) | {op for op in self.entries if op not in choices and is_half(float_dtype(op))}  # type: ignore[arg-type]
        for graph in self.module.graphs() if free else ():
            ops = free.intersection(graph.walk())
            for op in ops - cheaper_narrow(graph, ops, narrow, self.policy.convert_io):
                choices[op] = Choice("fp32", f"{choices[op].floats} would save it no cast")
