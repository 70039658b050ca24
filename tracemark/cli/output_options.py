"""The options that say what `convert` writes."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tracemark.backends.tensorrt.settings import Settings
from tracemark.cli.options import parse_pairs
from tracemark.cli.tensorrt_options import TensorRtOptions, parse_profiles


class Kind(StrEnum):
    ASSET = "asset"
    ONNX = "onnx"
    BUNDLE = "bundle"
    TENSORRT = "tensorrt"


_BY_SUFFIX = {".tmk": Kind.ASSET, ".onnx": Kind.ONNX}


@dataclass(frozen=True, slots=True)
class OutputOptions:
    path: Annotated[Path, typer.Option("--output", "-o", help="A .tmk asset, an .onnx file, or a folder.")]
    to: Annotated[Kind | None, typer.Option(help="What to write. By default, the output's suffix says.")] = None
    debug: Annotated[str, typer.Option(help="The debug level: none, locations or source.")] = "locations"
    target: Annotated[str | None, typer.Option(help="For ONNX: standard, onnxruntime or tensorrt.")] = None
    opset: Annotated[int | None, typer.Option(help="For ONNX: the opset.")] = None
    external_data: Annotated[bool, typer.Option("--external-data", help="For ONNX: keep the weights beside it.")] = (
        False
    )
    entrypoint: Annotated[str | None, typer.Option(help="For ONNX: the entry point, if there are several.")] = None
    files: Annotated[
        list[str] | None, typer.Option("--file", metavar="ROLE=PATH", help="For a bundle: add a file.")
    ] = None
    size_limit: Annotated[int | None, typer.Option(help="For a bundle: fail above this many bytes.")] = None

    @property
    def kind(self) -> Kind:
        if (kind := self.to or _BY_SUFFIX.get(self.path.suffix)) is None:
            raise typer.BadParameter("it must end in .tmk or .onnx, unless --to is given", param_hint="--output")
        return kind

    def save_arguments(self, engines: TensorRtOptions) -> dict[str, Any]:
        """For the program's method that saves this kind. An option for another kind is bad usage."""
        kind, settings = self.kind, engines.settings()
        options: list[tuple[str, object, str, list[Kind]]] = [
            ("target", self.target, "--target", [Kind.ONNX, Kind.BUNDLE]),
            ("opset", self.opset, "--opset", [Kind.ONNX, Kind.BUNDLE]),
            ("external_data", self.external_data or None, "--external-data", [Kind.ONNX]),
            ("entrypoint_name", self.entrypoint, "--entrypoint", [Kind.ONNX]),
            ("files", parse_pairs(self.files, "--file") or None, "--file", [Kind.BUNDLE]),
            ("size_limit", self.size_limit, "--size-limit", [Kind.BUNDLE]),
            ("profiles", parse_profiles(engines.profiles) or None, "--profile", [Kind.TENSORRT]),
            ("settings", None if settings == Settings() else settings, "TensorRT's options", [Kind.TENSORRT]),
        ]
        for _, value, flag, kinds in options:
            if value is not None and kind not in kinds:
                message = f"it is only for {' and '.join(kinds)}, and the output is {kind}"
                raise typer.BadParameter(message, param_hint=flag)
        return {"debug": self.debug} | {name: value for name, value, *_ in options if value is not None}
