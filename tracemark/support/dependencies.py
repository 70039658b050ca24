"""Says what to install, if a dependency is absent or if torch lacks a name that Tracemark uses."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from tracemark.errors import UsageError
from tracemark.version import VERSION

TESTED_TORCH = "2.11", "2.16"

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


class UnsupportedTorchError(UsageError, ImportError):
    """The installed torch has moved or dropped one of the private names that the tracer needs."""


@contextmanager
def naming_missing_packages() -> Iterator[None]:
    """Turn the failed import of a dependency into advice. Any other failed import keeps its traceback."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if isinstance(error, UsageError):
            raise
        if isinstance(error, ModuleNotFoundError) and error.name in _PACKAGES:
            raise MissingPackageError(
                f"this needs the package {_PACKAGES[error.name]}, which is not installed; add it, "
                "or install Tracemark without --no-deps to get the whole compiler",
                name=error.name,
            ) from None
        if _is_name_that_torch_lacks(error):
            oldest, newest = TESTED_TORCH
            raise UnsupportedTorchError(
                f"Tracemark {VERSION} does not work with torch {sys.modules['torch'].__version__} "
                f"({str(error).partition(' (')[0]}); install a torch from {oldest} to {newest}, or a later Tracemark"
            ) from error
        raise


@contextmanager
def naming_missing_extra(extra: str) -> Iterator[None]:
    """Turn the failed import of a package that an extra brings into advice."""
    try:
        with naming_missing_packages():
            yield
    except ModuleNotFoundError as error:
        if isinstance(error, UsageError):
            raise
        advice = f"In Tracemark's clone, run `pip install '.[{extra}]'`"
        raise MissingPackageError(
            f"this needs {error.name}, from the extra `{extra}`. {advice}", name=error.name
        ) from None


def _is_name_that_torch_lacks(error: ImportError | AttributeError) -> bool:
    """Return whether one of Tracemark's own modules, while it was imported, asked for a name of torch in vain."""
    *_, frame = (one for one, _ in traceback.walk_tb(error.__traceback__) if one.f_code.co_name != "__getattr__")
    if frame.f_code.co_name != "<module>" or not frame.f_globals["__name__"].startswith("tracemark."):
        return False
    if isinstance(error, ImportError):
        owner = error.name
    else:
        owner = error.obj.__name__ if isinstance(error.obj, ModuleType) else getattr(error.obj, "__module__", "")
    return str(owner).partition(".")[0] == "torch"
