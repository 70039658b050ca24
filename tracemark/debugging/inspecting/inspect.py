"""Gathers what an artifact holds. This needs neither torch, onnx nor ONNX Runtime, and reads no weight."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import get_args

from tracemark.debugging.attribution import main_origin
from tracemark.debugging.inspecting.engines import as_accepted, read_engines
from tracemark.debugging.inspecting.inventory import Grouping, InspectedFallback, InspectedPart, Inspection
from tracemark.debugging.reading import read_artifact
from tracemark.debugging.selection import narrow
from tracemark.debugging.sources import Sources
from tracemark.debuginfo.locations import same_file
from tracemark.debuginfo.records import DebugInfoRecord, frames_in
from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.artifact import Artifact, StoredGraph
from tracemark.formats.onnx import schema
from tracemark.formats.onnx.protobuf import Message
from tracemark.formats.onnx.weights import weight_sizes
from tracemark.signatures.signature import MIXES_PADDING, MIXES_ROWS, Condition, Route, Signature
from tracemark.support.files import PathLike, path_text


def inspect(
    artifact: PathLike,
    *,
    by: Grouping = "line",
    annotate: PathLike | None = None,
    entrypoint: str | None = None,
    lines: Sequence[str] = (),
    modules: Sequence[str] = (),
    kinds: Sequence[str] = (),
    symbols: PathLike | None = None,
    source_roots: Sequence[PathLike] = (),
) -> Inspection:
    """List an artifact's entry points, sizes, weights and ops, without running it.

    `entrypoint` keeps one entry point, and `lines` (such as `"model.py:42"`), `modules` and `kinds` filter the ops. The
    result prints its ops `by` `"line"`, `"module"` or `"op"`, or with `"weight"` its weights. With `annotate`, it
    prints that source file instead, with the ops that each line became. `symbols` is the symbol file of a stripped
    artifact. `source_roots` are more folders to search for source files.
    """
    if by not in get_args(Grouping):
        raise UsageError(f"ops cannot be listed by {by!r}; choose one of: {', '.join(get_args(Grouping))}")
    opened = read_artifact(artifact, symbols)
    hidden, notes = opened.table.hidden, []
    try:
        records = opened.records()
    except ArtifactError as error:
        if annotate is not None or lines or modules or kinds:
            raise
        records, notes = {}, [f"there are no ops to list: {error}"]

    engines = read_engines(opened)
    wanted = opened.routes if entrypoint is None else (opened.route(entrypoint),)
    routes = [as_accepted(opened, route, engines) for route in wanted]
    if has_engines := any(part.engine for part in opened.parts.values()):
        notes.append("the weights of a TensorRT engine cannot be listed")
    try:
        graphs = {name: part.graph() for name, part in opened.parts.items() if not part.engine}
        versions = {name: _versions(graph) for name, graph in graphs.items()}
        weights = {name: list(weight_sizes(name, graph, hidden)) for name, graph in graphs.items()}
    except (ArtifactError, ValueError) as error:
        graphs, versions, weights = {}, {}, {}
        notes.append(f"the weights cannot be listed: {error}")
    parts = {}
    for name in dict.fromkeys(step.part for route in routes for step in route.steps):
        every = records[name].operations if name in records else None
        kept = tuple(narrow(every or (), lines=lines, modules=modules, kinds=kinds))
        signature, count = opened.parts[name].signature, None if every is None else len(every)
        own = tuple(weight for _, weight in weights.get(name, ()))
        part = InspectedPart(name, signature.inputs, signature.outputs, own, count, kept, hidden.get(name))
        opset, ir_version = versions.get(name, (None, None))
        parts[name] = replace(part, engine=engines.get(name), opset=opset, ir_version=ir_version)
    if (lines or modules or kinds) and not any(part.operations for part in parts.values()):
        notes.append("no op passes the filters")

    files = sorted({frame.file_name for frame in frames_in(records.values())})
    sources = Sources(opened.table, source_roots)
    distinct = {place: weight.nbytes for found in weights.values() for place, weight in found}
    fallback = opened.onnx_fallback() if opened.onnx_fallback else None
    return Inspection(
        path=opened.path,
        format=opened.format,
        provider=opened.provider,
        oldest_onnxruntime=opened.oldest_onnxruntime,
        onnx_fallback=InspectedFallback(fallback.provider, fallback.oldest_onnxruntime) if fallback else None,
        file_bytes=file_bytes(opened, graphs),
        weight_bytes=sum(distinct.values()) if weights and not has_engines else None,
        debug_bytes=len(opened.debug_table),
        build_id=opened.table.build_id,
        has_precision_plan=bool(opened.table.precision_plan),
        parts=parts,
        states=tuple(state.spec for state in opened.states),
        files={role: os.path.relpath(path, opened.path) for role, path in opened.user_files.items()}
        | {one.role: one.path.partition("/")[0] for one in opened.packed_files},
        notes=tuple(notes),
        _routes=tuple(replace(route, signature=_with_reasons(route.signature, hidden)) for route in routes),
        _batching={route.signature.name: tuple(_batching(route, records)) for route in routes},
        _sources={name: sources[name] for name in files},
        _by=by,
        _annotated=None if annotate is None else _resolve_file(path_text(annotate), files),
    )


def _batching(route: Route, records: Mapping[str, DebugInfoRecord]) -> Iterator[str]:
    """Say what is proved of an entry point's rows and their padding, or which expression stands in the way."""
    name, rows = route.signature.name, route.signature.rows
    if rows:
        scale = "" if rows.isolated else ", but share a scale"
        yield f"rows    are independent along {' and '.join(rows.sizes)}{scale}"
    if rows and rows.padding:
        yield f"padding is skipped where {rows.padding.mask} ends in {rows.padding.marker}"
        return
    key, claim = (MIXES_PADDING, "padding may reach an output") if rows else (MIXES_ROWS, "rows    may be mixed")
    operations = (op for step in route.steps if step.part in records for op in records[step.part].operations)
    noted = (op for op in operations if op.origins and name in str(op.metadata(key) or "").split())
    yield from (f"{claim} at {main_origin(op)}" for op in islice(noted, 1))


