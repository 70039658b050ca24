"""`tracemark convert` converts a model, checks it against eager PyTorch and saves it."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tracemark.cli.options.common import JsonFlag, ModelArgument, TrustCodeFlag, with_groups
from tracemark.cli.options.output import Kind, OutputOptions
from tracemark.cli.options.partitioning import PartitionOptions
from tracemark.cli.options.precision import PrecisionOptions
from tracemark.cli.options.tensorrt import TensorRtOptions
from tracemark.cli.options.weights import KeyOptions, WeightsOption
from tracemark.cli.terminal import refusal_as_json, show, show_json
from tracemark.errors import ConversionError
from tracemark.support.gc_tuning import collecting_young_only
from tracemark.support.stopwatch import Stopwatch, step, timing

if TYPE_CHECKING:
    from tracemark.converter import Program
    from tracemark.partitioning import PartitionReport


@with_groups
def convert(
    model: ModelArgument,
    *,
    output: OutputOptions,
    engines: TensorRtOptions,
    precision: PrecisionOptions,
    parts: PartitionOptions,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the parts, with their tensors and weights, and write no artifact.")
    ] = False,
    weights: WeightsOption = None,
    keys: KeyOptions,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Do not check the result against eager PyTorch.")
    ] = False,
    trust_code: TrustCodeFlag = False,
    dump_ir: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Write the IR after each pass.")] = None,
    timings: Annotated[bool, typer.Option("--timings", help="Print how long each step of the command took.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Convert a model to an asset, ONNX, a folder or engines.

    The result is first checked against eager PyTorch. If they differ, nothing is written and the exit status is 1.
    """
    with timing() as stopwatch, collecting_young_only():
        if output.path is None and not dry_run:
            raise typer.BadParameter("it must be given, except in a --dry-run", param_hint="--output")
        arguments = output.save_arguments(engines, parts.is_wanted)
        names, strategies = parts.names(), parts.strategies()
        policy, checkpoint = precision.policy(), keys.open_weights(weights)
        from tracemark.formats.bundle.folder_writer import refuse_if_taken
        from tracemark.model_loading import load_converter, load_hub_model

        path = None if dry_run else output.path
        if path and output.kind in (Kind.BUNDLE, Kind.HUB, Kind.TRITON, Kind.TENSORRT):
            refuse_if_taken(path)
        with step("load the model"):
            for_hub = load_hub_model(model, checkpoint) if output.to is Kind.HUB else None
            converter = for_hub.converter if for_hub else load_converter(model, trust_code, checkpoint)
        with step("import"):
            check = not (no_check or dry_run)
            program = converter.convert(precision=policy, weights=checkpoint, check=check, dump_ir=dump_ir)
        plan = program.precision_plan
        # A search can take minutes, so its plan is stored even if the save then fails.
        if precision.save_plan and plan:
            plan.save(precision.save_plan)
        report = str(plan) if precision.has_budget else ""
        if parts.is_wanted:
            program = program.partition(*strategies, names=names)
        try:
            if path:
                save = partial(for_hub.save, program) if for_hub else getattr(program, f"save_{output.kind}")
                with step("write"):
                    save(path, **arguments)
        except ConversionError:
            if as_json and program.check_result and program.check_result.passed is False:
                show_json(_as_json(None, program, report, stopwatch))
            raise
    if as_json:
        partition = {"partition_report": _report_as_json(program.partition_report())} if dry_run else {}
        show_json(_as_json(path, program, report, stopwatch) | partition)
        return
    for name, seconds in (*stopwatch.seconds.items(), ("in all", sum(stopwatch.seconds.values()))) if timings else ():
        show(f"{seconds * 1000:9.1f} ms  {name}")
    for line in report.splitlines():
        show(line)
    if path:
        show(f"wrote {path} ({_size(path):,} bytes)")
        show(str(program.check_result))
    else:
        print(program.partition_report())


def _as_json(written: Path | None, program: "Program", report: str, stopwatch: Stopwatch) -> dict[str, Any]:
    return {
        "path": written and str(written),
        "bytes": written and _size(written),
        "steps": [{"name": name, "seconds": seconds} for name, seconds in stopwatch.seconds.items()],
        "passes": [{"name": name, "seconds": seconds} for name, seconds in program.pass_timings],
        "precision_report": report,
        "check": program.check_result and program.check_result.to_json(),
    }


def _report_as_json(report: "PartitionReport") -> dict[str, Any]:
    parts = report.parts.values()
    listed = [asdict(part) | {"fallbacks": list(map(refusal_as_json, part.fallbacks))} for part in parts]
    return {"entry_points": dict(report.entry_points), "parts": listed, "weight_bytes": report.weight_bytes}


def _size(output: Path) -> int:
    return sum(file.stat().st_size for file in (output, *output.rglob("*")) if file.is_file())
