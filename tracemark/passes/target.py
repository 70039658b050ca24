"""A target, as data: what it runs and what it prefers."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch

from tracemark.ir import Op, Rules


@dataclass(frozen=True)
class Target:
    name: str
    composites: Mapping[str, Callable[[Op], bool]]
    """The composites it has a kernel for, each with a test of the op's operands and attributes."""
    dtypes: Mapping[str, Collection[torch.dtype]]
    """The dtypes it computes each kind of op in. A kind that is not listed takes any."""
    rewrites: Rules
    """Rules into forms that it runs faster or more exactly, tried before decomposition."""

    def keeps(self, op: Op) -> bool:
        """Whether the op can stay whole."""
        return op.definition.decompose is None or (op.kind in self.composites and self.composites[op.kind](op))
