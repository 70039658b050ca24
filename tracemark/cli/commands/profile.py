"""`tracemark profile` shows where an artifact's time and memory go."""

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
    refuse_other_file,
)
from tracemark.cli.terminal import show, show_json


def profile(
    artifact: ArtifactArgument,
    inputs: InputsOption = None,
    recorded: Annotated[
        Path | None,
        typer.Option(
            "--from", metavar="FILE", help="A profile from ONNX Runtime or trtexec, to read instead of running."
        ),
    ] = None,
    layer_info: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With --from: what trtexec --exportLayerInfo wrote.")
    ] = None,
    entrypoint: EntrypointOption = None,
    runs: Annotated[int, typer.Option(metavar="N", min=1, help="How many runs to time.")] = 10,
    warmup: Annotated[int, typer.Option(metavar="N", min=0, help="How many runs come first and do not count.")] = 2,
    threads: ThreadsOption = None,
    top: Annotated[int, typer.Option(metavar="N", min=1, help="How many rows each table has.")] = 10,
    trace: Annotated[
        Path | None,
        typer.Option("--trace", "--output", "-o", metavar="PATH", help="Write the runs to a .json file for Perfetto."),
    ] = None,
    symbols: SymbolsOption = None,
    source_roots: SourceRootsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show where time and memory go, by line and module."""
    if inputs and recorded:
        raise typer.BadParameter("it replaces --inputs", param_hint="--from")
    if layer_info and not recorded:
        raise typer.BadParameter("it needs --from", param_hint="--layer-info")
    refuse_other_file(trace, "a trace")
    from tracemark import debugging

    with asking_for_inputs(inputs):
        result = debugging.profile(
            artifact,
            inputs,
            recorded=recorded,
            layer_info=layer_info,
            entrypoint=entrypoint,
            runs=runs,
            warmup=warmup,
            threads=threads,
            trace=trace,
            symbols=symbols,
            source_roots=source_roots or (),
        )
    if as_json:
        show_json(result.to_json())
        return
    print(result.text(top))
    if trace:
        show()
        show(f"wrote {trace}, which ui.perfetto.dev opens")
