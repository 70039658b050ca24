"""The options that choose a precision, and the policy that they spell."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from tracemark.precision import Plan, Policy

PrecisionOption = Annotated[
    str | None, typer.Option(metavar="NAME|PLAN", help="Such as fp16, bf16, int8, int4 or fp8; or a saved plan.")
]
RulesOption = Annotated[
    list[str] | None,
    typer.Option("--rule", help="A precision for some ops, as in 'fp32,module=*.head' or 'fp16,line=net.py:42,force'."),
]
SamplesOption = Annotated[
    list[str] | None,
    typer.Option("--inputs", metavar="[ENTRYPOINT=]FILE", help="An .npz file with one sample. Repeatable."),
]
MinCosineOption = Annotated[float | None, typer.Option(help="A budget: the least cosine similarity on the samples.")]
MaxErrorOption = Annotated[float | None, typer.Option(help="A budget: the largest absolute error on the samples.")]
BlockSizeOption = Annotated[int | None, typer.Option(help="How many int4 or int8 weights share a scale.")]
ConvertIoFlag = Annotated[bool, typer.Option("--convert-io", help="Give float inputs and outputs the precision too.")]
SavePlanOption = Annotated[Path | None, typer.Option(help="A file for the plan, to give to --precision later.")]


def parse_precision(
    name: str | None,
    rules: Sequence[str] | None,
    samples: Sequence[str] | None,
    min_cosine: float | None,
    max_error: float | None,
    block_size: int | None,
    convert_io: bool,
) -> "Policy | Plan | None":
    is_refined = bool(rules or samples or convert_io) or (min_cosine, max_error, block_size) != (None, None, None)
    is_plan = name is not None and (name.endswith(".json") or os.sep in name)
    if is_refined and (name is None or is_plan):
        raise typer.BadParameter("rules, samples, budgets and the like need its name", param_hint="--precision")
    if name is None:
        return None
    from tracemark.precision import Budget, Plan, Policy, Rule

    if is_plan:
        return Plan.load(name)
    budget = None if min_cosine is max_error is None else Budget(min_cosine=min_cosine, max_error=max_error)
    parsed = [Rule.parse(text) for text in rules or ()]
    return Policy(
        name, parsed, samples=_read(samples or ()), budget=budget, block_size=block_size, convert_io=convert_io
    )


def _read(texts: Sequence[str]) -> Any:
    from tracemark.formats.arrays import read_arrays

    samples: dict[str, list[Any]] = {}
    for text in texts:
        entrypoint, _, path = text.partition("=") if "=" in text and not os.path.exists(text) else ("", "", text)
        positional, named = read_arrays(path)
        if positional and named:
            raise typer.BadParameter(f"{path} has arrays both by position and by name", param_hint="--inputs")
        samples.setdefault(entrypoint, []).append(named or tuple(positional))
    return samples[""] if list(samples) == [""] else samples
