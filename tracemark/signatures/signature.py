"""Describes what an entry point takes and returns, and which parts it runs."""

import math
from dataclasses import dataclass

import numpy as np

# MERGED What an entry point takes and returns, and which parts it runs.


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """An input or output. A dynamic axis is a size expression, such as "batch" or "past + new"."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    updates: str | None = None
    """For an output that is the new value of an input or a state, that one's name."""

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True, slots=True)
class SizeRange:
    """The inclusive range of a named size; None leaves that end open."""

    name: str
    lower: int | None
    upper: int | None
    example: int | None
    input: str | None = None
    """The 0-d input whose value this is, when it is not the length of an axis."""

    def __contains__(self, size: int) -> bool:
        return (self.lower is None or size >= self.lower) and (self.upper is None or size <= self.upper)

    def __str__(self) -> str:
        if self.upper is None:
            return "any size" if self.lower is None else f"at least {self.lower}"
        return f"from {self.lower} to {self.upper}" if self.lower else f"at most {self.upper}"


@dataclass(frozen=True, slots=True)
class Condition:
    """A size expression that must be true for the graph to match eager PyTorch."""

    expression: str
    reason: str


@dataclass(frozen=True, slots=True)
class Signature:
    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    sizes: tuple[SizeRange, ...]
    conditions: tuple[Condition, ...]


@dataclass(frozen=True, slots=True)
class Step:
    """One run of a part, with what the entry point calls each of the part's inputs and outputs."""

    part: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Route:
    """An entry point as a sequence of parts. Each reads the entry point's inputs and what the earlier ones gave."""

    signature: Signature
    steps: tuple[Step, ...]

    @staticmethod
    def whole(signature: Signature) -> "Route":
        """An entry point that is one part of the same name."""
        inputs, outputs = (tuple(spec.name for spec in side) for side in (signature.inputs, signature.outputs))
        return Route(signature, (Step(signature.name, inputs, outputs),))


# MERGED The dtypes that a signature may name.

_NUMPY_DTYPES = map(np.dtype, (*np.typecodes["AllInteger"], *np.typecodes["AllFloat"], bool))
ITEM_SIZES = {dtype.name: dtype.itemsize for dtype in _NUMPY_DTYPES} | {"bfloat16": 2, "float8_e4m3fn": 1}

_MOST_ELEMENTS = 2**56


def stored_bytes(spec: TensorSpec) -> int | None:
    """None unless a tensor can have exactly this dtype and shape."""
    sizes = [size for size in spec.shape if isinstance(size, int) and size >= 0]
    if spec.dtype not in ITEM_SIZES or len(sizes) < len(spec.shape) or math.prod(filter(None, sizes)) > _MOST_ELEMENTS:
        return None
    return ITEM_SIZES[spec.dtype] * math.prod(sizes)
