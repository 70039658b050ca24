"""Checks every byte of an asset, or of a folder with a manifest."""

import codecs
import hashlib
import os
import posixpath
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.artifact import Artifact
from tracemark.formats.asset.container import Asset, is_asset, open_asset
from tracemark.formats.bundle.folder_writer import Boundary, unlisted_files
from tracemark.formats.bundle.manifest import (
    DIGEST_FILE,
    HUB,
    MANIFEST_FILE,
    ONNX,
    ONNX_DATA,
    SHA256,
    TRITON,
    TRITON_CONFIG,
    ListedFile,
    Manifest,
    decode_manifest,
    manifest_bytes,
    omission,
)
from tracemark.formats.onnx.weights import data_extents, external_tensors
from tracemark.signatures.validation import wiring_fault
from tracemark.support.file_kinds import kind_note
from tracemark.support.files import PathLike, file_sha256, map_file, path_text, reading
from tracemark.support.limits import LARGEST_TEXT
from tracemark.support.listed_paths import path_fault
from tracemark.support.mapped_files import Digest, check_digests, is_checked_later, loading

_MOST_FAULTS_SHOWN = 20
_LONGEST_DIGEST_LINE = 256
_CARD = re.compile(r"(README|LICEN[CS]E|NOTICE)(\.md|\.txt)?")
"""The files that a publisher adds to a hub folder, and that no library loads."""


def verify_asset(path: PathLike, digest: str | None) -> Asset:
    """Check every byte of an asset and return it. `digest` is the SHA-256 expected of the whole file."""
    name, expected = path_text(path), expected_digest(digest)
    if not is_asset(path):
        raise ArtifactError(
            f"{name} is not a Tracemark asset or a folder with a manifest, so it cannot be verified"
            f"{kind_note(map_file(path))}"
        )
    with loading():
        asset = open_asset(path)
        asset.check_every_byte()
        if expected:
            _require_expected(name, hashlib.sha256(asset.file).hexdigest(), expected)
        _read_contents(asset.as_artifact())
    return asset


def verify_folder(folder: Path, digest: str | None, *, in_use: bool = False) -> tuple[Manifest, str]:
    """Check every file of a folder. Return its manifest and the manifest's SHA-256, which must match any `digest`.

    A Triton repository that is `in_use` may have gained files, and its configurations may have been edited.
    """
    expected, path, encoded = expected_digest(digest), folder / MANIFEST_FILE, manifest_bytes(folder)
    actual = hashlib.sha256(encoded).hexdigest()
    if not os.path.lexists(folder / DIGEST_FILE):
        decode_manifest(encoded, path)  # Another tool's manifest.json is better reported as that.
        raise ArtifactError(f"{folder / DIGEST_FILE}, the digest of the manifest, is missing")
    if actual != (recorded := _recorded_digest(folder / DIGEST_FILE)):
        raise ArtifactError(f"{path} does not match its digest in {DIGEST_FILE}{_resaved_note(path, recorded)}")
    if expected:
        _require_expected(str(path), actual, expected)
    manifest = decode_manifest(encoded, path)

    # Each stage relies on those before it: nothing out of bounds is read, and no damaged graph is parsed.
    _refuse(folder, _escapes(folder, manifest))
    is_open = in_use and manifest.format == TRITON
    fixed = (one for one in manifest.files if not (is_open and one.role == TRITON_CONFIG))
    _refuse(folder, filter(None, (_file_fault(folder, one) for one in fixed)))
    _refuse(folder, _graph_faults(folder, manifest))
    found = () if is_open else unlisted_files(folder, manifest)
    unlisted = (one for one in found if manifest.format != HUB or not _CARD.fullmatch(one))
    _refuse(folder, (f"{one!r} is unlisted: it is not in the manifest" for one in unlisted))
    if manifest.total_bytes != (total := sum(one.bytes for one in manifest.files)):
        raise ArtifactError(f"{path} gives a total of {manifest.total_bytes:,} bytes, but its files have {total:,}")
    _refuse(folder, _wiring_faults(manifest))
    return manifest, actual


def expected_digest(digest: str | None) -> str | None:
    if digest is None:
        return None
    if not isinstance(digest, str) or not SHA256.fullmatch(plain := digest.strip().lower().removeprefix("sha256:")):
        raise UsageError(f"the expected digest must be a SHA-256 of 64 hexadecimal digits, not {digest!r}")
    return plain


def _read_contents(artifact: Artifact) -> None:
    """Read every graph and debug table, which checks them."""
    for one in (artifact, *([artifact.onnx_fallback()] if artifact.onnx_fallback else [])):
        _ = one.table, [part.graph() for part in one.parts.values() if not part.engine]


