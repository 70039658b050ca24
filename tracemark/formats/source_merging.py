"""Joins what the debug tables of several parts know of their source files."""

from collections.abc import Iterable, Mapping

from tracemark.debuginfo.source_files import SourceFile


def merged_sources(tables: Iterable[Mapping[str, SourceFile]]) -> dict[str, SourceFile]:
    """Where parts were exported from different texts of a file, none can be vouched for."""
    merged: dict[str, SourceFile] = {}
    for name, file in (item for sources in tables for item in sources.items()):
        seen = merged.get(name, file)
        lines = dict(sorted({**seen.lines, **file.lines}.items()))
        is_one_text = seen.sha256 == file.sha256 and seen.lines.items() <= lines.items()
        merged[name] = SourceFile(file.sha256, lines) if is_one_text else SourceFile("")
    return dict(sorted(merged.items()))
