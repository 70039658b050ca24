"""Describes what an entry point takes and returns, and which parts it runs.

An entry point is a function that an app calls. A part is one graph or engine, and a route is the sequence of parts that
an entry point runs. A state is a tensor that is kept between calls, such as a buffer or a key-value cache.
"""

import math
from dataclasses import dataclass

import numpy as np

from tracemark.support.arrays import Array

_NUMPY_DTYPES = map(np.dtype, (*np.typecodes["AllInteger"], *np.typecodes["AllFloat"], bool))
ITEM_SIZES = {dtype.name: dtype.itemsize for dtype in _NUMPY_DTYPES} | {
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
}

_MOST_ELEMENTS = 2**56

ORDINARY_SIZE = 1e8
"""The size that inputs and activations are taken to stay below, so that a mask's bias outweighs them."""

MIXES_ROWS, MIXES_PADDING = "mixes_rows_of", "mixes_padding_of"
"""The keys of the notes, in an op's debug record, that list the entry points whose `Rows` or `Padding` it prevents."""


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """The name, dtype and shape of a model's input or output.

    `dtype` is a NumPy name such as `"float32"`. In `shape`, a fixed axis is an `int`, and a dynamic one is an
    expression over named sizes, such as `"batch"` or `"past + new"`.
    """

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    updates: str | None = None
    """The input or state whose new value this output is. It is `None` for the outputs that `run` returns."""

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
    """The 0-d input whose value this size is, when it is not the length of an axis."""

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
class Padding:
    """Says that the padding at the end of a row cannot reach an output.

    A row that has a length by `lengths` gives the same outputs however much padding follows it, and whatever
    ordinary values the other inputs have there. No output has an axis of positions.
    """

    sizes: tuple[str, ...]
    """The named sizes that count the positions of a row. The proof holds for calls in which they are all equal."""
    mask: str
    """The input of rows by positions that tells where the padding is."""
    marker: int = 0
    """The value that the mask has at padding."""
    real: int | None = 1
    """The value that the mask has elsewhere, or None for any other, as when the mask is the token ids themselves."""

    def axis(self, spec: TensorSpec) -> int | None:
        """Return the axis of positions, of which an input has at most one."""
        return _axis_of(self.sizes, spec)

    def lengths(self, mask: Array) -> Array:
        """Return the length of each row, or 0 unless it is one or more real positions and then only padding."""
        is_padding = mask == self.marker
        lengths = mask.shape[1] - is_padding.sum(1)
        is_real = ~is_padding if self.real is None else mask == self.real
        return np.where((is_real == (np.arange(mask.shape[1]) < lengths[:, None])).all(1), lengths, 0)


@dataclass(frozen=True, slots=True)
class Rows:
    """Says that the rows of a batch are independent, so that they may be run in any order and in any groups."""

    sizes: tuple[str, ...]
    """The named sizes that count the rows. The proof holds for calls in which they are all equal."""
    isolated: bool = True
    """False if the rows of a call share a scale for rounding, as in `int8-dynamic-tensor`. One row can then harm the
    others, so rows from different callers must not meet."""
    padding: Padding | None = None
    call_cost: int = 0
    """An estimate of how many elements of the `measured_input` take as long as one more call, on two CPU cores."""

    def axis(self, spec: TensorSpec) -> int | None:
        """Return the axis of rows. Every output has just one, and so has an input unless all rows share that input."""
        return _axis_of(self.sizes, spec)

    def measured_input(self, signature: "Signature") -> TensorSpec:
        """Return the input whose size stands for the work of a call: the mask, or else the first that has the rows."""
        with_rows = (spec for spec in signature.inputs if self.axis(spec) is not None)
        return next(spec for spec in with_rows if not self.padding or spec.name == self.padding.mask)


def _axis_of(sizes: tuple[str, ...], spec: TensorSpec) -> int | None:
    return next((axis for axis, size in enumerate(spec.shape) if size in sizes), None)


@dataclass(frozen=True, slots=True)
class Signature:
    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    sizes: tuple[SizeRange, ...]
    conditions: tuple[Condition, ...]
    rows: Rows | None = None
    """What the compiler has proved about the rows of a batch. Only a route that uses no state has it."""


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
        """Return the route of an entry point that is a single part of the same name."""
        inputs, outputs = (tuple(spec.name for spec in side) for side in (signature.inputs, signature.outputs))
        return Route(signature, (Step(signature.name, inputs, outputs),))


def stored_bytes(spec: TensorSpec) -> int | None:
    """Return the size of a tensor in bytes, or None unless a tensor can have exactly this dtype and shape."""
    sizes = [size for size in spec.shape if isinstance(size, int) and size >= 0]
    if spec.dtype not in ITEM_SIZES or len(sizes) < len(spec.shape) or math.prod(filter(None, sizes)) > _MOST_ELEMENTS:
        return None
    return ITEM_SIZES[spec.dtype] * math.prod(sizes)
