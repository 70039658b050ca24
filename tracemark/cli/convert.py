"""`tracemark convert`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracemark.cli.option_groups import with_groups
from tracemark.cli.options import JsonFlag, ModelArgument
from tracemark.cli.output_options import Kind, OutputOptions
from tracemark.cli.precision_options import PrecisionOptions
from tracemark.cli.tensorrt_options import TensorRtOptions
from tracemark.cli.terminal import show, show_json
from tracemark.cli.weight_options import KeyOptions, WeightsOption

if TYPE_CHECKING:
    from tracemark.converter.huggingface.pretrained import Pretrained
    from tracemark.debugging.comparing.trials import Agreement
    from tracemark.precision import Plan


@with_groups
def convert(
    model: ModelArgument,
    *,
    output: OutputOptions,
    engines: TensorRtOptions,
    precision: PrecisionOptions,
    weights: WeightsOption = None,
    keys: KeyOptions,
    dump_ir: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Write the IR after each pass.")] = None,
    timings: Annotated[bool, typer.Option("--timings", help="Print how long each pass took.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Convert a model to an asset, ONNX, a bundle or engines.

    For hf:NAME, the result is then checked against eager PyTorch. Exits with 1 if they differ.
    """
    arguments, policy, checkpoint = output.save_arguments(engines), precision.policy(), keys.open_weights(weights)

    # Importing the compiler takes seconds, which the other commands and --help should not pay.
    from tracemark.converter.loading import load_converter, load_pretrained
    from tracemark.formats.folder_writer import refuse_if_taken

    if output.kind in (Kind.BUNDLE, Kind.TENSORRT):
        refuse_if_taken(output.path)
    pretrained = load_pretrained(model)
    if pretrained and output.kind is Kind.BUNDLE:
        arguments["files"] = pretrained.files() | arguments.get("files", {})
    converter = pretrained.converter if pretrained else load_converter(model)
    program = converter.convert(precision=policy, weights=checkpoint, dump_ir=dump_ir)
    plan = program.precision_plan
    # A search can take minutes, so its plan is stored even if the save then fails.
    if precision.save_plan and plan:
        plan.save(precision.save_plan)
    getattr(program, f"save_{output.kind}")(output.path, **arguments)
    agreement = _checked(pretrained, output, weights, plan) if pretrained else None
    report = str(plan) if precision.has_budget else ""
    _summarize(output.path, program.pass_timings if timings or as_json else (), report, agreement, as_json)
    raise typer.Exit(1 if agreement and agreement.passed is False else 0)


def _checked(pretrained: "Pretrained", output: OutputOptions, weights: Path | None, plan: "Plan | None") -> "Agreement":
    from tracemark.debugging.comparing.trials import Agreement, run_trials

    if output.kind is Kind.TENSORRT:
        return Agreement(None, "engines run only on a GPU that they were built for")
    if weights:
        return Agreement(None, "it has other weights than the model; `tracemark compare --weights` can check it")
    return run_trials(output.path, pretrained.trials(), plan)


def _summarize(
    output: Path, timings: tuple[tuple[str, float], ...], report: str, agreement: "Agreement | None", as_json: bool
) -> None:
    size = sum(file.stat().st_size for file in (output, *output.rglob("*")) if file.is_file())
    if as_json:
        passes = [{"name": name, "seconds": seconds} for name, seconds in timings]
        check = agreement.to_json() if agreement else None
        show_json({"path": str(output), "bytes": size, "passes": passes, "precision_report": report, "check": check})
        return
    for line in (*(f"{seconds * 1000:9.1f} ms  {name}" for name, seconds in timings), *report.splitlines()):
        show(line)
    show(f"wrote {output} ({size:,} bytes)")
    if agreement:
        show(str(agreement))
