"""Reads a component's ONNX file: its graph, its records, and the precision that it says it has."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tracemark.backends.build import Part, read_part
from tracemark.backends.graph_parsing import parse_graph
from tracemark.backends.tensorrt.precision import held_precisions
from tracemark.backends.tensorrt.settings import PRECISIONS
from tracemark.backends.tensorrt.signatures import onnx_signature
from tracemark.errors import ArtifactError
from tracemark.formats.artifact import HALF_PRECISIONS
from tracemark.formats.debug_table import DebugTable
from tracemark.formats.onnx.file import ForeignOnnx, open_onnx, stored_graph

_PRECISION_KEY = "precision"
_SUFFIX = re.compile(rf"[._-]({'|'.join(PRECISIONS)})$", re.IGNORECASE)
_DTYPE_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True, slots=True)
class Source:
    path: Path
    part: Part
    table: DebugTable
    precision: str | None
    precision_source: Literal["metadata", "file name", "default"] | None


def read_source(path: Path, name: str, default_precision: str | None, bundle_plan: str) -> Source:
    """The part and its record take the component's name."""
    try:
        part, table = _read(path, name)
    except (KeyError, ValueError) as error:
        raise ArtifactError(f"{path} is not a whole ONNX model") from error
    if stated := _stated_precision(part, table.precision_plan or bundle_plan):
        return Source(path, part, table, stated, "metadata")
    if suffix := _SUFFIX.search(path.stem):
        return Source(path, part, table, suffix[1].lower(), "file name")
    return Source(path, part, table, default_precision, "default" if default_precision else None)


def _read(path: Path, name: str) -> tuple[Part, DebugTable]:
    try:
        ours = open_onnx(path)
    except ForeignOnnx:
        graph = stored_graph(path)
        return read_part(onnx_signature(parse_graph(graph), name), graph), DebugTable()
    (stored,) = ours.parts.values()
    records = tuple(replace(record, identifier=name) for record in ours.table.records)
    return read_part(replace(stored.signature, name=name), stored.graph()), replace(ours.table, records=records)


def _stated_precision(part: Part, plan: str) -> str | None:
    metadata = {entry.key: entry.value.strip().lower() for entry in part.proto.metadata_props}
    if stated := metadata.get(_PRECISION_KEY):
        return _DTYPE_NAMES.get(stated, stated)
    claims = metadata.get(HALF_PRECISIONS, "").split()[:1]
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        claims.insert(0, json.loads(plan)["precision"].partition("-")[0])
    if not claims:
        return None
    # A plan is for a whole program, and its rules may have given this part other types than the rest.
    held = held_precisions([part])
    return next(
        (one for one in (*claims, *reversed(held)) if one in held and one != "fp32" and one in PRECISIONS), "fp32"
    )
