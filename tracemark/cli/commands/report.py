"""`tracemark report` writes an HTML page of an artifact's source beside its ops."""

from pathlib import Path
from typing import Annotated

import typer

from tracemark.cli.options.common import (
    ArtifactArgument,
    EntrypointOption,
    JsonFlag,
    SourceRootsOption,
    SymbolsOption,
    ThreadsOption,
)
from tracemark.cli.terminal import show_result

_PAGE = Path("report.html")


def report(
    artifact: ArtifactArgument,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PATH", help="The page to write.")] = _PAGE,
    profile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Show times, from what `tracemark profile --json` printed.")
    ] = None,
    comparison: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Show errors, from what `tracemark compare --json` printed.")
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Show times, from running on this .npz or .npy file.")
    ] = None,
    entrypoint: EntrypointOption = None,
    threads: ThreadsOption = None,
    symbols: SymbolsOption = None,
    source_roots: SourceRootsOption = None,
    whole_files: Annotated[
        bool, typer.Option("--whole-files", help="Put all of each source file in the page, with any secret in it.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write an HTML page of the source beside the ops.

    It is one file that works offline, and holds the text of the functions behind the ops.
    """
    if inputs and profile:
        raise typer.BadParameter("it replaces --profile", param_hint="--inputs")
    if (entrypoint or threads) and not inputs:
        raise typer.BadParameter("they need --inputs", param_hint="--entrypoint and --threads")
    if output.suffix.lower() not in (".html", ".htm"):
        raise typer.BadParameter("it must end in .html", param_hint="--output")
    from tracemark import debugging

    measured = None
    if inputs:
        measured = debugging.profile(artifact, inputs, entrypoint=entrypoint, threads=threads, symbols=symbols)
    written = debugging.report(
        artifact,
        output,
        profile=measured or profile,
        comparison=comparison,
        symbols=symbols,
        source_roots=source_roots or (),
        whole_files=whole_files,
    )
    show_result(written, as_json)
