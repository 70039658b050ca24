"""What is done to an imported module once, whatever the target."""

from collections.abc import Mapping
from typing import TypeAlias

from torch.export import ExportedProgram

from tracemark.converter.author_casts import nodes_cast_to_float32
from tracemark.converter.samples import bound_samples
from tracemark.errors import UsageError
from tracemark.ir import Module
from tracemark.passes.manager import PassManager
from tracemark.passes.pipeline import optimization_passes
from tracemark.passes.precision.assignment import Assignment
from tracemark.passes.precision.plan import Plan
from tracemark.passes.precision.policy import Policy

Precision: TypeAlias = str | Policy | Plan


def optimize(
    module: Module, programs: Mapping[str, ExportedProgram], precision: Precision | None, manager: PassManager
) -> None:
    manager.run(module, optimization_passes(None if precision is None else _assignment(module, programs, precision)))


def _assignment(module: Module, programs: Mapping[str, ExportedProgram], precision: Precision) -> Assignment:
    if isinstance(precision, Plan):
        return Assignment(precision._contents, (), {})
    if not isinstance(precision, str | Policy):
        raise UsageError(f"precision takes a name such as 'fp16', a Policy or a Plan, not {precision!r}")
    policy = Policy(precision) if isinstance(precision, str) else precision
    casts = {name: nodes_cast_to_float32(program) for name, program in programs.items()}
    return Assignment(policy, bound_samples(module, programs, policy.samples), casts)
