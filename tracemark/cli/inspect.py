"""`tracemark inspect`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tracemark.cli.options import ArtifactArgument, EntrypointOption, JsonFlag, SourceRootsOption, SymbolsOption
from tracemark.cli.terminal import show_json


def inspect(
    artifact: ArtifactArgument,
    by: Annotated[
        Literal["line", "module", "op", "weight"],
        typer.Option(help="List the ops by source line, as a module tree or one by one; or list the weights."),
    ] = "line",
    annotate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Show this source file with the ops that each line became.")
    ] = None,
    entrypoint: EntrypointOption = None,
    line: Annotated[
        list[str] | None, typer.Option(help="Only ops from model.py, model.py:42 or model.py:40-50.")
    ] = None,
    module: Annotated[list[str] | None, typer.Option(help="Only ops in this module, a path or a glob.")] = None,
    kind: Annotated[list[str] | None, typer.Option(help="Only ops of this kind, as MatMul or aten.linear.")] = None,
    symbols: SymbolsOption = None,
    source_roots: SourceRootsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List the entry points, their inputs, outputs and sizes, and the ops that each source line became."""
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
    if as_json:
        show_json(found.to_json())
    else:
        print(found)
