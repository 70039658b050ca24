"""The debugger. Reading records needs neither torch nor onnx, so each job is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tracemark.debugging.reading import parse_debug_infos, read_debug_infos
from tracemark.formats.locations import Origin, Position, Refusal, SourceLocation
from tracemark.formats.records import DebugInfoRecord, Metadata, MetadataValue, OperationRecord

if TYPE_CHECKING:
    from tracemark.debugging.comparing.compare import compare
    from tracemark.debugging.comparing.comparison import Comparison, Verdict
    from tracemark.debugging.diffing.diff import diff
    from tracemark.debugging.explaining.explain import explain
    from tracemark.debugging.inspecting.inspect import inspect
    from tracemark.debugging.profiling.profile import profile
    from tracemark.debugging.reporting.report import report
    from tracemark.debugging.stripping import strip
    from tracemark.debugging.watching.finiteness import check_finite
    from tracemark.debugging.watching.intermediates import Capture, capture, find_first

_HOMES = {
    "Capture": "watching.intermediates",
    "Comparison": "comparing.comparison",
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
    "Comparison",
    "DebugInfoRecord",
    "Metadata",
    "MetadataValue",
    "OperationRecord",
    "Origin",
    "Position",
    "Refusal",
    "SourceLocation",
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
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
