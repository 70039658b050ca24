"""`tracemark inspect` shows an artifact's interface, weights and ops."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tracemark.cli.options.common import ArtifactArgument, EntrypointOption, JsonFlag, SourceRootsOption, SymbolsOption
from tracemark.cli.terminal import show_result


def inspect(
    artifact: ArtifactArgument,
    by: Annotated[
        Literal["line", "module", "op", "weight"],
        typer.Option(metavar="VIEW", help="What to list by: line, module, op or weight."),
    ] = "line",
    annotate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Show this source file with the ops that each line became.")
    ] = None,
    entrypoint: EntrypointOption = None,
    line: Annotated[
        list[str] | None,
        typer.Option(metavar="PLACE", help="Only ops from model.py, model.py:42 or model.py:40-50. Repeatable."),
    ] = None,
    module: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Only ops in this module or below it. Repeatable.")
    ] = None,
    kind: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Only ops of this kind, as MatMul or aten.linear. Repeatable."),
    ] = None,
    symbols: SymbolsOption = None,
    source_roots: SourceRootsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show an artifact's interface, and the ops of each line."""
    from tracemark import debugging

    found = debugging.inspect(
        artifact,
        by=by,
        annotate=annotate,
        entrypoint=entrypoint,
        lines=line or (),
        modules=module or (),
        kinds=kind or (),
        symbols=symbols,
        source_roots=source_roots or (),
    )
    show_result(found, as_json)
