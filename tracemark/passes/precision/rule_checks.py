"""A rule that does nothing is a mistake in the rule."""

import difflib
from collections.abc import Iterable

from tracemark.errors import UsageError
from tracemark.passes.precision.formats import QUANTIZATIONS
from tracemark.passes.precision.planning import Planner
from tracemark.passes.precision.policy import Rule, matches, selectors_of

_MOST_LISTED = 12


def check_rules(planner: Planner, rules: Iterable[Rule]) -> None:
    for rule in rules:
        matched = [op for op, entry in planner.entries.items() if matches(rule, entry, op)]
        if not matched:
            raise UsageError(f"the rule {rule} matches no op that computes floats; {_valid(planner, rule)}")
        if rule.precision in QUANTIZATIONS:
            if not any(op in planner.sites for op in matched):
                kinds = ", ".join(sorted({op.kind for op in planner.sites})) or "none"
                raise UsageError(f"the rule {rule} matches no op with a weight to quantise; those here are: {kinds}")
            continue
        decided = [op for op in matched if op in planner.requests and planner.requests[op].rule is rule]
        if decided and all(op in planner.hazards for op in decided):
            reason = planner.hazards[decided[0]]
            raise UsageError(f"all that the rule {rule} matches stays in fp32, as {reason}; add force to insist")


def _valid(planner: Planner, rule: Rule) -> str:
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
