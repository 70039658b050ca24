"""The hidden folder in which a save prepares its files, beside their place.

A save holds a lock in its folder for as long as it lives, which is how the next one tells what a killed save left.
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
from typing import BinaryIO

_NAME = re.compile(r"\.(?P<target>.*)\.[0-9a-f]{16}\.partial", re.DOTALL)
_LONGEST_TARGET = 48
"""Characters of the target's name, so that the folder's own fits in 255 bytes."""
_ALIVE, _TURN = "alive.lock", "turn.lock"


@dataclass(frozen=True, slots=True)
class Staging:
    target: Path
    folder: Path

    @property
    def new(self) -> Path:
        """For what is to take the target's place."""
        return self.folder / "new"

    def commit(self, staged: Path | None = None, target: Path | None = None) -> None:
        """In one step, keeping the owner and the mode of what was there."""
        staged, target = staged or self.new, target or self.target
        copy_access(target, staged)
        staged.replace(target)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Keeps out the other saves to this target, for a commit that takes several steps.

        Of any two saves the later one sees the earlier one's lock, and taking them in order cannot deadlock.
        """
        with ExitStack() as held:
            for folder in self.siblings():
                with suppress(OSError):
                    _lock(held.enter_context((folder / _TURN).open("r+b")), wait=True)
            yield

    def siblings(self) -> list[Path]:
        """The folders of this user's saves to the target, living or dead, and this one too."""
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
    """Clears away what killed saves to the target left, and at the end all of its own, new empty parents included.

    `undo` is given each staging before it is removed, to take back a commit that stopped half-way.
    """
    with ExitStack() as stack:
        for missing in reversed(list(takewhile(lambda one: not os.path.lexists(one), target.parents))):
            stack.callback(_remove_if_empty, missing)
        staging = _claim(target, stack)
        stack.callback(undo, staging)
        for folder in staging.siblings():
            if folder != staging.folder:
                _clear_if_dead(Staging(target, folder), undo)
        yield staging


def copy_access(source: Path, target: Path) -> None:
    """As far as this user and this file system allow. A link has no access of its own to give."""
    with suppress(OSError):
        status = source.lstat()
        if stat.S_ISLNK(status.st_mode):
            return
        if sys.platform != "win32":
            for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
                with suppress(OSError):
                    os.chown(target, owner, group)
        target.chmod(stat.S_IMODE(status.st_mode))


def _claim(target: Path, stack: ExitStack) -> Staging:
    """Until it is locked, another save may take the new folder for a dead one's."""
    while True:
        if os.path.lexists(target.parent) and not target.parent.is_dir():
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        folder = target.with_name(f".{target.name[:_LONGEST_TARGET]}.{os.urandom(8).hex()}.partial")
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        folder.mkdir(0o700, parents=True)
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
    """Until the file is closed or the process dies. Where there are no locks, no save is ever taken for dead."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        return False
    return True
