"""The origins of an op that stands for others."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from tracemark.debuginfo.locations import Origin

Lineage: TypeAlias = "tuple[Origin, ...] | Merged"


class Merged:
    """A union that is worked out when it is first read. An op may absorb thousands of others, one at a time."""

    __slots__ = ("_origins", "_parts", "sample")

    def __init__(self, parts: Sequence[Lineage]) -> None:
        self._parts = parts
        self._origins: tuple[Origin, ...] = ()
        self.sample: Origin = any_origin(parts[-1])

    def origins(self) -> tuple[Origin, ...]:
        """Each once, in the order of the parts."""
        if not self._origins:
            self._origins = tuple(dict.fromkeys(origin for leaf in self._leaves() for origin in leaf))
            self._parts = (self._origins,)
        return self._origins

    def _leaves(self) -> Iterator[tuple[Origin, ...]]:
        """Unions nest too deeply for recursion, and share parts, which are visited once."""
        pending: list[Lineage] = [self]
        seen: set[int] = set()
        while pending:
            if id(part := pending.pop()) in seen:
                continue
            seen.add(id(part))
            if isinstance(part, Merged):
                pending += reversed(part._parts)
            else:
                yield part


def merged(parts: Sequence[Lineage]) -> Lineage:
    return parts[0] if len(parts) == 1 else Merged(parts)


def any_origin(lineage: Lineage) -> Origin:
    """Without working out a union."""
    return lineage.sample if isinstance(lineage, Merged) else lineage[-1]
