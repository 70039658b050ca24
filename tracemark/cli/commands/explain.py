"""`tracemark explain` goes from a node or an error to its source, or back."""

import sys
from typing import Annotated

import typer

from tracemark.cli.options.common import ArtifactArgument, EntrypointOption, JsonFlag, SourceRootsOption, SymbolsOption
from tracemark.cli.terminal import show_result


def explain(
    artifact: ArtifactArgument,
    query: Annotated[
        str,
        typer.Argument(
            metavar="QUERY",
            help="A node, a tensor, a kernel, an engine's error message, file.py:42 or a module's path. "
            "With -, it is read from standard input.",
        ),
    ],
    entrypoint: EntrypointOption = None,
    symbols: SymbolsOption = None,
    source_roots: SourceRootsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Go from a node or an error to its source, or back."""
    from tracemark import debugging

    text = sys.stdin.buffer.read().decode(errors="replace") if query == "-" else query
    found = debugging.explain(artifact, text, entrypoint=entrypoint, symbols=symbols, source_roots=source_roots or ())
    show_result(found, as_json)
