"""Stops a save at each of its steps, by a kill or by a full disk, and runs code without root's leave to write."""

import ctypes
import errno
import io
import os
import resource
import shutil
import signal
import sys
import threading
import traceback
from contextlib import contextmanager
from itertools import count
from pathlib import Path

_GROWING = {os.mkdir, os.symlink, os.link, os.sendfile}
_RENAMING = {os.rename, os.replace}


def _takes_space(frame, function):
    if function is io.open:
        return not set(str(frame.f_locals.get("mode", ""))).isdisjoint("wxa")
    if isinstance(function.__self__, io.BufferedWriter):
        return function.__name__ in ("write", "flush")
    return function in _GROWING or function in _RENAMING


def _changes_files(frame, function):
    # What a kill leaves of a folder that is being removed is the same at any point, but for its last entry.
    is_removal = function is os.rmdir or (function is os.unlink and frame.f_globals["__name__"] != "shutil")
    return is_removal or _takes_space(frame, function)


@contextmanager
def _watching(is_step, act):
    """Acts before each such call into the system, on any thread."""

    def watch(frame, event, function):
        if event == "c_call" and is_step(frame, function):
            act(function)

    threading.setprofile(watch)
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


@contextmanager
def _before_step(number, is_step, act):
    """Gives a list that gets the call, if it is reached."""
    steps, reached = count(), []

    def at_number(function):
        if next(steps) == number:
            reached.append(function)
            act()

    with _watching(is_step, at_number):
        yield reached


def snapshot(folder=os.curdir):
    """By path in the folder: a file's bytes, a link's target as a Path, or None for a folder."""
    files = {}
    for entry in os.scandir(folder):
        if entry.is_symlink():
            files[entry.name] = Path(entry).readlink()
        elif entry.is_dir():
            files |= {entry.name: None} | {f"{entry.name}/{name}": one for name, one in snapshot(entry).items()}
        else:
            files[entry.name] = Path(entry).read_bytes()
    return files


def restore(files):
    for entry in Path().iterdir():
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    for name, content in files.items():
        if isinstance(content, bytes):
            Path(name).write_bytes(content)
        else:
            os.symlink(content, name) if content else os.mkdir(name)


def snapshots_during(save):
    """What a kill would leave at each step, for a small part of the cost of a process for each."""
    found, folder = [], os.getcwd()
    with _watching(_changes_files, lambda _: found.append(snapshot(folder))):
        save()
    return found


def in_child(work):
    """Its exit code: 0, 1 if it raised, or minus the signal that ended it."""
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def killed_at(step, save):
    """False if the save has fewer steps, and so finished."""

    def work():
        with _before_step(step, _changes_files, lambda: os.kill(os.getpid(), signal.SIGKILL)):
            save()

    code = in_child(work)
    assert code in (0, -signal.SIGKILL)
    return bool(code)


def full_disk_at(step):
    def fail():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return _before_step(step, _takes_space, fail)


def was_rename(reached):
    return reached[0] in _RENAMING


@contextmanager
def files_limited_to(nbytes):
    """The system itself then cuts a write short."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def unprivileged(work):
    """Runs it in a child that file modes bind, as they do not bind root."""

    def bound():
        if os.geteuid() == 0:
            version, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
            assert ctypes.CDLL(None).capset(version, no_capabilities) == 0
        work()

    assert in_child(bound) == 0
