"""Internal: says what to install, in an install that leaves out some of Tracemark's packages."""

from collections.abc import Iterator
from contextlib import contextmanager

from tracemark.errors import UsageError

_PACKAGES = {
    "flatbuffers": "flatbuffers",
    "google": "protobuf",
    "jinja2": "jinja2",
    "ml_dtypes": "ml_dtypes",
    "networkx": "networkx",
    "numpy": "numpy",
    "onnx": "onnx",
    "onnxruntime": "onnxruntime",
    "rich": "rich",
    "sympy": "sympy",
    "torch": "torch",
    "typer": "typer",
}
"""Those that pyproject.toml lists, by the name they are imported as."""


class MissingPackageError(UsageError, ModuleNotFoundError):
    """Also an ImportError, which is what code that probes for an optional feature catches."""


@contextmanager
def naming_missing_packages() -> Iterator[None]:
    """Any other failed import is a fault or a broken package, and keeps its traceback."""
    try:
        yield
    except ModuleNotFoundError as error:
        if isinstance(error, MissingPackageError) or error.name not in _PACKAGES:
            raise
        raise MissingPackageError(
            f"this needs the package {_PACKAGES[error.name]}, which is not installed; add it, "
            "or install Tracemark without --no-deps to get the whole compiler",
            name=error.name,
        ) from None
