"""Describes an entry point and its ops by source line."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

from tracemark.formats.records import DebugInfoRecord, OperationRecord
from tracemark.formats.signature import Signature


def operations_by_line(record: DebugInfoRecord) -> dict[tuple[str, int], list[OperationRecord]]:
    """In source order. A fused op is under each line it came from, and one with no trace under ("", 0)."""
    lines: dict[tuple[str, int], list[OperationRecord]] = {}
    for op in record.operations:
        for line in {(location.file_name, location.line) for location in op.source_locations} or [("", 0)]:
            lines.setdefault(line, []).append(op)
    return dict(sorted(lines.items()))


def describe(signature: Signature, record: DebugInfoRecord) -> Iterator[str]:
    yield f"entry point {signature.name}: {len(record.operations)} ops"
    yield from (f"  input   {spec}" for spec in signature.inputs)
    yield from (
        f"  output  {spec}" + (f", updating {spec.updates}" if spec.updates else "") for spec in signature.outputs
    )
    yield from (f"  size    {size.name}: {size}" for size in signature.sizes if size.lower or size.upper is not None)
    yield from (f"  needs   {condition.expression}" for condition in signature.conditions)
    places = {
        f"{file}:{line}" if file else "(no trace)": ops for (file, line), ops in operations_by_line(record).items()
    }
    width = max(map(len, places), default=0)
    for place, ops in places.items():
        kinds = Counter(op.kind for op in ops)
        yield f"  {place:{width}}  " + ", ".join(
            kind + (f" x{times}" if times > 1 else "") for kind, times in kinds.items()
        )


def operation_report(op: OperationRecord) -> dict[str, object]:
    return {
        "op_id": op.op_id,
        "name": op.name,
        "kind": op.kind,
        "outputs": op.outputs,
        "source_locations": [asdict(location) for location in op.source_locations],
        "origins": [asdict(origin) for origin in op.origins],
        "metadata": {entry.key: entry.value.plain() for entry in op.metadatas},
    }
