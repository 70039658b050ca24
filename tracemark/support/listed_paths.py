"""Checks the paths that a manifest lists. Each must mean one file inside the folder, on every operating system."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import count
from pathlib import PureWindowsPath

from tracemark.support.staging import is_staging

UNFINISHED = ".unfinished"
SWITCH = ".tracemark-switch"

_LONGEST_PATH = 1024
_LONGEST_STEM = 100
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_LITTER_FILES = (".DS_Store", "Thumbs.db", "desktop.ini", ".gitattributes", ".git")
_LITTER_FOLDERS = ("/__MACOSX", "/.git", "/.cache/huggingface", f"/{UNFINISHED}", f"/{SWITCH}")


def path_fault(path: str) -> str | None:
    """Return what is wrong with the path, as the end of a sentence about it, or None."""
    components = re.split(r"[/\\]", path)
    if PureWindowsPath(path).anchor:
        return "is absolute"
    if ".." in components:
        return "has a '..' component"
    if "\\" in path or ":" in path:
        return "has a backslash or a colon, which Windows reads as a separator"
    if any(not component.rstrip(". ") for component in components):
        return "has an empty or '.' component"
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in path):
        return "has a control character, or is not valid Unicode"
    if len(path) > _LONGEST_PATH:
        return f"is longer than {_LONGEST_PATH} characters"
    return None


def folded(path: str) -> str:
    """Return a form of the path that is equal for all paths that are one file on macOS or Windows."""
    caseless = unicodedata.normalize("NFD", unicodedata.normalize("NFD", path).casefold())
    return "/".join(component.rstrip(". ") for component in caseless.split("/"))


def portable_stems(names: Iterable[str]) -> dict[str, str]:
    """Give each name of a part or state a distinct file name, without a suffix, that is valid everywhere."""
    stems: dict[str, str] = {}
    taken: set[str] = set()
    for name in names:
        stem = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:_LONGEST_STEM].strip(".") or "_"
        stem = f"_{stem}" if _WINDOWS_DEVICE.fullmatch(stem) else stem
        candidates = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        stems[name] = next(candidate for candidate in candidates if folded(candidate) not in taken)
        taken.add(folded(stems[name]))
    return stems


def is_litter(path: str, is_folder: bool) -> bool:
    """Return whether a file manager, an archiver, git, the Hugging Face client or an unfinished save left the path."""
    name = path.rpartition("/")[2]
    if is_folder:
        return f"/{path}".endswith(_LITTER_FOLDERS) or is_staging(name)
    return name in _LITTER_FILES or name.startswith("._")
