"""`tracemark convert`."""

from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tracemark.backends.tensorrt.settings import Settings
from tracemark.cli import precision_options as precisions
from tracemark.cli import tensorrt_options as engines
from tracemark.cli import weight_options as checkpoints
from tracemark.cli.options import JsonFlag, ModelArgument, parse_pairs
from tracemark.cli.terminal import show, show_json


class Kind(StrEnum):
    ASSET = "asset"
    ONNX = "onnx"
    BUNDLE = "bundle"
    TENSORRT = "tensorrt"


_BY_SUFFIX = {".tmk": Kind.ASSET, ".onnx": Kind.ONNX}
_OWN_OPTIONS = {
    "target": ("--target", Kind.ONNX, Kind.BUNDLE),
    "opset": ("--opset", Kind.ONNX, Kind.BUNDLE),
    "external_data": ("--external-data", Kind.ONNX),
    "entrypoint_name": ("--entrypoint", Kind.ONNX),
    "files": ("--file", Kind.BUNDLE),
    "size_limit": ("--size-limit", Kind.BUNDLE),
    "profiles": ("--profile", Kind.TENSORRT),
    "settings": ("TensorRT's options", Kind.TENSORRT),
}


def convert(
    model: ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .tmk asset, an .onnx file, or a folder.")],
    to: Annotated[Kind | None, typer.Option(help="What to write. By default, the output's suffix says.")] = None,
    debug: Annotated[str, typer.Option(help="The debug level: none, locations or source.")] = "locations",
    target: Annotated[str | None, typer.Option(help="For ONNX: standard, onnxruntime or tensorrt.")] = None,
    opset: Annotated[int | None, typer.Option(help="For ONNX: the opset.")] = None,
    external_data: Annotated[
        bool, typer.Option("--external-data", help="For ONNX: keep the weights beside it.")
    ] = False,
    entrypoint: Annotated[str | None, typer.Option(help="For ONNX: the entry point, if there are several.")] = None,
    files: Annotated[
        list[str] | None, typer.Option("--file", metavar="ROLE=PATH", help="For a bundle: add a file.")
    ] = None,
    size_limit: Annotated[int | None, typer.Option(help="For a bundle: fail above this many bytes.")] = None,
    weights: checkpoints.WeightsOption = None,
    weight_keys: checkpoints.KeysOption = None,
    drops: checkpoints.DropsOption = None,
    renames: checkpoints.RenamesOption = None,
    precision: precisions.PrecisionOption = None,
    rules: precisions.RulesOption = None,
    samples: precisions.SamplesOption = None,
    min_cosine: precisions.MinCosineOption = None,
    max_error: precisions.MaxErrorOption = None,
    block_size: precisions.BlockSizeOption = None,
    convert_io: precisions.ConvertIoFlag = False,
    save_plan: precisions.SavePlanOption = None,
    profiles: engines.ProfilesOption = None,
    guess_profiles: engines.GuessProfilesFlag = False,
    compute_capabilities: engines.ComputeCapabilitiesOption = None,
    workspace: engines.WorkspaceOption = None,
    tf32: engines.Tf32Flag = False,
    narrow_float64: engines.NarrowFloat64Flag = False,
    strict: engines.StrictFlag = False,
    library: engines.LibraryOption = None,
    dump_ir: Annotated[Path | None, typer.Option(help="A folder that gets the IR after each pass.")] = None,
    timings: Annotated[bool, typer.Option("--timings", help="Print how long each pass took.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Convert a model to an asset, an ONNX file, a bundle or TensorRT engines."""
    if (kind := to or _BY_SUFFIX.get(output.suffix)) is None:
        raise typer.BadParameter("it must end in .tmk or .onnx, unless --to is given", param_hint="--output")
    if save_plan and precision is None:
        raise typer.BadParameter("there is no plan without --precision", param_hint="--save-plan")
    settings = engines.parse_settings(
        compute_capabilities,
        workspace,
        tf32=tf32,
        narrow_float64=narrow_float64,
        guess_profiles=guess_profiles,
        strict=strict,
        library=library,
    )
    options = _applicable(
        kind,
        target=target,
        opset=opset,
        external_data=external_data or None,
        entrypoint_name=entrypoint,
        files=parse_pairs(files, "--file") or None,
        size_limit=size_limit,
        profiles=engines.parse_profiles(profiles) or None,
        settings=None if settings == Settings() else settings,
    )
    policy = precisions.parse_precision(precision, rules, samples, min_cosine, max_error, block_size, convert_io)
    checkpoint = checkpoints.open_weights(weights, weight_keys, drops, renames)

    # Importing the compiler takes seconds, which the other commands and --help should not pay.
    from tracemark.converter.loading import load_converter

    program = load_converter(model).convert(precision=policy, weights=checkpoint, dump_ir=dump_ir)
    # A search can take minutes, so its plan is stored even if the save then fails.
    if save_plan and (plan := program.precision_plan):
        plan.save(save_plan)
    getattr(program, f"save_{kind}")(output, debug=debug, **options)
    report = str(program.precision_plan) if min_cosine is not None or max_error is not None else ""
    _summarize(output, program.pass_timings if timings or as_json else (), report, as_json)


def _applicable(kind: Kind, **options: Any) -> Mapping[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    for flag, *kinds in (_OWN_OPTIONS[name] for name in given):
        if kind not in kinds:
            raise typer.BadParameter(f"it is only for {' and '.join(kinds)}, and the output is {kind}", param_hint=flag)
    return given


def _summarize(output: Path, timings: tuple[tuple[str, float], ...], report: str, as_json: bool) -> None:
    size = sum(file.stat().st_size for file in (output, *output.rglob("*")) if file.is_file())
    if as_json:
        passes = [{"name": name, "seconds": seconds} for name, seconds in timings]
        show_json({"path": str(output), "bytes": size, "passes": passes, "precision_report": report})
        return
    for line in (*(f"{seconds * 1000:9.1f} ms  {name}" for name, seconds in timings), *report.splitlines()):
        show(line)
    show(f"wrote {output} ({size:,} bytes)")
