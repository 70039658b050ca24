"""`tracemark diff` shows what changed between two artifacts."""

from pathlib import Path
from typing import Annotated

import typer

from tracemark.cli.options.common import JsonFlag, SourceRootsOption
from tracemark.cli.terminal import show_result


def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The earlier artifact, of any kind.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The later one.")],
    symbols: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="The symbol file of a stripped artifact. Repeatable, in any order."),
    ] = None,
    source_roots: SourceRootsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what changed between two artifacts.

    Ops, shapes, dtypes and weights are listed by module and line. Exits with 1 if any changed.
    """
    from tracemark import debugging

    difference = debugging.diff(old, new, symbols=symbols or (), source_roots=source_roots or ())
    show_result(difference, as_json)
    raise typer.Exit(1 if difference.differs else 0)
