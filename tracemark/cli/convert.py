"""`tracemark convert`."""

from pathlib import Path
from typing import Annotated

import typer

from tracemark.cli.options import JsonFlag, ModelArgument
from tracemark.cli.terminal import show, show_json


def convert(
    model: ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .tmk asset or an .onnx file.")],
    target: Annotated[str | None, typer.Option(help="For ONNX: standard (the default) or onnxruntime.")] = None,
    opset: Annotated[int | None, typer.Option(help="For ONNX: the opset.")] = None,
    external_data: Annotated[
        bool, typer.Option("--external-data", help="For ONNX: keep the weights beside it.")
    ] = False,
    dump_ir: Annotated[Path | None, typer.Option(help="A folder that gets the IR after each pass.")] = None,
    timings: Annotated[bool, typer.Option("--timings", help="Print how long each pass took.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Convert a model to an asset or to ONNX."""
    if output.suffix not in (".tmk", ".onnx"):
        raise typer.BadParameter("it must end in .tmk or .onnx", param_hint="--output")
    given = {"target": target, "opset": opset, "external_data": external_data or None}
    onnx_options = {name: value for name, value in given.items() if value is not None}
    if onnx_options and output.suffix == ".tmk":
        raise typer.BadParameter("--target, --opset and --external-data apply only to .onnx", param_hint="--output")

    # Importing the compiler takes seconds, which the other commands and --help should not pay.
    from tracemark.converter.loading import load_converter

    program = load_converter(model).convert(dump_ir=dump_ir)
    if output.suffix == ".tmk":
        program.save_asset(output)
    else:
        program.save_onnx(output, **onnx_options)  # type: ignore[arg-type]
    if as_json:
        passes = [{"name": name, "seconds": seconds} for name, seconds in program.pass_timings]
        show_json({"path": str(output), "bytes": output.stat().st_size, "passes": passes})
        return
    for name, seconds in program.pass_timings if timings else ():
        show(f"{seconds * 1000:9.1f} ms  {name}")
    show(f"wrote {output} ({output.stat().st_size:,} bytes)")
