"""Keeps a pickle from taking more time or memory than its length warrants."""

import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar

from tracemark.support.limits import DEEPEST_NESTING, MOST_KEY_VALUES, MOST_VALUES, check_count

_FRAME_LENGTH_BYTES = 8


def check_extent(root: Any, children_of: Callable[[Any], Iterable[Any] | None], most: int = MOST_VALUES) -> None:
    """Containers that share their items can describe a tree far larger than the file, or an endless one."""
    level, total = {id(root): (root, 1)}, 0
    for _ in range(DEEPEST_NESTING):
        below: dict[int, tuple[Any, int]] = {}
        for value, times in level.values():
            for child in children_of(value) or ():
                total += times
                if children_of(child) is not None:
                    below[id(child)] = child, times + below.get(id(child), (child, 0))[1]
        check_count("values", total, most)
        if not (level := below):
            return
    raise ValueError(f"it is nested more than {DEEPEST_NESTING} levels deep")


def check_keys(keys: Iterable[Any]) -> None:
    """Hashing a tuple visits all of it, by a recursion that nothing stops."""
    for key in keys:
        if isinstance(key, tuple | frozenset):
            check_extent(key, lambda value: value if isinstance(value, tuple | frozenset) else None, MOST_KEY_VALUES)


def _hashing(opcode: bytes, keys: slice) -> dict[int, Callable[[Any], None]]:
    """The opcode as it is, after a check of what it will hash."""
    plain = pickle._Unpickler.dispatch[opcode[0]]

    def load(self: Any) -> None:
        check_keys(self.stack[keys])
        plain(self)

    return {opcode[0]: load}


def _skip_frame(self: Any) -> None:
    self.read(_FRAME_LENGTH_BYTES)


class BoundedUnpickler(pickle._Unpickler):
    """The unpickler in C sizes its memo by an index in the file, so one changed byte makes it fill gigabytes."""

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        **_hashing(pickle.SETITEM, slice(-2, -1)),
        **_hashing(pickle.SETITEMS, slice(0, None, 2)),
        **_hashing(pickle.DICT, slice(0, None, 2)),
        **_hashing(pickle.ADDITEMS, slice(None)),
        **_hashing(pickle.FROZENSET, slice(None)),
        pickle.FRAME[0]: _skip_frame,
        # A bytearray would be filled with zeros before its content is known to be there.
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]],
    }

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self.read, self.readline = file.read, file.readline
        self.stack: list[Any] = []
        self.metastack: list[list[Any]] = []
        self.append = self.stack.append

    def load(self) -> Any:
        """Reads straight from the file, which is twice as quick as through frames."""
        read, dispatch = self.read, self.dispatch
        while (opcode := read(1)) != pickle.STOP:
            if not opcode:
                raise ValueError("it is cut short")
            if (step := dispatch.get(opcode[0])) is None:
                raise ValueError(f"it has the unknown opcode {opcode!r}")
            step(self)
        return self.stack.pop()