def _require_expected(name: str, actual: str, expected: str) -> None:
    if actual != expected:
        raise ArtifactError(f"{name} does not have the expected digest: its SHA-256 is {actual}, not {expected}")


def _recorded_digest(path: Path) -> str:
    """Read a digest that is stored alone, or in a line as `sha256sum` writes it."""
    with reading(path) as file:
        words = file.read(_LONGEST_DIGEST_LINE).decode("utf-8-sig", errors="replace").lower().split()
    if not words or not SHA256.fullmatch(words[0]) or words[1:] not in ([], [MANIFEST_FILE], [f"*{MANIFEST_FILE}"]):
        raise ArtifactError(f"{path} is damaged: it does not hold a SHA-256 digest of {MANIFEST_FILE}")
    return words[0]


def _resaved_note(path: Path, digest: str) -> str:
    """Return a hint if only the file's line ends or byte-order mark have changed, which is hard to see."""
    if len(content := map_file(path)) > LARGEST_TEXT:
        return ""
    restored = bytes(content).removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    if hashlib.sha256(restored).hexdigest() != digest:
        return ""
    return (
        "; it was only given Windows line ends or a byte-order mark, by an editor or by git, "
        "which `* -text` in .gitattributes stops"
    )


def _refuse(folder: Path, faults: Iterable[str]) -> None:
    found = list(faults)
    if len(found) == 1:
        raise ArtifactError(f"{folder}: {found[0]}")
    if found:
        rest = [f"and {len(found) - _MOST_FAULTS_SHOWN:,} more"] if len(found) > _MOST_FAULTS_SHOWN else []
        raise ArtifactError("\n  ".join([f"{folder} has {len(found):,} faults:", *found[:_MOST_FAULTS_SHOWN], *rest]))


def _escapes(folder: Path, manifest: Manifest) -> Iterator[str]:
    boundary = Boundary(folder)
    for path in (DIGEST_FILE, *(one.path for one in manifest.files)):
        if landing := boundary.escape(path):
            yield f"{path!r} escapes the folder: a link leads it to {landing}"


def _file_fault(folder: Path, listed: ListedFile) -> str | None:
    path, name = folder / listed.path, repr(listed.path)
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return f"{name} is missing" + (": it is a link to nothing" if os.path.islink(path) else "")
    except OSError as error:
        return f"{name} cannot be read: {error.strerror}"
    if not stat.S_ISREG(status.st_mode):
        return f"{name} is not a regular file"
    if status.st_size < listed.bytes:
        return f"{name} is truncated: it has {status.st_size:,} of its {listed.bytes:,} bytes"
    if status.st_size > listed.bytes:
        note = _resaved_note(path, listed.sha256)
        return f"{name} has changed: it has grown from {listed.bytes:,} to {status.st_size:,} bytes{note}"
    changed = f"{name} has changed: its SHA-256 is not the one in the manifest"
    if listed.role == ONNX_DATA and is_checked_later(listed.bytes):
        check_digests(map_file(path), [Digest(0, listed.bytes, bytes.fromhex(listed.sha256), f"{folder}: {changed}")])
        return None
    return None if file_sha256(path) == listed.sha256 else changed


def _wiring_faults(manifest: Manifest) -> Iterator[str]:
    parts, states = {part.name: part.signature for part in manifest.parts}, [one.tensor for one in manifest.states]
    return filter(None, (wiring_fault(route, parts, states) for route in manifest.entry_points))


def _graph_faults(folder: Path, manifest: Manifest) -> Iterator[str]:
    """Yield the weights that a graph needs and the folder lacks, which even a manifest signed again cannot hide."""
    sizes = {one.path: one.bytes for one in manifest.files}
    for graph in dict.fromkeys(part.files[ONNX] for part in manifest.parts if ONNX in part.files):
        try:
            extents = data_extents(external_tensors(map_file(folder / graph)))
        except ValueError as error:
            yield f"{graph!r} is not a whole ONNX model: {error}"
            continue
        for location, end in extents.items():
            path = posixpath.join(posixpath.dirname(graph), relative := location.removeprefix("./"))
            if fault := path_fault(relative):
                yield f"the graph {graph!r} keeps weights at the path {location[:200]!r}, which {fault}"
            elif path not in sizes:
                yield f"the manifest {omission(path, f'the graph {graph!r}')}"
            elif sizes[path] < end:
                yield f"{path!r} is too short: the graph {graph!r} needs {end:,} bytes of it"
