"""`tracemark check`."""

from dataclasses import asdict
from typing import Annotated

import typer

from tracemark.cli.option_groups import with_groups
from tracemark.cli.options import JsonFlag, ModelArgument
from tracemark.cli.terminal import printable, show, show_json
from tracemark.cli.weight_options import WeightOptions


@with_groups
def check(
    model: ModelArgument,
    *,
    target: Annotated[str, typer.Option(help="standard, onnxruntime or tensorrt for ONNX, or asset.")] = "standard",
    opset: Annotated[int | None, typer.Option(help="For ONNX: the opset.")] = None,
    weights: WeightOptions,
    as_json: JsonFlag = False,
) -> None:
    """List every op that cannot be converted for a target, without writing anything. Exits with 1 if there is one."""
    from tracemark.converter.loading import load_converter
    from tracemark.ir.refusals import refusal_error

    checkpoint = weights.open()
    refusals = load_converter(model).check(target=target, opset=opset, weights=checkpoint)
    if as_json:
        show_json({"refusals": [asdict(one) | {"location": str(one.origin.source_location or "")} for one in refusals]})
    elif refusals:
        print(printable(str(refusal_error(refusals)), multiline=True))
    else:
        show(f"every op converts for the target {target}")
    raise typer.Exit(1 if refusals else 0)
