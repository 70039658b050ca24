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
    HUB = "hub"
    TRITON = "triton"
    TENSORRT = "tensorrt"


_BY_SUFFIX = {".tmk": Kind.ASSET, ".onnx": Kind.ONNX}


@dataclass(frozen=True, slots=True)
class OutputOptions:
    path: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="PATH", help="A .tmk asset, an .onnx file, or with --to a folder."),
    ] = None
    to: Annotated[
        Kind | None,
        typer.Option(metavar="KIND", help="asset, onnx, bundle, hub, triton or tensorrt. By default, the suffix says."),
    ] = None
    debug: Annotated[
        str, typer.Option(metavar="LEVEL", help="What the ops record: none, locations, or source for the text too.")
    ] = "locations"
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="For ONNX: standard (the default), onnxruntime or tensorrt.")
    ] = None
    opset: OpsetOption = None
    external_data: Annotated[
        bool, typer.Option("--external-data", help="For onnx or hub: keep the weights in a file of their own.")
    ] = False
    entrypoint: EntrypointOption = None
    files: Annotated[
        list[str] | None,
        typer.Option(
            "--file", metavar="ROLE=PATH", help="For an asset or a bundle: add a file or a folder. Repeatable."
        ),
    ] = None
    size_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For a bundle: fail above this size, such as 200M.")
    ] = None
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="For Triton: the model's name, if not the folder's.")
    ] = None
    max_batch_size: Annotated[
        int | None, typer.Option(metavar="ROWS", help="For Triton: the most rows in a batch, or 0 for no batching.")
    ] = None
    strict: Annotated[
        bool, typer.Option("--strict", help="For TensorRT: fail on ops it refuses, which otherwise stay ONNX.")
    ] = False

    provider: Annotated[
        str | None, typer.Option(metavar="NAME", help="For an asset: compile for cpu (the default) or cuda.")
    ] = None
    with_engines: Annotated[
        bool, typer.Option("--engines", help="For an asset: store TensorRT engines in place of ONNX graphs.")
    ] = False
    onnx_fallback: Annotated[
        bool, typer.Option("--onnx-fallback", help="With --engines: add the model as ONNX, for machines with no GPU.")
    ] = False

    @property
    def kind(self) -> Kind:
        """What to write. A dry run may have no path, and is then for an asset unless `--to` says otherwise."""
        if self.path is None:
            return self.to or Kind.ASSET
        if (kind := self.to or _BY_SUFFIX.get(self.path.suffix)) is None:
            raise typer.BadParameter("it must end in .tmk or .onnx, unless --to is given", param_hint="--output")
        return kind

    def save_arguments(self, engines: TensorRtOptions, is_partitioned: bool) -> dict[str, Any]:
        """Return the arguments of the `Program` method that saves this kind. An option for another is bad usage."""
        kind, settings, profiles = self.kind, engines.settings(strict=self.strict), engines.profiles()
        options: list[tuple[str, object, str, list[Kind]]] = [
            ("target", self.target, "--target", [Kind.ONNX, Kind.BUNDLE, Kind.HUB, Kind.TRITON]),
            ("opset", self.opset, "--opset", [Kind.ONNX, Kind.BUNDLE, Kind.HUB, Kind.TRITON]),
            ("external_data", self.external_data or None, "--external-data", [Kind.ONNX, Kind.HUB]),
            ("entrypoint_name", self.entrypoint, "--entrypoint", [Kind.ONNX]),
            ("files", parse_pairs(self.files, "--file") or None, "--file", [Kind.ASSET, Kind.BUNDLE]),
            ("size_limit", parse_bytes(self.size_limit, "--size-limit"), "--size-limit", [Kind.BUNDLE]),
            ("name", self.name, "--name", [Kind.TRITON]),
            ("max_batch_size", self.max_batch_size, "--max-batch-size", [Kind.TRITON]),
            ("provider", self.provider, "--provider", [Kind.ASSET]),
            ("tensorrt", settings if self.with_engines else None, "--engines", [Kind.ASSET]),
            ("onnx_fallback", self.onnx_fallback or None, "--onnx-fallback", [Kind.ASSET]),
        ]
        for _, value, flag, kinds in options:
            if value is not None and kind not in kinds:
                message = f"it is only for {' and '.join(kinds)}, and the output is {kind}"
                raise typer.BadParameter(message, param_hint=flag)
        self._check_combinations(settings, bool(profiles), is_partitioned)
        arguments = {"debug": self.debug} | {name: value for name, value, *_ in options if value is not None}
        if kind is Kind.TENSORRT:
            arguments |= {"settings": settings, "profiles": profiles}
        elif self.with_engines:
            arguments["profiles"] = profiles
        return arguments

    def _check_combinations(self, settings: Settings, has_profiles: bool, is_partitioned: bool) -> None:
        """Refuse options that do not go together, before the model is converted."""
        kind = self.kind
        if kind is not Kind.TENSORRT and not self.with_engines and (has_profiles or settings != Settings()):
            message = f"it is only for tensorrt and for an asset with --engines, and the output is {kind}"
            raise typer.BadParameter(message, param_hint="--profile" if has_profiles else "TensorRT's options")
        if self.onnx_fallback and not self.with_engines:
            raise typer.BadParameter("it needs --engines, as a plain asset is ONNX", param_hint="--onnx-fallback")
        if self.provider is not None:
            _check_provider(self.provider, has_onnx=self.onnx_fallback or not self.with_engines)
        if is_partitioned and kind is Kind.ONNX and self.entrypoint is None:
            message = "an ONNX file holds one part, so name it here, or write them all as an asset or with --to bundle"
            raise typer.BadParameter(message, param_hint="--entrypoint")
        if is_partitioned and kind is Kind.HUB:
            raise typer.BadParameter(
                "a hub folder has the parts that its readers expect, and no others", param_hint="--to"
            )
        if kind is Kind.TRITON:
            from tracemark.backends.writers.triton.repository import check_options

            check_options(self.name, self.max_batch_size)
        if kind in _BY_SUFFIX.values():
            refuse_other_file(self.path, "an artifact")


def _check_provider(name: str, has_onnx: bool) -> None:
    """Refuse a provider now, which the save would refuse only once the model has been converted."""
    from tracemark.backends.targets.onnx import asset_target

    if asset_target(name).provider and not has_onnx:
        raise typer.BadParameter("beside --engines it is for the ONNX of --onnx-fallback", param_hint="--provider")
