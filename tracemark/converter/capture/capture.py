"""What tracing a module gives, before that is checked for what a graph would silently lose."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch.export import ExportedProgram

from tracemark.converter.capture.dry_run import Retracer
from tracemark.converter.capture.module_state import Attribute
from tracemark.converter.capture.size_questions import Question


@dataclass(frozen=True, slots=True)
class Capture:
    program: ExportedProgram
    questions: Sequence[Question]
    changes: Sequence[Attribute]
    """The attributes that the call changed."""
    was_simulated: bool = False
    """Whether the module was only simulated, as in a strict export, so that its changes have not been seen."""
    retracer: Retracer | None = None
    """A way to trace the module again, which only Tracemark's own tracer has."""
