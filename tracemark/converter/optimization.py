"""What is done to an imported module once, whatever the target."""

from collections.abc import Mapping
from typing import TypeAlias

from torch.export import ExportedProgram

from tracemark.ir import Module
from tracemark.passes.manager import PassManager
from tracemark.passes.pipeline import optimization_passes

Precision: TypeAlias = str


def optimize(
    module: Module, programs: Mapping[str, ExportedProgram], precision: Precision | None, manager: PassManager
) -> None:
    manager.run(module, optimization_passes())
