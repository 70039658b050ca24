"""Checks that a saved model is whole and unchanged. It imports neither torch nor onnx."""

import os
from dataclasses import dataclass

from tracemark.formats.bundle.manifest import ENGINES, manifest_folder
from tracemark.formats.bundle.reader import open_bundle
from tracemark.formats.verification import expected_digest, verify_asset, verify_folder
from tracemark.support.files import PathLike, file_sha256, path_text

__all__ = ["Verification", "verify"]


@dataclass(frozen=True, slots=True)
class Verification:
    """The result of `verify`: the `path`, its `format`, such as `"asset"`, and the count and size of its files."""

    path: str
    format: str
    digest: str
    """The SHA-256 to publish: that of a folder's `manifest.json`, or of the whole of an asset."""
    file_count: int
    total_bytes: int


def verify(path: PathLike, *, digest: str | None = None) -> Verification:
    """Check every byte of a bundle, a folder of engines or a `.tmk` asset, and raise `ArtifactError` on any fault.

    Without `digest` this finds damage. With the SHA-256 that the publisher gave, it also finds a deliberate change.
    """
    if folder := manifest_folder(path):
        manifest, actual = verify_folder(folder, digest)
        if manifest.format != ENGINES:
            # Opening holds the manifest against what each graph says of itself.
            for state in open_bundle(folder, manifest).states:
                state.initial()
        return Verification(str(folder), manifest.format, actual, len(manifest.files), manifest.total_bytes)
    verify_asset(path, digest)
    actual = expected_digest(digest) or file_sha256(path)
    return Verification(path_text(path), "asset", actual, 1, os.path.getsize(path))
