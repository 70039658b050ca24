"""`tracemark engines`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tracemark.backends.tensorrt.pipeline.outcomes import ComponentResult, PipelineError
from tracemark.backends.tensorrt.settings import PRECISIONS
from tracemark.cli import tensorrt_options as options
from tracemark.cli.options import JsonFlag
from tracemark.cli.terminal import show, show_json

_REASONS = {"metadata": "by its metadata", "file name": "by its file name", "default": "by default"}


def engines(
    onnx_dir: Annotated[Path, typer.Argument(help="A folder of ONNX files from any exporter, or a bundle.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder of engines to write, or to update.")],
    precision: Annotated[
        str | None, typer.Option(help=f"What a component must have if it states none: {', '.join(PRECISIONS)}.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="A list of components. By default, ONNX_DIR/engines.json.")
    ] = None,
    profiles: options.ProfilesOption = None,
    guess_profiles: options.GuessProfilesFlag = False,
    compute_capabilities: options.ComputeCapabilitiesOption = None,
    workspace: options.WorkspaceOption = None,
    tf32: options.Tf32Flag = False,
    narrow_float64: options.NarrowFloat64Flag = False,
    library: options.LibraryOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Build a TensorRT engine for each component of a pipeline. Exits with 1 unless every one has its engine."""
    parsed_profiles = options.parse_profiles(profiles)
    settings = options.parse_settings(
        compute_capabilities,
        workspace,
        tf32=tf32,
        narrow_float64=narrow_float64,
        guess_profiles=guess_profiles,
        precision=precision,
        library=library,
    )
    from tracemark.backends.tensorrt.pipeline.building import build_engines

    try:
        results = build_engines(onnx_dir, output, config=config, profiles=parsed_profiles, settings=settings)
    except PipelineError as error:
        _report(output, error.components, as_json)
        raise
    _report(output, results, as_json)


def _report(output: Path, results: Sequence[ComponentResult], as_json: bool) -> None:
    is_complete = all(result.engine for result in results)
    if as_json:
        show_json({"path": str(output), "complete": is_complete, "components": list(map(asdict, results))})
        return
    for result in (result for result in results if result.engine):
        precision = f", {result.precision} {_REASONS[result.precision_source]}" if result.precision_source else ""
        show(f"{result.status:<9} {result.engine} from {result.onnx}{precision}")
    if is_complete:
        show(f"{output} is complete")
