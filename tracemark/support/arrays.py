"""Reads and writes .npz and .npy files, and summarises an array for a report."""

import os
import zipfile
from collections.abc import Mapping
from importlib import import_module
from types import SimpleNamespace
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tracemark.errors import ArtifactError, UsageError
from tracemark.support.file_kinds import FileKind, kind_note
from tracemark.support.files import PathLike, map_file, path_text, reading, replacing

Array: TypeAlias = NDArray[Any]


def numpy_dtype(name: str) -> np.dtype[Any]:
    # ml_dtypes takes longer to import than all the rest of the runtime.
    return np.dtype(
        getattr(import_module("ml_dtypes"), name) if name in ("bfloat16", "float8_e4m3fn", "float8_e5m2") else name
    )


def read_arrays(path: PathLike) -> tuple[list[NDArray[Any]], dict[str, NDArray[Any]]]:
    """Return the arrays that `numpy.savez` was given by position, and those given by name. An .npy file has one."""
    with reading(path) as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return [_typed(loaded)], {}
            with loaded:
                named = dict(loaded)
            if not all(isinstance(array, np.ndarray) for array in named.values()):
                raise ValueError("it is some other zip archive")
        except MemoryError as error:
            raise ArtifactError(f"{os.fspath(path)} is damaged, or its arrays do not fit in memory") from error
        except Exception as error:  # zipfile, its codecs and the header's parser each have their own
            cause = "" if isinstance(error, ValueError) else ": it is damaged or cut short"
            note = kind_note(map_file(path), FileKind.ZIP, FileKind.NPY) or cause
            raise ArtifactError(
                f"{os.fspath(path)} is not an .npz file of plain arrays, nor an .npy file{note}"
            ) from error
    named = {name: _typed(array) for name, array in named.items()}
    positional: list[NDArray[Any]] = []
    while (name := f"arr_{len(positional)}") in named:
        positional.append(named.pop(name))
    return positional, named


def write_arrays(path: PathLike, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Write the arrays as an .npz file, or as an .npy file if the path ends in that."""
    if path_text(path).lower().endswith(".npy"):
        if len(arrays) != 1:
            raise UsageError(f"an .npy file holds one array, and there are {len(arrays)}; write to an .npz file")
        with replacing(path) as file:
            _write_array(file, *arrays.values())
        return
    # `numpy.savez` takes the names as keywords, so it cannot store one called "file".
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_array(member, array)


def summarize(array: NDArray[Any]) -> dict[str, Any]:
    """Return the array's type and the min, mean and max of its finite elements, which are None if it has none."""
    finite = array[np.isfinite(array)].astype(np.float64)
    figures = {name: float(getattr(finite, name)()) if finite.size else None for name in ("min", "mean", "max")}
    return {"dtype": str(array.dtype), "shape": list(array.shape), **figures, "not_finite": array.size - finite.size}


def describe_array(name: str, array: NDArray[Any]) -> str:
    """Return the array's summary as one line."""
    summary = summarize(array)
    figures = "".join(f"  {key} {summary[key]:.6g}" for key in ("min", "mean", "max") if summary[key] is not None)
    warning = f"  {summary['not_finite']} not finite" if summary["not_finite"] else ""
    return f"{name}: {summary['dtype']}{summary['shape']}{figures}{warning}"


def _typed(array: NDArray[Any]) -> NDArray[Any]:
    """Return the array in native byte order, reading pairs of bytes as bfloat16, which is how NumPy saves that."""
    typed = array.view(numpy_dtype("bfloat16")) if array.dtype == np.dtype("V2") else array
    native: NDArray[Any] = typed if typed.dtype.isnative else typed.astype(typed.dtype.newbyteorder("="))
    return native


def _write_array(file: IO[bytes], array: NDArray[Any]) -> None:
    is_foreign = array.dtype.type.__module__ == "ml_dtypes"
    # Given a real file, NumPy writes through C's buffers, and can lose the news that the disk is full.
    sink: Any = SimpleNamespace(write=file.write)
    np.lib.format.write_array(sink, array.view(f"V{array.itemsize}") if is_foreign else array, allow_pickle=False)
