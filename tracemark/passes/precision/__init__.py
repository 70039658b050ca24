"""Precision assignment: a policy becomes a plan, and the plan is applied to the IR."""
