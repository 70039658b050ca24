"""`tracemark strip`."""

from pathlib import Path
from typing import Annotated

import typer

from tracemark.cli.options import JsonFlag
from tracemark.cli.terminal import show_json


def strip(
    artifact: Annotated[Path, typer.Argument(help="An asset, an ONNX file or a bundle.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Where the stripped artifact goes. By default, in place.")
    ] = None,
    symbols: Annotated[
        Path | None, typer.Option(help="The symbol file to write. By default, the result's path with .symbols added.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Move the debug records, and every file, function and module name, into a symbol file."""
    from tracemark import debugging

    result = debugging.strip(artifact, output, symbols=symbols)
    if as_json:
        show_json(result.to_json())
    else:
        print(result)
