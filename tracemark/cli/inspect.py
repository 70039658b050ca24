"""`tracemark inspect`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tracemark.cli.options import JsonFlag
from tracemark.cli.terminal import show, show_json
from tracemark.debugging.listing import describe, operation_report
from tracemark.debugging.reading import read_artifact


def inspect(
    artifact: Annotated[Path, typer.Argument(help="A .tmk asset or an .onnx file that Tracemark wrote.")],
    as_json: JsonFlag = False,
) -> None:
    """List the entry points, their inputs and outputs, and the ops that each source line became."""
    contents = read_artifact(artifact)
    entries = [(contents.parts[name].signature, record) for name, record in contents.records().items()]
    if as_json:
        reports = [
            asdict(signature) | {"operations": [operation_report(op) for op in record.operations]}
            for signature, record in entries
        ]
        show_json({"format": contents.format, "entry_points": reports})
        return
    for signature, record in entries:
        for line in describe(signature, record):
            show(line)
