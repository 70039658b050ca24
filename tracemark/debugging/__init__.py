"""Reads an artifact's debug records. Needs neither torch nor onnx."""

from tracemark.debugging.reading import parse_debug_infos, read_debug_infos
from tracemark.formats.locations import Origin, Position, Refusal, SourceLocation
from tracemark.formats.records import DebugInfoRecord, Metadata, MetadataValue, OperationRecord

__all__ = [
    "DebugInfoRecord",
    "Metadata",
    "MetadataValue",
    "OperationRecord",
    "Origin",
    "Position",
    "Refusal",
    "SourceLocation",
    "parse_debug_infos",
    "read_debug_infos",
]
