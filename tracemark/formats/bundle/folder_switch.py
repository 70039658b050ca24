"""Changes several files of a folder in one step, and leaves the folder and its other files where they are.

Each file is first swapped for a link to its own content, by way of one link, `current`. Replacing that one changes
them all. Each link is then swapped for what it leads to, which is also how a switch that stopped is finished or undone.
"""

import errno
import os
import shutil
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from tracemark.support.listed_paths import SWITCH
from tracemark.support.staging import Staging, copy_access, make_parents, rename, sync


def can_switch(staging: Staging) -> bool:
    """Return whether the file system has symbolic links, and can rename one over another."""
    try:
        (staging.folder / "probe").symlink_to(os.curdir)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        return False
    return sys.platform != "win32"


def switch_files(staging: Staging, new: Mapping[str, Path], removed: Collection[str]) -> None:
    """Install the `new` files and delete the `removed` ones. The staging must be in the folder and have its turn."""
    folder, work, link = staging.folder.parent.resolve(), staging.folder / SWITCH, staging.folder / "link"
    places = {path: (folder / path).parent.resolve() / Path(path).name for path in (*removed, *new)}
    for path, place in places.items():
        if not place.is_relative_to(folder):
            raise OSError(errno.EXDEV, f"a link leads {path} out of the folder")
        if place.is_file():
            _duplicate(place.resolve(), work / "old" / path)
        if path in new:
            copy_access(place, _duplicate(new[path], work / "new" / path))
    (work / "current").symlink_to("old")
    (work / "next").symlink_to("new")
    try:
        sync(work)
        rename(work, folder / SWITCH)
        work = folder / SWITCH
        for path, place in places.items():
            make_parents(place)
            link.symlink_to(os.path.relpath(work / "current" / path, place.parent))
            rename(link, place)
        rename(work / "next", work / "current")
    finally:
        finish_or_undo_switch(folder)


def finish_or_undo_switch(folder: Path) -> None:
    """End any switch that is under way, leaving each file with the content that it shows at present."""
    if not (work := folder.resolve() / SWITCH).is_dir():
        return
    for link in [Path(above, name) for above, _, names in os.walk(folder) for name in names]:
        if not link.is_symlink() or not (content := Path(os.path.realpath(link))).is_relative_to(work):
            continue
        if content.exists():
            rename(content, link)
        else:
            link.unlink()
            remove_empty_parents(folder, link.relative_to(folder))
    shutil.rmtree(work)


def is_switched_off(path: Path) -> bool:
    """Return whether the path is a link for a file that only the other side of a switch has."""
    return os.path.islink(path) and not os.path.exists(path) and SWITCH in path.readlink().parts


def remove_empty_parents(folder: Path, path: Path) -> None:
    with suppress(OSError):
        for above in path.parents[:-1]:
            (folder / above).rmdir()


def _duplicate(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copy2(source, target)
    return target
