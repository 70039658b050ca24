"""`tracemark strip` moves an artifact's debug records into a symbol file."""

from pathlib import Path
from typing import Annotated

import typer

from tracemark.cli.options.common import JsonFlag, refuse_other_file
from tracemark.cli.terminal import show_result


def strip(
    artifact: Annotated[Path, typer.Argument(metavar="ARTIFACT", help="An asset, an ONNX file or a bundle.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="PATH", help="Where the stripped artifact goes. By default, in place."),
    ] = None,
    symbols: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The symbol file to write. By default, the output with .symbols added."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Move an artifact's debug records into a symbol file.

    Every name of a file, a function or a module goes with them.
    """
    refuse_other_file(output, "an artifact")
    from tracemark import debugging

    show_result(debugging.strip(artifact, output, symbols=symbols), as_json)
