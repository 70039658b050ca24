"""Defines and validates the user's options for building engines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tracemark.errors import UsageError

Profiles: TypeAlias = Mapping[str, Sequence[int] | Sequence[Sequence[int]]]
"""The ranges of shapes that an engine is built for, each as `(min, opt, max)`, where `opt` is the usual case.

An input's name takes three shapes, and a dynamic size's name takes three numbers, as in `{"batch": (1, 4, 8)}`. A key
such as `"decode:input_ids"` applies to one entry point.
"""

PRECISIONS = ("fp32", "fp16", "bf16", "fp8", "int8", "int4")


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """Options for building TensorRT engines. By default, an engine computes in exactly the types of its graph."""

    compute_capabilities: Sequence[int] = ()
    """The GPUs that `tensorrt_rtx` builds for, as in `(86, 89)`. By default, all from 80 on that suit the graph."""
    workspace: int | None = None
    """The most bytes of scratch memory that a layer may use."""
    tf32: bool = False
    """Whether float32 products and convolutions may round their operands to 10 bits of mantissa."""
    narrow_float64: bool = False
    """Whether to compute in float32 what the graph has in float64, its inputs and outputs included."""
    guess_profiles: bool = False
    """Whether to make up a range for a dynamic size that has neither an upper bound nor a profile."""
    strict: bool = False
    """Whether to fail on ops that TensorRT refuses, instead of leaving them to ONNX Runtime."""
    precision: str | None = None
    """A precision such as `"fp16"` that the graph must have, or the build fails. It converts nothing."""
    library: str | None = None
    """The package to use where both are installed: `"tensorrt_rtx"` or `"tensorrt"`."""

    def __post_init__(self) -> None:
        capabilities = self.compute_capabilities
        if not isinstance(capabilities, list | tuple) or not all(map(_is_positive, capabilities)):
            raise UsageError(f"compute_capabilities takes a list of numbers such as [86, 89], not {capabilities!r}")
        object.__setattr__(self, "compute_capabilities", tuple(sorted(set(capabilities))))
        if self.workspace is not None and not (_is_positive(self.workspace) and self.workspace < 2**63):
            raise UsageError(f"the workspace is a positive number of bytes, not {self.workspace!r}")
        for name in ("tf32", "narrow_float64", "guess_profiles", "strict"):
            if not isinstance(getattr(self, name), bool):
                raise UsageError(f"{name} is True or False, not {getattr(self, name)!r}")
        if self.precision is not None and self.precision not in PRECISIONS:
            raise UsageError(f"the precision {self.precision!r} is unknown; choose one of: {', '.join(PRECISIONS)}")


def checked_settings(settings: Settings | None) -> Settings:
    if not isinstance(settings, Settings | None):
        raise UsageError(f"TensorRT's settings must be a tracemark.tensorrt.Settings, not {type(settings).__name__}")
    return settings or Settings()


def checked_profiles(profiles: Profiles | None) -> Profiles:
    if not isinstance(profiles, Mapping | None):
        raise UsageError(f"profiles maps inputs or sizes to (min, opt, max), and is not a {type(profiles).__name__}")
    return profiles or {}


def _is_positive(number: object) -> bool:
    return type(number) is int and number > 0
