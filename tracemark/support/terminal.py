"""Escapes text for a terminal, and shows progress bars."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Show a progress bar on a terminal or in a notebook, and yield a function that adds to the amount done."""
    # rich is slow to import, and apps that only run models need not have it.
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    is_watched = console.is_terminal or console.is_jupyter
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not is_watched) as bar:
        task = bar.add_task("".join(filter(str.isprintable, description)), total=total)
        yield lambda amount: bar.advance(task, amount)


def escaped(text: str) -> str:
    """Spell each control character as in a Python string, so that text from a file cannot drive the terminal."""
    return text if text.isprintable() else "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)
