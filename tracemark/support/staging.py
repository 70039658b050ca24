"""Prepares the files of a save in a hidden folder beside their target, called its staging.

A save holds a lock in its folder for as long as it lives, which is how the next one tells what a killed save left.
Whatever is renamed into view is on the disk first, so that a power cut cannot leave a name without its content.
"""

import errno
import os
import re
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO, TypeAlias

_NAME = re.compile(r"\.(?P<target>.*)\.[0-9a-f]{16}\.partial", re.DOTALL)
_LONGEST_TARGET = 48
"""Characters of the target's name, so that the folder's own fits in 255 bytes."""
_ALIVE, _TURN = "alive.lock", "turn.lock"

Approval: TypeAlias = Callable[[Path], None]
"""A check that is given a finished artifact before it is published, and raises to stop the save."""


@dataclass(frozen=True, slots=True)
class Staging:
    target: Path
    folder: Path

    @property
    def new(self) -> Path:
        """The path at which to write the target's replacement."""
        return self.folder / "new"

    def commit(self, staged: Path | None = None, target: Path | None = None) -> None:
        """Replace the target with the staged file in one step, keeping the target's owner and mode."""
        staged, target = staged or self.new, target or self.target
        sync(staged)
        copy_access(target, staged)
        rename(staged, target)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Keep out the other saves to this target, for a commit that takes several steps.

        Of any two saves the later one sees the earlier one's lock, and taking them in order cannot deadlock.
        """
        with ExitStack() as held:
            for folder in self.siblings():
                with suppress(OSError):
                    _lock(held.enter_context((folder / _TURN).open("r+b")), wait=True)
            yield

    def siblings(self) -> list[Path]:
        """Return the folders of all this user's saves to the target, running or killed, including this one."""
        name, owner, found = self.target.name[:_LONGEST_TARGET], self.folder.stat().st_uid, []
        with suppress(PermissionError), os.scandir(self.folder.parent) as entries:
            for entry in entries:
                if (match := _NAME.fullmatch(entry.name)) and match["target"] == name:
                    with suppress(FileNotFoundError):
                        if entry.is_dir(follow_symlinks=False) and entry.stat().st_uid == owner:
                            found.append(Path(entry))
        return sorted(found)


def is_staging(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


@contextmanager
def staging_for(target: Path, undo: Callable[[Staging], None] = lambda staging: None) -> Iterator[Staging]:
    """Yield a staging for the target, after clearing away those that killed saves left.

    At the end it is removed too, with any empty parent folders that it made. `undo` is given each staging before its
    removal, to take back a commit that stopped half-way.
    """
    with ExitStack() as stack:
        for missing in _missing_parents(target):
            stack.callback(_remove_if_empty, missing)
        staging = _claim(target, stack)
        stack.callback(undo, staging)
        for folder in staging.siblings():
            if folder != staging.folder:
                _clear_if_dead(Staging(target, folder), undo)
        yield staging


def sync(path: Path) -> None:
    """Wait until a file, or a folder with all that it holds, is on the disk."""
    if path.is_symlink():
        return
    if path.is_dir():
        for entry in path.iterdir():
            sync(entry)
    _sync_one(path)


def rename(source: Path, target: Path) -> None:
    """Replace `target` in one step, and wait until the change of name is on the disk."""
    make_parents(target)
    source.replace(target)
    _sync_one(target.parent)


def make_parents(path: Path) -> None:
    for folder in _missing_parents(path):
        folder.mkdir(parents=True, exist_ok=True)
        _sync_one(folder.parent)


def copy_access(source: Path, target: Path) -> None:
    """Copy the owner and mode, as far as this user and file system allow. A link has none of its own to give."""
    with suppress(OSError):
        status = source.lstat()
        if stat.S_ISLNK(status.st_mode):
            return
        if sys.platform != "win32":
            for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
                with suppress(OSError):
                    os.chown(target, owner, group)
        target.chmod(stat.S_IMODE(status.st_mode))


def _missing_parents(path: Path) -> list[Path]:
    """Return the parent folders that do not exist, outermost first."""
    return list(takewhile(lambda one: not os.path.lexists(one), path.parents))[::-1]


def _sync_one(path: Path) -> None:
    """Sync one file or folder where that is supported, which on Windows a folder is not. A disk's failure is raised."""
    flags = os.O_RDONLY
    if sys.platform == "win32":
        # It syncs only what is open for writing, and in text mode it would cut off a last byte of 0x1A.
        flags = os.O_RDWR | os.O_BINARY
    try:
        descriptor = os.open(path, flags)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


def _claim(target: Path, stack: ExitStack) -> Staging:
    """Create and lock a staging, and retry if another save clears it away before it is locked."""
    while True:
        if os.path.lexists(target.parent) and not target.parent.is_dir():
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        folder = target.with_name(f".{target.name[:_LONGEST_TARGET]}.{os.urandom(8).hex()}.partial")
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        make_parents(folder)
        # On Windows, a file inherits its access rights from the folder that it is made in, and keeps them when moved.
        folder.mkdir(0o777 if sys.platform == "win32" else 0o700, parents=True)
        with suppress(FileNotFoundError):
            alive = stack.enter_context((folder / _ALIVE).open("ab"))
            _lock(alive, wait=True)
            if os.path.samestat(os.fstat(alive.fileno()), (folder / _ALIVE).stat()):
                (folder / _TURN).touch()
                return Staging(target, folder)


def _clear_if_dead(staging: Staging, undo: Callable[[Staging], None]) -> None:
    with suppress(OSError):
        with (staging.folder / _ALIVE).open("ab") as alive:
            if not _lock(alive, wait=False):
                return
            undo(staging)
            shutil.rmtree(staging.folder, ignore_errors=True)
        # NFS keeps a file that is open, and so its folder.
        staging.folder.rmdir()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _lock(file: BinaryIO, wait: bool) -> bool:
    """Lock the file until it is closed or the process dies. Without locks, no save is ever taken for dead."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        return False
    return True
