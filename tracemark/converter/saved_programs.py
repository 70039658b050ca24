"""Loads a .pt2 file."""

import os
import zipfile

import torch
from torch.export import ExportedProgram

from tracemark.errors import ArtifactError


def load_saved_program(path: str) -> ExportedProgram:
    if not os.path.isfile(path):
        raise ArtifactError(f"there is no file {path}; a model is a .pt2 file or module:function")
    try:
        with zipfile.ZipFile(path) as archive:
            if not any(
                name.endswith(("archive_format", "serialized_exported_program.json")) for name in archive.namelist()
            ):
                raise ValueError("it holds no exported program")
        with open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise ArtifactError(f"{path} is not a program saved by torch.export.save: {error}") from error