def _versions(graph: StoredGraph) -> tuple[int | None, int]:
    """Return the opset of a graph's standard operators, and its IR version."""
    model = Message(memoryview(graph.model), None)
    opsets = {
        one.text(schema.OPSET_DOMAIN): one.integer(schema.OPSET_VERSION) for one in model.children(schema.MODEL_OPSET)
    }
    return opsets.get("", opsets.get("ai.onnx")), model.integer(schema.MODEL_IR_VERSION)


def _with_reasons(signature: Signature, hidden: Mapping[str, str]) -> Signature:
    def restored(one: Condition) -> Condition:
        shared = hidden.get(one.expression, one.reason)
        return Condition(one.expression, hidden.get(f"{signature.name}: {one.expression}", shared))

    return replace(signature, conditions=tuple(map(restored, signature.conditions)))


def _resolve_file(wanted: str, files: Sequence[str]) -> str:
    found = [wanted] if wanted in files else [name for name in files if same_file(wanted, name)]
    if len(found) == 1:
        return found[0]
    problem = f"{wanted} could be any of" if found else f"no op came from {wanted}; the records name"
    raise UsageError(f"{problem}: {', '.join(found or files) or 'no file'}")


def file_bytes(artifact: Artifact, graphs: Mapping[str, StoredGraph]) -> int:
    path = Path(artifact.path)
    if path.is_dir():
        files = set(path.rglob("*"))
    else:
        locations = (location for graph in graphs.values() for location in graph.data if artifact.format != "asset")
        files = {path, *(path.parent / location for location in locations)}
    return sum(file.stat().st_size for file in files if os.path.isfile(file))
