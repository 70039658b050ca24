"""Describes a target, the runtime that a model is compiled for, as data: what it runs and what it prefers."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

import torch

from tracemark.ir import Op, Rules
from tracemark.passes.manager import Pass


class Quirk(Enum):
    """A habit of a runtime's kernels that the emitted graph works around, at some cost."""

    ROUGH_ACTIVATIONS = auto()
    """Sigmoid, and sine and cosine in float64, are accurate only in absolute terms, and tanh overshoots 1."""
    HIDDEN_NANS = auto()
    """Max pooling and recurrent layers turn NaN into a number."""
    UNSIGNED_ZEROS = auto()
    """`Where` can turn -0.0 into 0.0."""
    BLENDED_AXES = auto()
    """Linear resizing reads neighbours along an axis that keeps its size, and so spreads a NaN along it."""
    SERIAL_SUMS = auto()
    """Floats are added one after another, so a long sum drifts."""
    REPEATED_DRAWS = auto()
    """Random nodes are correlated, draw the same numbers in each session, and at later opsets do not run."""
    FATAL_EMPTY_INPUTS = auto()
    """A recurrent layer and an instance norm kill the process on an empty input.

    The guards read the tensor's own shape and trust no range, since an ONNX file may check its ranges afterwards.
    """
    ROUNDED_ACTIVATIONS = auto()
    """A product with quantised weights is quick only if it rounds the activations, which turns NaN into a number."""
    MISREAD_TABLES = auto()
    """The kernel that looks up rows of a quantised table takes its unsigned codes for signed ones."""


_CPU_QUIRKS = frozenset(Quirk) - {Quirk.MISREAD_TABLES}


@dataclass(frozen=True)
class Target:
    name: str
    opset: int
    """The version of ONNX's operator set that the graphs are written in."""
    composites: Mapping[str, Callable[[Op], bool]]
    """The composite ops that have a kernel for, each with a test of the op's operands and attributes."""
    dtypes: Mapping[str, Collection[torch.dtype]]
    """The dtypes that each kind of op has a kernel for. A kind that is not listed takes any."""
    rewrites: Rules
    """Rules that put ops into forms that the target runs faster or more exactly, tried before decomposition."""
    keeps_bfloat16: Callable[[Op], bool] = lambda op: False
    """Whether an op stays in bfloat16 although `dtypes` does not list that."""
    substitutes: Rules = field(default_factory=Rules)
    """Rules that build the primitives that the target lacks from others, tried after decomposition."""
    limits: Rules | None = None
    """Rules that refuse the ops that still cannot run after lowering."""
    passes: tuple[Pass, ...] = ()
    """Passes that run before decomposition, for changes that need a view of the whole module."""
    quirks: frozenset[Quirk] = _CPU_QUIRKS
    """By default, those of ONNX Runtime on a CPU."""
    provider: str = ""
    """The execution provider of ONNX Runtime whose kernels the graphs keep to, if that is not the CPU's."""
    checks_sizes: bool = True
    """Whether the graph checks the sizes of its inputs, which Tracemark's own runtime does for it."""
    lowers_opset: bool = False
    """Whether each graph declares the lowest opset at which its nodes mean the same, and not `opset` itself."""
    numbers_across_parts: bool = False
    """Whether the numbers of nodes go on from one graph to the next, so that a name alone tells which it is in."""

    def keeps(self, op: Op) -> bool:
        """Return whether the op can stay whole: it is a primitive, or a composite that the target has a kernel for."""
        return op.definition.decompose is None or (op.kind in self.composites and self.composites[op.kind](op))
