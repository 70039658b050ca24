"""Keeps Python's cycle collector from taking over a conversion."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS = 100_000
_NEVER = 2**30

_holder = threading.Lock()


@contextmanager
def collecting_young_only() -> Iterator[None]:
    """Collect only young objects inside the block.

    A full collection visits all of torch and every op built so far, frees next to nothing, and recurs as they grow. The
    settings belong to the process, so of several conversions at once only the first changes and restores them.
    """
    if not _holder.acquire(blocking=False):
        yield
        return
    usual = gc.get_threshold()
    try:
        gc.set_threshold(usual[0] and max(usual[0], _YOUNG_OBJECTS), _NEVER, _NEVER)
        yield
    finally:
        gc.set_threshold(*usual)
        _holder.release()
