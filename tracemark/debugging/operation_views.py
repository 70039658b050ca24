"""What every command says of one op: its notes as text, and its whole record as JSON."""

from tracemark.debugging.attribution import working_kind
from tracemark.debuginfo.locations import Origin, SourceLocation
from tracemark.debuginfo.records import OperationRecord

_FOR_TOOLS_ONLY = ("", "fx_values", "floats")


def with_guarded(label: str, op: OperationRecord) -> str:
    """The op's name or kind, and the kernel inside it if it is only a guard."""
    kind = working_kind(op)
    return label if kind == op.kind else f"{label} around {kind}"


def operation_notes(op: OperationRecord) -> dict[str, str]:
    """The metadata that is meant for people and is not empty. A precision is joined with its reason."""
    notes = {entry.key: entry.value.plain() for entry in op.metadatas if entry.key not in _FOR_TOOLS_ONLY}
    if reason := notes.pop("precision_reason", None):
        notes["precision"] = f"{notes.get('precision')}, as {reason}"
    texts = {key: ", ".join(map(str, value)) if isinstance(value, list) else str(value) for key, value in notes.items()}
    return {key: text for key, text in texts.items() if text}


def operation_json(op: OperationRecord) -> dict[str, object]:
    origins = [_fields(origin) | {"call_stack": list(map(_fields, origin.call_stack))} for origin in op.origins]
    return {
        "op_id": op.op_id,
        "name": op.name,
        "kind": op.kind,
        "outputs": op.outputs,
        "source_locations": list(map(_fields, op.source_locations)),
        "origins": origins,
        "metadata": {entry.key: entry.value.plain() for entry in op.metadatas},
    }


def _fields(record: Origin | SourceLocation) -> dict[str, object]:
    """Many times faster than `dataclasses.asdict`, which copies each value."""
    return {name: getattr(record, name) for name in record.__slots__}
