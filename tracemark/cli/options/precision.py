"""The options that choose a precision, and the policy that they spell."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tracemark.errors import ArtifactError, UsageError
from tracemark.support.input_files import allow_replacing

if TYPE_CHECKING:
    from tracemark.precision import Plan, Policy


@dataclass(frozen=True, slots=True)
class PrecisionOptions:
    precision: Annotated[
        str | None,
        typer.Option(metavar="NAME|PLAN", help="Such as fp16, bf16, int8, int8-dynamic, int4 or fp8; or a saved plan."),
    ] = None
    rules: Annotated[
        list[str] | None,
        typer.Option(
            "--rule",
            metavar="RULE",
            help="A precision for some ops, as in 'fp32,module=*.head' or 'fp16,line=net.py:42,force'. Repeatable.",
        ),
    ] = None
    samples: Annotated[
        list[str] | None,
        typer.Option(
            "--inputs", metavar="[ENTRYPOINT=]FILE", help="A sample for the precision, as .npz or .npy. Repeatable."
        ),
    ] = None
    sample_texts: Annotated[
        list[Path] | None,
        typer.Option("--sample-text", metavar="FILE", help="A text file as samples for an hf: model. Repeatable."),
    ] = None
    min_cosine: Annotated[
        float | None, typer.Option(metavar="X", help="A budget: the least cosine similarity on the samples.")
    ] = None
    max_error: Annotated[
        float | None, typer.Option(metavar="X", help="A budget: the largest absolute error on the samples.")
    ] = None
    block_size: Annotated[
        int | None, typer.Option(metavar="N", help="How many int4 or int8 weights share a scale.")
    ] = None
    convert_io: Annotated[
        bool, typer.Option("--convert-io", help="Give float inputs and outputs the precision too.")
    ] = False
    save_plan: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the plan, to give to --precision later.")
    ] = None

    @property
    def has_budget(self) -> bool:
        return self.min_cosine is not None or self.max_error is not None

    def policy(self) -> "Policy | Plan | None":
        name = self.precision
        if self.save_plan and name is None:
            raise typer.BadParameter("there is no plan without --precision", param_hint="--save-plan")
        if self.save_plan:
            _refuse_other_files(self.save_plan)
        if self.samples and self.sample_texts:
            raise typer.BadParameter("the samples are either texts or --inputs", param_hint="--sample-text")
        has_samples = self.samples or self.sample_texts
        is_refined = self.rules or has_samples or self.convert_io or self.has_budget or self.block_size is not None
        is_plan = name is not None and (name.endswith(".json") or os.sep in name)
        if is_refined and (name is None or is_plan):
            raise typer.BadParameter("rules, samples, budgets and the like need its name", param_hint="--precision")
        if name is None:
            return None
        from tracemark.passes.precision.policy import parse_rule
        from tracemark.precision import Budget, Plan, Policy

        if is_plan:
            return Plan.load(name)
        return Policy(
            name,
            [parse_rule(text) for text in self.rules or ()],
            samples=self.sample_texts or _read_samples(self.samples or ()),
            budget=Budget(min_cosine=self.min_cosine, max_error=self.max_error) if self.has_budget else None,
            block_size=self.block_size,
            convert_io=self.convert_io,
        )


def _refuse_other_files(path: Path) -> None:
    # The model's source and configuration are read without Tracemark's knowing, so only a plan may be replaced.
    from tracemark.precision import Plan

    try:
        if path.is_file() and path.stat().st_size:
            Plan.load(path)
            allow_replacing(path)
    except ArtifactError as error:
        raise UsageError(f"writing {path} would overwrite a file that is not a plan; name another") from error


def _read_samples(texts: Sequence[str]) -> Any:
    from tracemark.support.arrays import read_arrays

    samples: dict[str, list[Any]] = {}
    for text in texts:
        entrypoint, _, path = text.partition("=") if "=" in text and not os.path.exists(text) else ("", "", text)
        positional, named = read_arrays(path)
        if positional and named:
            raise typer.BadParameter(f"{path} has arrays both by position and by name", param_hint="--inputs")
        samples.setdefault(entrypoint, []).append(named or tuple(positional))
    return samples[""] if list(samples) == [""] else samples
