"""Checks that a debug table is of a size to be decoded, before anything is built from it. Faults are ValueErrors."""

import zlib
from typing import Any

from tracemark.formats.flat_buffers import MeteredBuffer
from tracemark.formats.generated import debug_table_generated as schema
from tracemark.support.limits import (
    LARGEST_DEBUG_TABLE,
    MIB,
    MOST_ITEMS,
    MOST_PARTS,
    MOST_VALUES,
    check_count,
    check_size,
)

_INPUT_BYTES = MIB // 64
"""zlib expands by a thousand at most, so one step cannot go far past the limit."""


def bounded_table(compressed: memoryview) -> Any:
    """The generated `DebugTableT`, whose columns are views of the inflated bytes."""
    root = schema.DebugTable.GetRootAs(_inflated(compressed))
    check_count("parts", root.GraphsLength(), MOST_PARTS)
    table = schema.DebugTableT.InitFromObj(root)
    check_count("ops", sum(len(graph.name) for graph in table.graphs), MOST_ITEMS)
    rows = table.frames.caller, table.origins.frame, table.sources.fileName, table.hidden.key
    check_count("frames, origins, files or hidden names", max(map(len, rows)), MOST_ITEMS)
    check_count("strings", len(table.stringLengths), MOST_VALUES)
    lists = [(one, graph.name) for graph in table.graphs for one in (graph.outputs, graph.origins)]
    lists += [(one, table.sources.fileName) for one in (table.sources.lineNumbers, table.sources.lineTexts)]
    check_count("links", sum(len(one.items) for one, _ in lists) + _stack_entries(table.frames.caller), MOST_VALUES)
    if table.stringLengths.sum(dtype=int) != len(table.strings) or any(
        len(one.counts) != len(owners) or one.counts.sum(dtype=int) != len(one.items) for one, owners in lists
    ):
        raise ValueError("its lists do not have the lengths that it gives")
    return table


def _inflated(compressed: memoryview) -> MeteredBuffer:
    stream, buffer = zlib.decompressobj(), MeteredBuffer()
    for start in range(0, len(compressed), _INPUT_BYTES):
        try:
            buffer += stream.decompress(compressed[start : start + _INPUT_BYTES])
        except zlib.error as error:
            raise ValueError(f"it cannot be inflated ({str(error).rpartition(': ')[2]})") from error
        check_size("it", len(buffer), LARGEST_DEBUG_TABLE)
        if stream.unused_data:
            raise ValueError("other bytes follow its end")
    if not stream.eof:
        raise ValueError("it is cut short")
    return buffer


def _stack_entries(callers: Any) -> int:
    """Each frame's stack is held whole, so a long chain of frames takes the square of its length."""
    depths = [0]
    for caller in callers.tolist():
        depths.append(depths[caller] + 1)
    return sum(depths)
