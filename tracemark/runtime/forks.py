"""Keeps loaded models safe in the child of a `fork`, which has the parent's memory but only one of its threads."""

import ctypes
import os
from typing import Protocol
from weakref import WeakSet, WeakValueDictionary


class _Repairable(Protocol):
    def _after_fork(self) -> None: ...


_THREAD_OWNERS = WeakValueDictionary[int, object]()
"""The objects that own threads. Unlike a set, it can be listed while another thread adds to it."""
_REPAIRABLE = WeakSet[_Repairable]()
_held_while_forking: list[list[object]] = []


def never_destroy_in_children(owner: object) -> None:
    """Keep an object alive in forked children, where its destructor would wait for ever for its threads."""
    _THREAD_OWNERS[id(owner)] = owner


def repair_in_children(one: _Repairable) -> None:
    """Have an object's `_after_fork` called in each child, to replace the locks and threads of the parent."""
    _REPAIRABLE.add(one)


def _in_child() -> None:
    # A reference that is never given back outlasts even the interpreter's exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_held_while_forking)))
    _held_while_forking.clear()
    for one in _REPAIRABLE:
        one._after_fork()
    if os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
        _skip_static_destructors()


def _skip_static_destructors() -> None:
    """End the process as soon as Python has finished, since ONNX Runtime's would wait for its telemetry thread.

    That thread exists if the program imported ONNX Runtime before Tracemark. Handlers run in reverse order.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
        libc.__cxa_atexit(libc.fflush, None, None)


if hasattr(os, "register_at_fork"):
    # What only the other threads refer to is dropped in the child before any hook runs there.
    os.register_at_fork(
        before=lambda: _held_while_forking.append([ref() for ref in _THREAD_OWNERS.valuerefs()]),
        after_in_parent=_held_while_forking.pop,
        after_in_child=_in_child,
    )
