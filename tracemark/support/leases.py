"""Leases on a file, which make a program that starts to write to it wait. Only Linux has them, for the file's owner."""

import os
import signal
import sys
import weakref

if sys.platform == "linux":
    import fcntl


class Lease:
    """An opening of a file that can hold a lease. A duplicate of the descriptor would share that with the original."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


class Leases:
    """Gives each reader of a file a lease of its own. Opening a file takes long, so the openings are used again."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._idle: list[Lease] = []
        _ALL.add(self)

    def begin(self) -> Lease:
        """Hold writers back. Raise BlockingIOError if one has the file open, or another OSError if it is not ours."""
        if sys.platform != "linux":
            raise OSError("only Linux has leases")
        try:
            lease = self._idle.pop()
        except IndexError:
            lease = Lease(self._descriptor)
        # The holder is told of a waiting writer by a signal. The default one kills it, and this one is ignored.
        fcntl.fcntl(lease.descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(lease.descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        return lease

    def end(self, lease: Lease) -> None:
        assert sys.platform == "linux"
        try:
            fcntl.fcntl(lease.descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError:
            return  # The system ends a lease that has kept a writer waiting too long.
        self._idle.append(lease)


_ALL = weakref.WeakSet[Leases]()


def _forget_openings() -> None:
    """Keep a forked child from ending its parent's leases."""
    for one in _ALL:
        one._idle.clear()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_forget_openings)
