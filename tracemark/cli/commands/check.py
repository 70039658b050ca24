"""`tracemark check` lists the ops of a model that cannot be converted."""

from typing import Annotated

import typer

from tracemark.cli.options.common import (
    JsonFlag,
    ModelArgument,
    OpsetOption,
    SarifOption,
    TrustCodeFlag,
    refuse_other_file,
    with_groups,
)
from tracemark.cli.options.weights import KeyOptions, WeightsOption
from tracemark.cli.terminal import printable, refusal_as_json, show, show_json


@with_groups
def check(
    model: ModelArgument,
    *,
    target: Annotated[
        str, typer.Option(metavar="NAME", help="standard, onnxruntime or tensorrt for ONNX; or asset.")
    ] = "standard",
    opset: OpsetOption = None,
    weights: WeightsOption = None,
    keys: KeyOptions,
    trust_code: TrustCodeFlag = False,
    sarif: SarifOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List every op of a model that cannot be converted.

    No artifact is written. Exits with 1 if there is such an op.
    """
    refuse_other_file(sarif, "a SARIF log")
    checkpoint = keys.open_weights(weights)
    from tracemark.ir.refusals import refusal_error
    from tracemark.model_loading import load_converter

    refusals = load_converter(model, trust_code, checkpoint).check(target=target, opset=opset, weights=checkpoint)
    if as_json:
        show_json({"refusals": list(map(refusal_as_json, refusals))})
    elif refusals:
        print(printable(str(refusal_error(refusals)), multiline=True))
    else:
        show(f"every op converts for the target {target}")
    if sarif:
        from tracemark.debugging.findings import write_refusals

        write_refusals(sarif, refusals, model)
    raise typer.Exit(1 if refusals else 0)
