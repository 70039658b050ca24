"""Opens a TensorRT plan with its symbol file, and finds the ops of its fused regions. It needs no TensorRT."""

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from tracemark.debuginfo.node_names import build_id_in
from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact, StoredEngine, StoredPart
from tracemark.formats.bundle.manifest import ENGINE, MANIFEST_FILE, SYMBOLS, ListedPart, read_manifest
from tracemark.formats.debug_table import DebugTable, check_build, read_symbols
from tracemark.signatures.signature import Route, Signature
from tracemark.support.file_kinds import FileKind, file_kind, kind_note
from tracemark.support.files import PathLike, map_file, path_text

REGION_NAME = re.compile(r"ForeignNode\[[^{}\n]*\]")
_METADATA = rb"\}.{0,40}?((?:[\x1e\x1f]?(?:\[ONNX Layer: [^\]\0]*\])?__op\d+_)+)"


def is_engine(path: PathLike) -> bool:
    return Path(path).suffix == f".{ENGINE}" or file_kind(map_file(path)) is FileKind.ENGINE


def open_engine(path: PathLike, symbols: PathLike | None) -> Artifact:
    """Open a single plan. Its inputs and outputs are known only if the manifest that lists it is beside it."""
    name, plan = path_text(path), map_file(path)
    build_id, digest = build_id_in(plan), hashlib.sha256(plan).hexdigest()
    beside = Path(path).with_suffix(f".{SYMBOLS}")
    symbols = beside if symbols is None and os.path.lexists(beside) else symbols
    listed = _listed_beside(Path(path), digest)
    if symbols is not None:
        table = read_symbols(symbols)
        check_build(symbols, table, name, build_id or table.build_id)
        if table.plan_sha256 != digest:
            raise ArtifactError(f"{name} is damaged, or is not the plan that {path_text(symbols)} was made with")
    elif build_id is None and listed is None:
        note = kind_note(plan, FileKind.ENGINE)
        raise ArtifactError(f"{name} is not an engine that Tracemark built{note or ', so it has no debug records'}")
    else:
        table = DebugTable() if listed and SYMBOLS not in listed.files else DebugTable(build_id=build_id or "")
    if listed and listed.signature:
        return _engine_artifact(Path(path), listed.signature, listed.config, table)
    identifier = table.records[0].identifier if table.records else Path(path).stem
    return _engine_artifact(Path(path), Signature(identifier, (), (), (), ()), {}, table)


def open_listed_engine(folder: Path, listed: ListedPart) -> Artifact:
    """Open an engine that a manifest lists. The plan's build id is near its start, so this reads no weights."""
    path, table = folder / listed.files[ENGINE], DebugTable()
    if listed.signature is None or listed.signature.name != listed.name:
        raise ArtifactError(f"{folder / MANIFEST_FILE} does not give the signature of the part {listed.name!r}")
    if SYMBOLS in listed.files:
        table = read_symbols(symbols := folder / listed.files[SYMBOLS])
        if build_id := build_id_in(plan := map_file(path)):
            check_build(symbols, table, str(path), build_id)
        elif hashlib.sha256(plan).hexdigest() != table.plan_sha256:
            raise ArtifactError(f"{path} is damaged, or is not the plan that {symbols} was made with")
    return _engine_artifact(path, listed.signature, listed.config, table)


def region_metadata(part: StoredPart, text: str) -> str:
    """Return the layers' metadata, as trtexec shows it, for each fused region that the text names, or else "".

    TensorRT names a region after its first and last layers, in an order of its own that puts constants first, so the
    name does not bound the ops. The plan has the layers' metadata straight after the name.
    """
    if part.engine is None or not (names := dict.fromkeys(REGION_NAME.findall(text))):
        return ""
    plan = part.engine.plan()
    found = (re.search(re.escape(name.encode(errors="replace")) + _METADATA, plan, re.DOTALL) for name in names)
    return " ".join(one[1].decode(errors="replace") for one in found if one)


def _listed_beside(path: Path, digest: str) -> ListedPart | None:
    with suppress(ArtifactError):
        manifest = read_manifest(path.parent)
        same = {one.path for one in manifest.files if one.sha256 == digest}
        return next((part for part in manifest.parts if part.files.get(ENGINE) in same), None)
    return None


def _engine_artifact(path: Path, signature: Signature, settings: Mapping[str, object], table: DebugTable) -> Artifact:
    part = StoredPart.of_engine(str(path), signature, StoredEngine(partial(map_file, path), settings))
    return Artifact(str(path), ENGINE, (Route.whole(signature),), {signature.name: part}, (), table)
