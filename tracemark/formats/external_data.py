"""Finds every reference to external data in an ONNX model, without importing onnx."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tracemark.formats.onnx.protobuf import Field, fields, string_pair
from tracemark.support.limits import DEEPEST_NESTING

# From onnx.proto: for each message that can lead to a tensor, the numbers and messages of the fields that do.
_LEADS_TO: Mapping[str, Mapping[int, str]] = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
TENSOR_EXTERNAL_DATA = 13


class ExternalTensor(NamedTuple):
    location: str
    offset: int
    length: int
    """0 when the model does not say."""


def external_tensors(model: memoryview) -> list[ExternalTensor]:
    """Those of nested graphs, attributes and functions too. Raises ValueError if the model is malformed."""
    found = []
    pending: list[tuple[str, Field | None, int]] = [("model", None, 0)]
    while pending:
        message, within, depth = pending.pop()
        if depth > DEEPEST_NESTING:
            raise ValueError(f"it is nested more than {DEEPEST_NESTING} levels deep")
        if message != "tensor":
            leads = _LEADS_TO[message]
            pending += [(leads[one.number], one, depth + 1) for one in fields(model, within) if one.number in leads]
            continue
        pairs = (string_pair(model, one) for one in fields(model, within) if one.number == TENSOR_EXTERNAL_DATA)
        if where := {key: bytes(value).decode() for key, value in pairs}:
            extent = where.get("offset", "0"), where.get("length", "0")
            if "location" not in where or not all(map(str.isdecimal, extent)):
                raise ValueError("a weight does not say where its data is")
            found.append(ExternalTensor(where["location"], *map(int, extent)))
    return found[::-1]


def data_extents(tensors: Iterable[ExternalTensor]) -> dict[str, int]:
    """How many bytes each location must have."""
    extents: dict[str, int] = {}
    for location, offset, length in tensors:
        extents[location] = max(offset + length, extents.get(location, 0))
    return extents
