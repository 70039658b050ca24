"""Turns a policy into a choice for each op."""

import difflib
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import networkx
import torch

from tracemark.errors import UsageError
from tracemark.ir import Graph, Module, Op, Value
from tracemark.ir.constants import Constant
from tracemark.ir.graph import User
from tracemark.ir.types import is_half
from tracemark.passes.precision.formats import FLOATS, INT8_CACHE, QUANTIZATIONS, Calibration, Choice, dtype_label
from tracemark.passes.precision.hazards import (
    RangeCheck,
    filled_tables,
    needing_every_digit,
    rotation_tables,
    sensitive_ops,
    with_their_siblings,
)
from tracemark.passes.precision.notes import AS_WRITTEN, noted_reason
from tracemark.passes.precision.policy import Policy, Rule, matches, selectors_of
from tracemark.passes.precision.quantizers import int4_block, misfit
from tracemark.passes.precision.sensitivity import sensitive_layers
from tracemark.passes.precision.survey import Site, float_dtype, is_heavy, is_retypable, named_ops

OwnDtypes = Mapping[str, torch.dtype]
"""The dtype that each entry point was written in, by name."""

_WIDE, _NARROW = "wide", "narrow"
_MOST_LISTED = 12

_COUNTED_OPERANDS = {"cast": 0, "attention": 3, "rotary_embedding": 1}
"""How many operands count. Casts and attention's mask take any dtype, and rotations share their tables' casts."""


@dataclass(frozen=True, slots=True)
class Request:
    """What the policy asks of one op."""

    choice: Choice
    rule: Rule | None
    is_for_cache: bool = False

    @property
    def precision(self) -> str:
        return INT8_CACHE if self.is_for_cache else self.choice.precision

    @property
    def is_forced(self) -> bool:
        return self.rule is not None and self.rule.force


