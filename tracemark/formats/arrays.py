"""Sample inputs and outputs as .npz files."""

import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tracemark.errors import ArtifactError
from tracemark.formats.files import PathLike, replacing


def read_arrays(path: PathLike) -> tuple[list[NDArray[Any]], dict[str, NDArray[Any]]]:
    """The arrays that `numpy.savez` was given by position, and those it was given by name."""
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return [_typed(loaded)], {}
        with loaded:
            named = dict(loaded)
        if not all(isinstance(array, np.ndarray) for array in named.values()):
            raise ValueError("it is some other zip archive")
    except OSError as error:
        raise ArtifactError(f"cannot read {os.fspath(path)}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ArtifactError(f"{os.fspath(path)} is not an .npz file of plain arrays") from error
    named = {name: _typed(array) for name, array in named.items()}
    positional: list[NDArray[Any]] = []
    while (name := f"arr_{len(positional)}") in named:
        positional.append(named.pop(name))
    return positional, named


def _typed(array: NDArray[Any]) -> NDArray[Any]:
    """The format has no name for bfloat16, so NumPy saves it as pairs of bytes."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.dtype("V2") else array


def write_arrays(path: PathLike, arrays: Mapping[str, NDArray[Any]]) -> None:
    # `numpy.savez` takes the names as keywords, so it cannot store one called "file".
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                is_foreign = array.dtype.type.__module__ == ml_dtypes.__name__
                plain = array.view(f"V{array.itemsize}") if is_foreign else array
                np.lib.format.write_array(member, plain, allow_pickle=False)


def summarize(array: NDArray[Any]) -> dict[str, Any]:
    """The figures are of the finite elements, and None when there are none."""
    finite = array[np.isfinite(array)].astype(np.float64)
    figures = {name: float(getattr(finite, name)()) if finite.size else None for name in ("min", "mean", "max")}
    return {"dtype": str(array.dtype), "shape": list(array.shape), **figures, "not_finite": array.size - finite.size}


def describe_array(name: str, array: NDArray[Any]) -> str:
    """Its summary, on one line."""
    summary = summarize(array)
    figures = "".join(f"  {key} {summary[key]:.6g}" for key in ("min", "mean", "max") if summary[key] is not None)
    warning = f"  {summary['not_finite']} not finite" if summary["not_finite"] else ""
    return f"{name}: {summary['dtype']}{summary['shape']}{figures}{warning}"
