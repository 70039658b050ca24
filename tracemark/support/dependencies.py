"""Says what to install, in an install that leaves out some of Tracemark's dependencies."""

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
"""The dependencies that pyproject.toml lists, by the name they are imported as."""


class MissingPackageError(UsageError, ModuleNotFoundError):
    """A dependency is absent. It is also an ImportError, which code that probes for a feature catches."""


@contextmanager
def naming_missing_packages() -> Iterator[None]:
    """Turn the failed import of a dependency into advice. Any other failed import keeps its traceback."""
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
