"""What a strategy says to the cutter."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TypeAlias

from tracemark.ir import Module, Op, Rewriter


@dataclass(frozen=True, slots=True)
class Tag:
    """The ops of a graph that have one tag become one part, or several where one would make a cycle."""

    name: str = ""
    """What to call the part. Without one, it is numbered after the graph that it is cut from."""
    number: int = 0
    """Keeps tags of one name apart."""
    shared: bool = False
    """Whether the parts that different graphs get from this tag are to become one."""


Tags: TypeAlias = dict[Op, Tag]


class Strategy(ABC):
    """A way to choose parts. Users hold strategies, and only the partitioning pass calls them."""

    @abstractmethod
    def _tag(self, module: Module, rewriter: Rewriter) -> Tags:
        """Tags for ops outside regions. One that is left out gets `Tag()`, or is copied if `Flow.copied` has it."""
