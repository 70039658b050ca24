"""Replaces the model inside a bundle."""

import shutil
from pathlib import Path

from tracemark.backends.build import Build
from tracemark.backends.bundle import write_bundle
from tracemark.errors import ArtifactError
from tracemark.formats.files import partial_in
from tracemark.formats.manifest import DIGEST_FILE, MANIFEST_FILE, read_manifest


def update_bundle(build: Build, folder: Path) -> None:
    """Only listed files that change are touched, since the folder may also hold a repository or be a mount point.

    All is written before anything is replaced. The manifest goes last, so a half-updated folder does not verify.
    """
    old, staging = read_manifest(folder), partial_in(folder)
    try:
        write_bundle(build, staging, {role: folder / path for role, path in old.user_files.items()}, None)
        new = read_manifest(staging)
        for path in (*(one.path for one in set(new.files) - set(old.files)), DIGEST_FILE, MANIFEST_FILE):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (staging / path).replace(folder / path)
        for path in {one.path for one in old.files} - {one.path for one in new.files}:
            (folder / path).unlink()
    except OSError as error:
        raise ArtifactError(f"cannot write {folder}: {error.strerror}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
