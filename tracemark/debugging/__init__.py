"""Inspect, compare, reduce, profile and explain saved models, in terms of the PyTorch source that they came from.

An *artifact* is a saved model: a `.tmk` asset, an ONNX file, a bundle, a TensorRT engine or a folder of engines. Each
of its *entry points* runs one or more graphs, called *parts*. Every op has a *record* of its *origins*, the torch calls
that it was made from. Print a result to get the text that the command line shows.
"""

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
    from tracemark.debugging.reducing.reduce import reduce
    from tracemark.debugging.reducing.reduction import Reduction
    from tracemark.debugging.reporting.report import Report, report
    from tracemark.debugging.stripping import StrippedArtifact, strip
    from tracemark.debugging.watching.finiteness import FiniteCheck, check_finite
    from tracemark.debugging.watching.intermediates import Capture, Intermediate, capture, find_first
    from tracemark.debugging.watching.non_finite import Cause

# Reading records needs neither torch nor onnx, so these are imported when they are first used.
_LAZY_NAMES = {
    "comparing.compare": ["compare"],
    "comparing.comparison": ["Comparison", "Verdict"],
    "diffing.changes": ["Difference"],
    "diffing.diff": ["diff"],
    "explaining.explain": ["explain"],
    "explaining.explanation": ["Explanation"],
    "inspecting.inspect": ["inspect"],
    "inspecting.inventory": ["Inspection"],
    "profiling.profile": ["profile"],
    "profiling.timings": ["Profile"],
    "reducing.reduce": ["reduce"],
    "reducing.reduction": ["Reduction"],
    "reporting.report": ["Report", "report"],
    "stripping": ["StrippedArtifact", "strip"],
    "watching.finiteness": ["FiniteCheck", "check_finite"],
    "watching.intermediates": ["Capture", "Intermediate", "capture", "find_first"],
    "watching.non_finite": ["Cause"],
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
    "Reduction",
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
    "reduce",
    "report",
    "strip",
]


def __getattr__(name: str) -> Any:
    for module, names in _LAZY_NAMES.items():
        if name in names:
            with naming_missing_packages():
                return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
