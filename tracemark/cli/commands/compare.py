"""`tracemark compare` finds the first op of an artifact that differs from the model's."""

from pathlib import Path
from typing import Annotated

import typer

from tracemark.cli.options.common import (
    ArtifactArgument,
    EntrypointOption,
    InputsOption,
    JsonFlag,
    SarifOption,
    SourceRootsOption,
    SymbolsOption,
    ThreadsOption,
    TrustCodeFlag,
    asking_for_inputs,
    refuse_other_file,
    with_groups,
)
from tracemark.cli.options.comparing import AtolOption, EngineOption, TimeoutOption
from tracemark.cli.options.weights import KeyOptions, WeightsOption
from tracemark.cli.terminal import show_result


@with_groups
def compare(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="What was given to convert, or another artifact to go by.")
    ],
    artifact: ArtifactArgument,
    *,
    inputs: InputsOption = None,
    entrypoint: EntrypointOption = None,
    simulate: Annotated[
        bool, typer.Option("--simulate", help="Run each op in its true precision, which a CPU's kernels do not.")
    ] = False,
    engine: EngineOption = None,
    timeout: TimeoutOption = None,
    tolerance: Annotated[
        float | None,
        typer.Option(metavar="X", min=0, help="The relative error that one op may make. By default, by precision."),
    ] = None,
    output_tolerance: Annotated[float | None, typer.Option(metavar="X", min=0, help="The same for an output.")] = None,
    atol: AtolOption = 0.0,
    weights: WeightsOption = None,
    keys: KeyOptions,
    threads: ThreadsOption = None,
    symbols: SymbolsOption = None,
    model_symbols: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The symbol file of MODEL, if that is stripped.")
    ] = None,
    source_roots: SourceRootsOption = None,
    trust_code: TrustCodeFlag = False,
    sarif: SarifOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Name the first op that differs from the model's.

    The model and the artifact are run on the inputs. Exits with 1 if they diverge.
    """
    refuse_other_file(sarif, "a SARIF log")
    checkpoint = keys.open_weights(weights)
    from tracemark import debugging

    with asking_for_inputs(inputs):
        result = debugging.compare(
            model,
            artifact,
            inputs or (),
            entrypoint=entrypoint,
            weights=checkpoint,
            simulate=simulate,
            engine=engine,
            timeout=timeout,
            tolerance=tolerance,
            output_tolerance=output_tolerance,
            atol=atol,
            symbols=symbols,
            model_symbols=model_symbols,
            source_roots=source_roots or (),
            threads=threads,
            trust_code=trust_code,
        )
    show_result(result, as_json)
    if sarif:
        from tracemark.debugging.findings import write_comparison

        write_comparison(sarif, result, artifact, symbols, source_roots or ())
    raise typer.Exit(1 if result.diverged else 0)
