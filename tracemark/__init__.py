"""Tracemark compiles torch.export programs and keeps a source location on every op.

Only the names in the `__all__` of a public module are promised. The modules inside a public package are internal.
"""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tracemark.errors import (
    ArtifactError,
    ConversionError,
    ExecutionError,
    InputError,
    TracemarkError,
    TracemarkWarning,
    UsageError,
)
from tracemark.version import VERSION

if TYPE_CHECKING:
    from tracemark import onnx as onnx
    from tracemark.converter import CheckResult, Converter, Program, export, load

# ONNX Runtime starts a telemetry thread when it is imported, which keeps a forked child from ever exiting.
if "onnxruntime" not in sys.modules:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = VERSION
__all__ = [
    "ArtifactError",
    "CheckResult",
    "ConversionError",
    "Converter",
    "ExecutionError",
    "InputError",
    "Program",
    "TracemarkError",
    "TracemarkWarning",
    "UsageError",
    "export",
    "load",
]


def __getattr__(name: str) -> Any:
    # The compiler imports torch, which the runtime and the inspection commands must start without.
    if name == "onnx":
        return import_module("tracemark.onnx")
    if name in __all__:
        return getattr(import_module("tracemark.converter"), name)
    raise AttributeError(f"module 'tracemark' has no attribute {name!r}")
