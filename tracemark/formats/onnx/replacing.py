"""Replaces an ONNX file and its data file, so that the ONNX file always names whole data of its own.

Two files cannot be replaced in one step. So while the data file is, an interim ONNX file reads from a copy of the new
data. It must be a copy, since onnx refuses data that is a symbolic link or has a second hard link.
"""

import os
import posixpath
import shutil
from collections.abc import Callable
from pathlib import Path

from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.onnx.weights import external_tensors
from tracemark.support.files import map_file
from tracemark.support.listed_paths import folded, path_fault
from tracemark.support.staging import Staging, copy_access, rename, sync

DATA_SUFFIX = ".data"
_INTERIM_SUFFIX = ".data.interim"


def data_location(model: Path, suffix: str = DATA_SUFFIX) -> str:
    """Return the name by which an ONNX file refers to its data file."""
    if fault := path_fault(location := _data_name(model, suffix)):
        raise UsageError(f"an ONNX file cannot name {location!r} as its data file: the name {fault}")
    return location


def commit_alone(staging: Staging) -> None:
    """Publish a staged ONNX file that holds its own weights."""
    with staging.turn():
        staging.commit()
        _drop_interim(staging.target)


def commit_pair(staging: Staging, data: Path, model_naming: Callable[[str], bytes]) -> None:
    """Publish an ONNX file and its staged data. `model_naming` encodes the model for a given name of the data."""
    # Everything is written before anything is replaced.
    target, interim = staging.target, staging.folder / "interim"
    staging.new.write_bytes(model_naming(data_location(target)))
    for staged in (staging.new, data):
        sync(staged)
    copy_access(target, data)
    with staging.turn():
        try:
            if _has_weights_in(target, DATA_SUFFIX):
                interim.write_bytes(model_naming(data_location(target, _INTERIM_SUFFIX)))
                copy = shutil.copyfile(data, staging.folder / "interim.data")
                sync(copy)
                copy_access(_beside(target, DATA_SUFFIX), copy)
                rename(copy, _beside(target, _INTERIM_SUFFIX))
                staging.commit(interim)
            staging.commit(data, _beside(target, DATA_SUFFIX))
            staging.commit()
        finally:
            _drop_interim(target)


def _drop_interim(model: Path) -> None:
    if os.path.lexists(interim := _beside(model, _INTERIM_SUFFIX)) and not _has_weights_in(model, _INTERIM_SUFFIX):
        interim.unlink()


def _data_name(model: Path, suffix: str) -> str:
    """Return a data file's name. Runtimes take its UTF-8 as the bytes of the name on disk, whatever the locale."""
    return os.fsencode(model.name + suffix).decode(errors="surrogateescape")


def _beside(model: Path, suffix: str) -> Path:
    return model.with_name(model.name + suffix)


def _has_weights_in(model: Path, suffix: str) -> bool:
    """Return whether the ONNX file on disk keeps weights in the file beside it that has this suffix."""
    try:
        locations = {one.location for one in external_tensors(map_file(model))}
    except (ArtifactError, ValueError):
        return False
    return folded(_data_name(model, suffix)) in {folded(posixpath.normpath(one)) for one in locations}
