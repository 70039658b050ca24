"""Replaces the model inside a bundle."""

import os
from pathlib import Path

from tracemark.backends.build import Build
from tracemark.backends.writers.bundle import write_bundle
from tracemark.errors import ArtifactError
from tracemark.formats.bundle.folder_switch import can_switch, settle, switch_files
from tracemark.formats.bundle.manifest import DIGEST_FILE, MANIFEST_FILE, read_manifest
from tracemark.support.files import writing
from tracemark.support.staging import staging_for


def update_bundle(build: Build, folder: Path) -> None:
    """Only listed files that change are touched, since the folder may also hold a repository or be a mount point."""
    with writing(folder), staging_for(folder / MANIFEST_FILE) as staging, staging.turn():
        if not can_switch(staging):
            raise ArtifactError(f"{folder} cannot be changed in place without symbolic links; name a new folder")
        settle(folder)
        old = read_manifest(folder)
        write_bundle(build, staging.new, {role: folder / path for role, path in old.user_files.items()}, None)
        new, earlier = read_manifest(staging.new), set(old.files)
        # A link into a store is allowed only while the manifest is one too.
        changed = [one.path for one in new.files if one not in earlier or (folder / one.path).is_symlink()]
        removed = sorted({one.path for one in old.files} - {one.path for one in new.files})
        switch_files(staging, {path: staging.new / path for path in (*changed, DIGEST_FILE, MANIFEST_FILE)}, removed)


def tidy_bundle(folder: Path) -> None:
    """Clear away what a killed update left."""
    if os.path.lexists(folder / MANIFEST_FILE):
        with writing(folder), staging_for(folder / MANIFEST_FILE) as staging, staging.turn():
            settle(folder)
