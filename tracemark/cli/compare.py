"""`tracemark compare`."""

from pathlib import Path
from typing import Annotated

import typer

from tracemark.cli.options import (
    ArtifactArgument,
    EntrypointOption,
    InputsOption,
    JsonFlag,
    SourceRootsOption,
    SymbolsOption,
    ThreadsOption,
)
from tracemark.cli.terminal import show_json


def compare(
    model: Annotated[str, typer.Argument(help="A .pt2 file, hf:NAME, module:function, or another artifact.")],
    artifact: ArtifactArgument,
    inputs: InputsOption = None,
    weights: Annotated[Path | None, typer.Option(help="The checkpoint that the artifact was converted with.")] = None,
    simulate: Annotated[
        bool, typer.Option("--simulate", help="Run each op in its true precision, which a CPU's kernels do not.")
    ] = False,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The relative error that one op may make. By default, by precision.")
    ] = None,
    output_tolerance: Annotated[float | None, typer.Option(min=0, help="The same for an output.")] = None,
    atol: Annotated[float, typer.Option(min=0, help="Differences up to this do not count.")] = 0.0,
    entrypoint: EntrypointOption = None,
    symbols: SymbolsOption = None,
    model_symbols: Annotated[Path | None, typer.Option(help="The symbol file of MODEL, if that is stripped.")] = None,
    source_roots: SourceRootsOption = None,
    threads: ThreadsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a model and an artifact, and name the first op that makes an error. Exits with 1 if they diverge."""
    from tracemark import debugging

    result = debugging.compare(
        model,
        artifact,
        inputs or (),
        entrypoint=entrypoint,
        weights=weights,
        simulate=simulate,
        tolerance=tolerance,
        output_tolerance=output_tolerance,
        atol=atol,
        symbols=symbols,
        model_symbols=model_symbols,
        source_roots=source_roots or (),
        threads=threads,
    )
    if as_json:
        show_json(result.to_json())
    else:
        print(result)
    raise typer.Exit(1 if result.diverged else 0)
