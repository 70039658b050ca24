"""`tracemark diff`."""

from pathlib import Path
from typing import Annotated

import typer

from tracemark.cli.options import ArtifactArgument, JsonFlag, SourceRootsOption
from tracemark.cli.terminal import show_json


def diff(
    old: ArtifactArgument,
    new: ArtifactArgument,
    symbols: Annotated[
        list[Path] | None, typer.Option(help="The symbol file of a stripped artifact. Give one for each, in any order.")
    ] = None,
    source_roots: SourceRootsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List the ops, shapes, dtypes and weights that changed, by module and line. Exits with 1 if any did."""
    from tracemark import debugging

    difference = debugging.diff(old, new, symbols=symbols or (), source_roots=source_roots or ())
    if as_json:
        show_json(difference.to_json())
    else:
        print(difference)
    raise typer.Exit(1 if difference.differs else 0)
