"""The cells of a notebook or of IPython, whose text is only in `linecache`."""

import linecache
import re
import sys
from collections.abc import Iterator

_KERNEL_FILE = re.compile(r".*[/\\]ipykernel_\d+[/\\](\d+\.py)")


def cell_name(path: str) -> str | None:
    """By the number that its prompt shows, if its shell runs here. A kernel's own name for it has a process id."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    label = getattr(getattr(shell, "compile", None), "format_code_name", lambda path: None)(path)
    if label and (number := re.search(r"\d+", label[1])):
        return f"<cell {number[0]}>"
    return found[1] if (found := _KERNEL_FILE.fullmatch(path)) else None


def cells_named(name: str) -> Iterator[list[str]]:
    """The lines of each cell of this process that a record's name may mean."""
    for path, entry in list(linecache.cache.items()):
        if len(entry) > 1 and (cell_name(path) or (path.startswith("<") and path)) == name:
            yield [line.removesuffix("\n") for line in entry[2]]
