"""The options that `compare` and `reduce` share."""

from typing import Annotated

import typer

EngineOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="What runs the artifact: onnxruntime, openvino, opencv, tensorrt or a driver's .py file. A device or a "
        "provider may follow, as in onnxruntime:cuda.",
    ),
]
TimeoutOption = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="How long a build or a run may take. By default, 600.")
]
AtolOption = Annotated[float, typer.Option(metavar="X", min=0, help="Differences up to this do not count.")]
