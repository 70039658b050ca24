"""The options that say what `convert` writes."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tracemark.backends.tensorrt.settings import Settings
from tracemark.cli.options.common import EntrypointOption, OpsetOption, parse_bytes, parse_pairs, refuse_other_file
from tracemark.cli.options.tensorrt import TensorRtOptions


class Kind(StrEnum):
    ASSET = "asset"
    ONNX = "onnx"
    BUNDLE = "bundle"
    TENSORRT = "tensorrt"


_BY_SUFFIX = {".tmk": Kind.ASSET, ".onnx": Kind.ONNX}


@dataclass(frozen=True, slots=True)
class OutputOptions:
    path: Annotated[
        Path, typer.Option("--output", "-o", metavar="PATH", help="A .tmk asset, an .onnx file, or with --to a folder.")
    ]
    to: Annotated[
        Kind | None,
        typer.Option(metavar="KIND", help="asset, onnx, bundle or tensorrt. By default, the output's suffix says."),
    ] = None
    debug: Annotated[
        str, typer.Option(metavar="LEVEL", help="What the ops record: none, locations, or source for the text too.")
    ] = "locations"
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="For ONNX: standard (the default), onnxruntime or tensorrt.")
    ] = None
    opset: OpsetOption = None
    external_data: Annotated[
        bool, typer.Option("--external-data", help="For an ONNX file: keep the weights in PATH.data.")
    ] = False
    entrypoint: EntrypointOption = None
    files: Annotated[
        list[str] | None,
        typer.Option("--file", metavar="ROLE=PATH", help="For a bundle: add a file or a folder. Repeatable."),
    ] = None
    size_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For a bundle: fail above this size, such as 200M.")
    ] = None
    strict: Annotated[
        bool, typer.Option("--strict", help="For TensorRT: fail on ops it refuses, which otherwise stay ONNX.")
    ] = False

    @property
    def kind(self) -> Kind:
        if (kind := self.to or _BY_SUFFIX.get(self.path.suffix)) is None:
            raise typer.BadParameter("it must end in .tmk or .onnx, unless --to is given", param_hint="--output")
        return kind

    def save_arguments(self, engines: TensorRtOptions) -> dict[str, Any]:
        """Return the arguments of the `Program` method that saves this kind. An option for another is bad usage."""
        kind, settings = self.kind, engines.settings(strict=self.strict)
        options: list[tuple[str, object, str, list[Kind]]] = [
            ("target", self.target, "--target", [Kind.ONNX, Kind.BUNDLE]),
            ("opset", self.opset, "--opset", [Kind.ONNX, Kind.BUNDLE]),
            ("external_data", self.external_data or None, "--external-data", [Kind.ONNX]),
            ("entrypoint_name", self.entrypoint, "--entrypoint", [Kind.ONNX]),
            ("files", parse_pairs(self.files, "--file") or None, "--file", [Kind.BUNDLE]),
            ("size_limit", parse_bytes(self.size_limit, "--size-limit"), "--size-limit", [Kind.BUNDLE]),
            ("profiles", engines.profiles() or None, "--profile", [Kind.TENSORRT]),
            ("settings", None if settings == Settings() else settings, "TensorRT's options", [Kind.TENSORRT]),
        ]
        for _, value, flag, kinds in options:
            if value is not None and kind not in kinds:
                message = f"it is only for {' and '.join(kinds)}, and the output is {kind}"
                raise typer.BadParameter(message, param_hint=flag)
        if kind in _BY_SUFFIX.values():
            refuse_other_file(self.path, "an artifact")
        return {"debug": self.debug} | {name: value for name, value, *_ in options if value is not None}