class Planner:
    """A chooser of each op's precision: what the policy requests, less what is unsafe or would only add casts."""

    def __init__(self, module: Module, policy: Policy, own: OwnDtypes) -> None:
        self.module, self.policy, self.own = module, policy, own
        self.entries = {op: entry for entry, _, op in named_ops(module)}
        self.sites = {op: site for op in self.entries if (site := Site.of(op))}
        self.readers: dict[Constant, list[Op]] = defaultdict(list)
        for op, site in self.sites.items():
            self.readers[site.stored].append(op)
        self.requests = {op: self._request(entry, op) for op, entry in self.entries.items() if self._is_open(op)}
        self.cache_requests = {op for op, one in self.requests.items() if one.precision == INT8_CACHE}
        self.caches: Mapping[Op, Choice] = {}
        """The choices for those requests, once the samples have been seen."""
        self.hazards: dict[Op, str] = {}
        """The ops that cannot take 16 bits, each with the reason."""
        self._unquantizable: dict[Op, str] = {}

    def _is_open(self, op: Op) -> bool:
        """Return whether the op is the planner's to decide: it has its entry point's dtype, and was not forced."""
        return is_retypable(op) and float_dtype(op) == self.own[self.entries[op]] and not noted_reason(op)

    def _request(self, entry: str, op: Op) -> Request:
        # A cache and the weights have their precisions apart, so a rule for one does not undo that of the other.
        ignored = QUANTIZATIONS if op.kind == "attention" else [INT8_CACHE]
        rules = [rule for rule in self.policy.rules if rule.precision not in ignored and matches(rule, entry, op)]
        names = [dtype_label(self.own[entry]), self.policy.precision, *(rule.precision for rule in rules)]
        floats = next(name for name in reversed(names) if name in FLOATS)
        if op.kind == "attention" and names[-1] == INT8_CACHE:
            rule = rules[-1] if rules else None
            return Request(Choice(floats, _asked_by(rule)), rule, is_for_cache=True)
        has_weight = is_heavy(op) and any(one.constant and not one.constant.is_small for one in op.operands)
        if names[-1] in QUANTIZATIONS and (op in self.sites or has_weight):
            rule = rules[-1] if rules else None
            return Request(Choice(floats, _asked_by(rule), names[-1]), rule)
        rule = next((rule for rule in reversed(rules) if rule.precision in FLOATS), None)
        is_asked = rule is not None or self.policy.precision in FLOATS
        lack = "it has no cache" if self.policy.precision == INT8_CACHE else "it has no large weight to quantise"
        return Request(Choice(floats, _asked_by(rule) if is_asked else lack), rule)

    def narrows(self, op: Op, choice: Choice) -> bool:
        return is_half(FLOATS[choice.floats]) and FLOATS[choice.floats] != self.own[self.entries[op]]

    def find_hazards(self, author_casts: Mapping[str, Collection[str]], peaks: Mapping[Value, float]) -> None:
        asked = {op: one.choice for op, one in self.requests.items() if not one.is_forced}
        wanted = {op: FLOATS[choice.floats] for op, choice in asked.items() if self.narrows(op, choice)}
        quantized = {op for op, choice in asked.items() if choice.quantization}
        for name, entry in self.module.entry_points.items():
            ops = [op for op in entry.graph.walk() if op.kind != "constant"]
            exact = needing_every_digit(ops, author_casts.get(name, ()))
            ranges = RangeCheck(entry.graph, wanted, peaks).hazards if wanted else {}
            found = with_their_siblings(ops, ranges | exact | sensitive_ops(ops))
            self.hazards |= {op: reason for op, reason in found.items() if op in wanted}
            self._unquantizable |= {
                op: reason for op, reason in (exact | rotation_tables(ops)).items() if op in quantized
            }
        self._unquantizable |= filled_tables(op for op in self.sites if op in quantized and op.kind == "gather")

    def safe(self, op: Op, choice: Choice) -> Choice:
        """Return the nearest to a choice that the op can take."""
        if choice.quantization:
            choice = self._quantizable(op, choice, choice.quantization)
        if op in self.hazards:
            choice = replace(choice, floats="fp32", reason=choice.reason if choice.quantization else self.hazards[op])
        # ONNX Runtime multiplies the two scales of a static layer, which underflows in 16 bits.
        is_static = choice.quantization and QUANTIZATIONS[choice.quantization].activations == "static"
        return replace(choice, floats="fp32") if is_static else choice

    def _quantizable(self, op: Op, choice: Choice, name: str) -> Choice:
        if op in self._unquantizable or op not in self.sites:
            why = self._unquantizable.get(op, "there is no quantised form for such a weight")
            return replace(choice, quantization=None, reason=why)
        site, form = self.sites[op], QUANTIZATIONS[name]
        if site.kind == "gather" and form.activations != "float" and len(self.readers[site.stored]) == 1:
            name, choice = form.weights_only, replace(choice, reason="a table has no activations to quantise")
        if (reason := misfit(site, name, self.policy.block_size)) is None:
            return replace(choice, quantization=name)
        return replace(
            choice, quantization=None if misfit(site, "int8", self.policy.block_size) else "int8", reason=reason
        )

    def choices(self, calibrations: Mapping[Op, Calibration], overrides: Mapping[Op, Choice]) -> dict[Op, Choice]:
        """Return a choice for every op that computes floats."""
        choices = {op: self.safe(op, overrides.get(op, one.choice)) for op, one in self.requests.items()}
        choices |= {op: self.safe(op, choice) for op, choice in self.caches.items()}
        self._keep_ties(choices)
        self._spare_casts(choices)
        return {
            op: replace(choices[op], calibration=calibrations.get(op) if choices[op].quantization else None)
            if op in choices
            else Choice(dtype_label(float_dtype(op) or torch.float32), noted_reason(op) or AS_WRITTEN)
            for op in self.entries
        }

    def sensitive_overrides(self) -> dict[Op, Choice]:
        """Return int8 for the weights that int4 would harm most. A weight that a rule decides is left as it has it."""

        def is_open(op: Op) -> bool:
            request = self.requests.get(op)
            return request is not None and not request.rule and self.safe(op, request.choice).quantization == "int4"

        candidates = [ops for ops in self.readers.values() if all(map(is_open, ops))]
        layers = {op: site for op, site in self.sites.items() if op not in self._unquantizable}
        reasons = sensitive_layers(self.module, layers, candidates, int4_block(self.policy.block_size))
        return {op: replace(self.requests[op].choice, quantization="int8", reason=why) for op, why in reasons.items()}

    def _keep_ties(self, choices: dict[Op, Choice]) -> None:
        """Give all readers of a weight the finest form that any of them has, since the weight is stored once."""

        def name_of(op: Op) -> str | None:
            return choices[op].quantization if op in choices else None

        def fineness(op: Op) -> tuple[float, int]:
            name = name_of(op)
            if name is None:
                return math.inf, 0
            form = QUANTIZATIONS[name]
            return form.bits, 0 if form.can_saturate else form.largest_code

        for weight, ops in self.readers.items():
            finest = max(ops, key=fineness)
            reason = f"it shares {weight.name or 'its weight'} with {finest.origins[-1]}"
            for op in (op for op in ops if fineness(op) < fineness(finest)):
                choices[op] = replace(choices[op], quantization=name_of(finest), reason=reason)

    def _spare_casts(self, choices: dict[Op, Choice]) -> None:
        wanted = {op for op, choice in choices.items() if self.narrows(op, choice)}
        # A rule that covers no heavy op can only be about the light ones.
        broad = {None, *(self.requests[op].rule for op in wanted if is_heavy(op))}
        free = {op for op in wanted if not is_heavy(op) and self.requests[op].rule in broad}
        free -= {op for op in free if self.requests[op].is_forced}
        fixed = (op for op in self.entries if op not in choices and is_half(float_dtype(op) or torch.float32))
        narrow = (wanted - free).union(fixed)
        for graph in self.module.graphs() if free else ():
            ops = free.intersection(graph.walk())
            for op in ops - _cheaper_narrow(graph, ops, narrow, self.policy.convert_io):
                choices[op] = Choice("fp32", f"{choices[op].floats} would save it no cast")


