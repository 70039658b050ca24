"""Finds TensorRT. Its two packages share one API, and each is an optional extra."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tracemark.errors import UsageError

RTX = "tensorrt_rtx"
_PACKAGES = {RTX: "tensorrt-rtx cuda-bindings", "tensorrt": "tensorrt cuda-bindings"}
_LIBRARIES = tuple(_PACKAGES)

_OLDEST_VERSIONS = {RTX: (1, 0), "tensorrt": (10, 0)}


def import_tensorrt(name: str | None = None) -> Any:
    """Import the TensorRT package of that name, or without a name the first one that is installed."""
    if name is not None and name not in _LIBRARIES:
        raise UsageError(f"the TensorRT library {name!r} is unknown; choose one of: {', '.join(_LIBRARIES)}")
    # A plain folder of that name, such as one of engines, is found too, but has no origin.
    found = next((one for one in ([name] if name else _LIBRARIES) if (spec := find_spec(one)) and spec.origin), None)
    if found is None and name:
        raise UsageError(f"{name} is not installed; run pip install {_PACKAGES[name]}")
    if found is None:
        raise UsageError(
            f"TensorRT is not installed; run pip install {_PACKAGES[RTX]}, which builds for RTX cards and needs no GPU "
            f"to do so, or pip install {_PACKAGES['tensorrt']}, which builds for the GPU in this machine"
        )
    try:
        library = import_module(found)
    except (ImportError, OSError) as error:
        raise UsageError(f"{found} cannot be loaded ({error}); reinstall {_PACKAGES[found]}") from error
    if version_of(library) < _OLDEST_VERSIONS[found]:
        raise UsageError(f"{found} {library.__version__} is too old; run pip install --upgrade {_PACKAGES[found]}")
    return library


def version_of(library: Any) -> tuple[int, int]:
    major, minor = library.__version__.split(".")[:2]
    return int(major), int(minor)
