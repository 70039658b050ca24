"""The debugger. Reading records needs neither torch nor onnx, so each job is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tracemark.debugging.reading import parse_debug_infos, read_debug_infos
from tracemark.debuginfo.locations import Origin, Position, Refusal, SourceLocation
from tracemark.debuginfo.records import DebugInfoRecord, Metadata, MetadataValue, OperationRecord
from tracemark.support.dependencies import naming_missing_packages

if TYPE_CHECKING:
    from tracemark.debugging.comparing.compare import compare
    from tracemark.debugging.comparing.comparison import Comparison, Verdict
    from tracemark.debugging.diffing.changes import Difference
    from tracemark.debugging.diffing.diff import diff
    from tracemark.debugging.explaining.explain import explain
    from tracemark.debugging.explaining.explanation import Explanation
    from tracemark.debugging.inspecting.inspect import inspect
    from tracemark.debugging.inspecting.inventory import Inspection
    from tracemark.debugging.profiling.profile import profile
    from tracemark.debugging.profiling.timings import Profile
    from tracemark.debugging.reporting.report import Report, report
    from tracemark.debugging.stripping import StrippedArtifact, strip
    from tracemark.debugging.watching.finiteness import FiniteCheck, check_finite
    from tracemark.debugging.watching.intermediates import Capture, Intermediate, capture, find_first
    from tracemark.debugging.watching.non_finite import Cause

_HOMES = {
    "Capture": "watching.intermediates",
    "Cause": "watching.non_finite",
    "Comparison": "comparing.comparison",
    "Difference": "diffing.changes",
    "Explanation": "explaining.explanation",
    "FiniteCheck": "watching.finiteness",
    "Inspection": "inspecting.inventory",
    "Intermediate": "watching.intermediates",
    "Profile": "profiling.timings",
    "Report": "reporting.report",
    "StrippedArtifact": "stripping",
    "Verdict": "comparing.comparison",
    "capture": "watching.intermediates",
    "check_finite": "watching.finiteness",
    "compare": "comparing.compare",
    "diff": "diffing.diff",
    "explain": "explaining.explain",
    "find_first": "watching.intermediates",
    "inspect": "inspecting.inspect",
    "profile": "profiling.profile",
    "report": "reporting.report",
    "strip": "stripping",
}

__all__ = [
    "Capture",
    "Cause",
    "Comparison",
    "DebugInfoRecord",
    "Difference",
    "Explanation",
    "FiniteCheck",
    "Inspection",
    "Intermediate",
    "Metadata",
    "MetadataValue",
    "OperationRecord",
    "Origin",
    "Position",
    "Profile",
    "Refusal",
    "Report",
    "SourceLocation",
    "StrippedArtifact",
    "Verdict",
    "capture",
    "check_finite",
    "compare",
    "diff",
    "explain",
    "find_first",
    "inspect",
    "parse_debug_infos",
    "profile",
    "read_debug_infos",
    "report",
    "strip",
]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        with naming_missing_packages():
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