def forced_choices(module: Module, rules: Sequence[Rule], own: OwnDtypes) -> dict[Op, Choice]:
    """Return what forcing rules choose. It precedes fusion, which would hide a norm's steps in an fp32 kernel."""
    choices = {}
    for entry, _, op in named_ops(module) if any(rule.force for rule in rules) else ():
        rule = next((rule for rule in reversed(rules) if matches(rule, entry, op)), None)
        if rule and rule.force and rule.precision in FLOATS and is_retypable(op) and float_dtype(op) == own[entry]:
            choices[op] = Choice(rule.precision, _asked_by(rule))
    return choices


def check_rules(planner: Planner, rules: Iterable[Rule]) -> None:
    """Raise `UsageError` for a rule that would do nothing, which is a mistake in the rule."""
    for rule in rules:
        matched = [op for op, entry in planner.entries.items() if matches(rule, entry, op)]
        if not matched:
            raise UsageError(f"the rule {rule} matches no op that computes floats; {_valid_selectors(planner, rule)}")
        if rule.precision == INT8_CACHE and not any(op.kind == "attention" for op in matched):
            raise UsageError(f"the rule {rule} matches no attention")
        if rule.precision in QUANTIZATIONS:
            if not any(op in planner.sites for op in matched):
                kinds = ", ".join(sorted({op.kind for op in planner.sites})) or "none"
                raise UsageError(f"the rule {rule} matches no op with a weight to quantise; those here are: {kinds}")
            continue
        decided = [op for op in matched if op in planner.requests and planner.requests[op].rule is rule]
        if decided and all(op in planner.hazards for op in decided):
            reason = planner.hazards[decided[0]]
            raise UsageError(f"all that the rule {rule} matches stays in fp32, as {reason}; add force to insist")


def _asked_by(rule: Rule | None) -> str:
    return f"the rule {rule} asks for it" if rule else "the policy asks for it"


def _valid_selectors(planner: Planner, rule: Rule) -> str:
    origins = [origin for op in planner.entries for origin in op.origins]
    valid = {
        "entrypoint": set(planner.module.entry_points),
        "module": {origin.module_path for origin in origins} - {""},
        "kind": {op.kind for op in planner.entries},
        "line": {f"{one.file_name}:{one.line}" for origin in origins if (one := origin.source_location)},
    }
    parts = []
    for name, text in selectors_of(rule).items():
        is_long = name != "kind" and len(valid[name]) > _MOST_LISTED
        listed = difflib.get_close_matches(text, valid[name], _MOST_LISTED, 0) if is_long else sorted(valid[name])
        parts.append(f"{'the nearest' if is_long else 'the valid'} values of {name} are: {', '.join(listed) or 'none'}")
    return "; ".join(parts)


def _cheaper_narrow(graph: Graph, free: Collection[Op], narrow: Collection[Op], narrow_ends: bool) -> set[Op]:
    """Return the `free` ops that should join the `narrow` ones to need the fewest casts, which is a minimum cut."""
    # A tie goes to the wide side, as a residual stream wants.

    def side(member: User | None) -> object:
        if member is None or member is graph.end:
            return _NARROW if narrow_ends else _WIDE
        return member if member in free else _NARROW if member in narrow else _WIDE

    network: networkx.DiGraph[object] = networkx.DiGraph()
    network.add_nodes_from((_WIDE, _NARROW))
    for value in (*graph.arguments, *(result for op in graph.walk() for result in op.results)):
        members = dict.fromkeys(map(side, (value.op, *filter(lambda user: _cares(user, value), value.users))))
        if value.dtype.is_floating_point and not value.constant and members.keys() - {_WIDE, _NARROW}:
            # One cast serves all of a value's readers, so the value is cut once if its members disagree at all.
            network.add_edge((value, "in"), (value, "out"), capacity=1)
            network.add_edges_from((member, (value, "in")) for member in members)
            network.add_edges_from(((value, "out"), member) for member in members)
    flow = networkx.algorithms.flow.boykov_kolmogorov
    _, (_, narrowed) = networkx.minimum_cut(network, _WIDE, _NARROW, flow_func=flow)
    return {member for member in narrowed if isinstance(member, Op)}


def _cares(user: User, value: Value) -> bool:
    if isinstance(user, Op) and user.kind in _COUNTED_OPERANDS:
        return value in user.operands[: _COUNTED_OPERANDS[user.kind]]
    return True
