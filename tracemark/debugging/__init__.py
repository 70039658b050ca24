"""The debugger. Reading records needs neither torch nor onnx, so each job is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tracemark.debugging.reading import parse_debug_infos, read_debug_infos
from tracemark.formats.locations import Origin, Position, Refusal, SourceLocation
from tracemark.formats.records import DebugInfoRecord, Metadata, MetadataValue, OperationRecord

if TYPE_CHECKING:
    from tracemark.debugging.comparing import compare
    from tracemark.debugging.comparison import Comparison, Verdict
    from tracemark.debugging.diffing import diff
    from tracemark.debugging.explaining import explain
    from tracemark.debugging.finiteness import check_finite
    from tracemark.debugging.inspection import inspect
    from tracemark.debugging.intermediates import Capture, capture, find_first
    from tracemark.debugging.profiling import profile
    from tracemark.debugging.reporting import report
    from tracemark.debugging.stripping import strip

_HOMES = {
    "Capture": "intermediates",
    "Comparison": "comparison",
    "Verdict": "comparison",
    "capture": "intermediates",
    "check_finite": "finiteness",
    "compare": "comparing",
    "diff": "diffing",
    "explain": "explaining",
    "find_first": "intermediates",
    "inspect": "inspection",
    "profile": "profiling",
    "report": "reporting",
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
