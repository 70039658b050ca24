"""The entries that every reader lists, and how keys are matched against them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tracemark.checkpoints.tensors import LazyTensor
from tracemark.errors import UsageError

Keys = str | Iterable[str]
Extra = Callable[[], object]
"""A function that reads an extra: something in a checkpoint that is not one of its tensors."""


class Position(int):
    """A step of a path that indexes a list, where a plain int is a dict's key."""


Path = tuple[str | int, ...]


@dataclass(frozen=True, slots=True)
class Entry:
    """A tensor or an extra that a reader has listed, but not yet checked or read."""

    key: str
    find: Callable[[], LazyTensor | Extra]
    """A function that locates the data and checks that it is all there. It is called only for selected entries."""
    path: Path | None = None
    """The entry's place in the nested structure that was saved, where the format records one."""
    is_aside: bool = False
    """Whether the entry was saved beside the model's state, like an optimiser's in a wrapped `torch.save` file."""


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def key_filter(keys: Keys) -> Callable[[str, Path | None], bool]:
    """Return a test of whether a key, or its path, is one of `keys` or continues one after a separator."""
    given = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    if odd := [one for one in given if not isinstance(one, str)]:
        raise UsageError(f"keys are strings, unlike {odd[0]!r}")
    wanted = {one.removesuffix(".") for one in given}

    def matches(name: str) -> bool:
        return name in wanted or any(name[:end] in wanted for end, letter in enumerate(name) if letter in "./")

    return lambda key, path: matches(key) or (path is not None and matches(dotted(path)))
