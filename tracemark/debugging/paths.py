"""Checks the paths that a debugging call is given."""

import os
from collections.abc import Iterable
from pathlib import Path

from tracemark.errors import UsageError
from tracemark.support.files import PathLike, path_text
from tracemark.support.input_files import overwriting_error


def path_list(given: PathLike | Iterable[PathLike] | None, argument: str) -> list[str]:
    """One path counts as a list of one, and not of its letters."""
    if isinstance(given, str | os.PathLike):
        return [path_text(given)]
    if given is not None and not isinstance(given, Iterable):
        raise UsageError(f"{argument} takes a path or a list of paths, not {type(given).__name__}")
    return list(map(path_text, given or ()))


def refuse_overwriting(output: PathLike, *read: object) -> None:
    """Those of `read` that are paths must survive, with all that is in a folder and an ONNX file's external data."""
    target = Path(path_text(output)).resolve()
    for path in (os.fspath(one) for one in read if isinstance(one, str | os.PathLike)):
        if target.is_relative_to(Path(path).resolve()) or target == Path(f"{path}.data").resolve():
            raise overwriting_error(output, path)
