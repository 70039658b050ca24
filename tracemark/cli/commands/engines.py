"""`tracemark engines` builds TensorRT engines from a folder of ONNX files."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracemark.backends.tensorrt.settings import PRECISIONS
from tracemark.cli.options.common import JsonFlag, with_groups
from tracemark.cli.options.tensorrt import TensorRtOptions
from tracemark.cli.terminal import show, show_json

if TYPE_CHECKING:
    from tracemark.backends.tensorrt.pipeline import ComponentResult

_REASONS = {"metadata": "by its metadata", "file name": "by its file name", "default": "by default"}


@with_groups
def engines(
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="A folder of ONNX files from any exporter, or a bundle.")
    ],
    *,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="PATH", help="The folder of engines to write, or to update.")
    ],
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A list of components. By default, FOLDER/engines.json.")
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"What a component must have if it states none: {', '.join(PRECISIONS)}."),
    ] = None,
    options: TensorRtOptions,
    as_json: JsonFlag = False,
) -> None:
    """Build TensorRT engines from a folder of ONNX files.

    An engine that is up to date is kept. Exits with 1 unless every component has its engine.
    """
    profiles, settings = options.profiles(), options.settings(precision=precision)
    from tracemark.backends.tensorrt.pipeline import PipelineError, build_engines

    try:
        results = build_engines(folder, output, config=config, profiles=profiles, settings=settings)
    except PipelineError as error:
        _show_results(output, error.components, as_json)
        raise
    _show_results(output, results, as_json)


def _show_results(output: Path, results: Sequence["ComponentResult"], as_json: bool) -> None:
    is_complete = all(result.engine for result in results)
    if as_json:
        show_json({"path": str(output), "complete": is_complete, "components": list(map(asdict, results))})
        return
    for result in (result for result in results if result.engine):
        precision = f", {result.precision} {_REASONS[result.precision_source]}" if result.precision_source else ""
        show(f"{result.status:<9} {result.engine} from {result.onnx}{precision}")
    if is_complete:
        show(f"{output} is complete")
