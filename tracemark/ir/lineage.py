"""The origins of an op that stands for others."""

from collections.abc import Sequence
from typing import TypeAlias

from tracemark.formats.locations import Origin

Lineage: TypeAlias = "tuple[Origin, ...] | Merged"


class Merged:
    """A union that is worked out when it is first read. An op may absorb thousands of others, one at a time."""

    __slots__ = ("_origins", "_parts", "last")

    def __init__(self, parts: Sequence[Lineage]) -> None:
        self._parts = parts
        self._origins: tuple[Origin, ...] = ()
        self.last: Origin = last_origin(parts[-1])

    def origins(self) -> tuple[Origin, ...]:
        """Each once, in the order of the parts."""
        if not self._origins:
            found: dict[Origin, None] = {}
            pending: list[Lineage] = [self]
            seen: set[int] = set()
            while pending:
                if id(part := pending.pop()) in seen:
                    continue
                seen.add(id(part))
                if isinstance(part, Merged):
                    pending += reversed(part._parts)
                else:
                    found.update(dict.fromkeys(part))
            self._origins = tuple(found)
            self._parts = (self._origins,)
        return self._origins


def merged(parts: Sequence[Lineage]) -> Lineage:
    return parts[0] if len(parts) == 1 else Merged(parts)


def last_origin(lineage: Lineage) -> Origin:
    return lineage.last if isinstance(lineage, Merged) else lineage[-1]
