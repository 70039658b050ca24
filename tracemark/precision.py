"""The policies, budgets and plans that `Converter.convert(precision=...)` takes in place of a name."""

from tracemark.support.dependencies import naming_missing_packages

with naming_missing_packages():
    from tracemark.passes.precision.plan import Plan
    from tracemark.passes.precision.policy import Budget, Policy, Rule

__all__ = ["Budget", "Plan", "Policy", "Rule"]
