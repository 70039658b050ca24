"""`tracemark reduce` cuts an artifact down to the fewest ops that show a fault."""

from pathlib import Path
from typing import Annotated

import typer

from tracemark.cli.options.common import (
    ArtifactArgument,
    EntrypointOption,
    InputsOption,
    JsonFlag,
    SourceRootsOption,
    SymbolsOption,
    ThreadsOption,
    asking_for_inputs,
)
from tracemark.cli.options.comparing import AtolOption, EngineOption, TimeoutOption
from tracemark.cli.terminal import show_result


def reduce(
    artifact: ArtifactArgument,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PATH", help="The folder to write.")],
    inputs: InputsOption = None,
    entrypoint: EntrypointOption = None,
    fault: Annotated[
        str | None, typer.Option(metavar="KIND", help="nan, run, mismatch or build. By default, a failed run or a NaN.")
    ] = None,
    engine: EngineOption = None,
    test: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND", help="Your own test, which fails on the ONNX file and inputs that it is given."
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(metavar="X", min=0, help="The relative error that is no mismatch. By default, by precision."),
    ] = None,
    atol: AtolOption = 0.0,
    timeout: TimeoutOption = None,
    threads: ThreadsOption = None,
    symbols: SymbolsOption = None,
    source_roots: SourceRootsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Cut a model down to the ops that show a fault.

    Writes a folder with those ops as an ONNX file, their inputs, their source lines and a script that shows the fault.
    """
    from tracemark import debugging

    with asking_for_inputs(inputs):
        result = debugging.reduce(
            artifact,
            inputs or (),
            output,
            fault=fault,
            engine=engine,
            test=test,
            tolerance=tolerance,
            atol=atol,
            timeout=timeout,
            entrypoint=entrypoint,
            symbols=symbols,
            source_roots=source_roots or (),
            threads=threads,
        )
    show_result(result, as_json)
