"""The debug records that users see, which say where each node of an artifact came from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from tracemark.debuginfo.locations import Origin, SourceLocation

ValueType = Literal["integer", "string", "array", "dictionary", "unit", "unknown"]


@dataclass(frozen=True, slots=True)
class MetadataValue:
    """The value of a `Metadata` entry, with its type.

    For the `value_type` `"array"`, `value` is a tuple of `MetadataValue`, and for `"dictionary"` a tuple of `Metadata`.
    It is `None` for `"unit"`, an `int` for `"integer"`, and otherwise a `str`.
    """

    value_type: ValueType
    value: "int | str | tuple[MetadataValue, ...] | tuple[Metadata, ...] | None"

    def plain(self) -> object:
        """Return the value as ordinary lists, dicts, ints and strings."""
        if not isinstance(self.value, tuple):
            return self.value
        if self.value_type == "dictionary":
            return {item.key: item.value.plain() for item in self.value if isinstance(item, Metadata)}
        return [item.plain() for item in self.value if isinstance(item, MetadataValue)]


@dataclass(frozen=True, slots=True)
class Metadata:
    """One note on a node, such as the list of compiler passes that changed it."""

    key: str
    value: MetadataValue


@dataclass(frozen=True, slots=True)
class OperationRecord:
    """One node of a saved model, with the PyTorch operations that it came from.

    `op_id` is its position in its graph, `kind` its operator type, and `outputs` the names of its results. A node that
    was fused from several operations has several `origins`. `metadatas` holds the compiler's notes on it.
    """

    op_id: int
    name: str
    kind: str
    outputs: tuple[str, ...]
    origins: tuple[Origin, ...]
    metadatas: tuple[Metadata, ...]

    @property
    def source_locations(self) -> tuple[SourceLocation, ...]:
        """One location for each origin that has a call stack."""
        return tuple(location for origin in self.origins if (location := origin.source_location))

    def metadata(self, key: str) -> object:
        """Return the note under `key` as ordinary Python values, or `None` if there is none."""
        return next((entry.value.plain() for entry in self.metadatas if entry.key == key), None)


@dataclass(frozen=True, slots=True)
class DebugInfoRecord:
    """The nodes of one graph, in order. `identifier` names its entry point, or its part in a partitioned model."""

    identifier: str
    operations: tuple[OperationRecord, ...]


def metadata_value(plain: object) -> MetadataValue:
    match plain:
        case str():
            return MetadataValue("string", plain)
        case list() | tuple():
            return MetadataValue("array", tuple(map(metadata_value, plain)))
        case None:
            return MetadataValue("unit", None)
        case int():
            return MetadataValue("integer", int(plain))
        case dict():
            return MetadataValue("dictionary", metadata_entries(plain))
    return MetadataValue("unknown", str(plain))


def metadata_entries(plain: Mapping[str, object]) -> tuple[Metadata, ...]:
    return tuple(Metadata(key, metadata_value(value)) for key, value in plain.items())


def frames_in(records: Iterable[DebugInfoRecord]) -> list[SourceLocation]:
    """Return each distinct frame of the records' call stacks."""
    origins = (origin for record in records for op in record.operations for origin in op.origins)
    # Stacks and frames are shared and slow to hash, so most repeats are dropped by identity.
    stacks = {id(origin.call_stack): origin.call_stack for origin in origins}
    return list(dict.fromkeys({id(frame): frame for stack in stacks.values() for frame in stack}.values()))
