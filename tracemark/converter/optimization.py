"""What is done to an imported module once, whatever the target."""

from collections.abc import Mapping
from typing import TypeAlias

from torch.export import ExportedProgram

from tracemark.converter.author_casts import nodes_cast_to_float32
from tracemark.converter.samples import bound_samples
from tracemark.errors import UsageError
from tracemark.ir import Module
from tracemark.ir.interpreter import Tensors
from tracemark.passes.manager import PassManager
from tracemark.passes.pipeline import optimization_passes
from tracemark.passes.precision.assignment import Assignment
from tracemark.passes.precision.plan import Plan
from tracemark.passes.precision.policy import Policy

Precision: TypeAlias = str | Policy | Plan


def optimize(
    module: Module, programs: Mapping[str, ExportedProgram], precision: Precision | None, manager: PassManager
) -> list[tuple[str, Tensors]]:
    """Run the passes, and give the precision's samples as arguments of their entry points."""
    if not isinstance(precision, str | Policy | Plan | None):
        raise UsageError(f"precision takes a name such as 'fp16', a Policy or a Plan, not {precision!r}")
    assignment, samples = None, []
    if isinstance(precision, Plan):
        assignment = Assignment(precision._contents, (), {})
    elif precision is not None:
        policy = Policy(precision) if isinstance(precision, str) else precision
        samples = bound_samples(module, programs, policy.samples)
        assignment = Assignment(policy, samples, {name: nodes_cast_to_float32(one) for name, one in programs.items()})
    manager.run(module, optimization_passes(assignment))
    return samples
