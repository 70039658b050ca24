"""`tracemark run`."""

from pathlib import Path
from typing import Annotated

import typer

from tracemark.cli.options import JsonFlag
from tracemark.cli.terminal import show, show_json


def run(
    asset: Annotated[Path, typer.Argument(help="A .tmk asset.")],
    inputs: Annotated[Path | None, typer.Option(help="An .npz file of arrays, by name or by position.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="An .npz file for the outputs.")] = None,
    entrypoint: Annotated[str | None, typer.Option(help="The entry point, if there are several.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="How many threads an op may use.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run an asset once and describe its outputs."""
    from tracemark.formats.arrays import read_arrays, summarize, write_arrays
    from tracemark.runtime import Model

    positional, named = read_arrays(inputs) if inputs else ([], {})
    with Model.open(asset, threads=threads) as model:
        results = (model if entrypoint is None else model[entrypoint]).run(*positional, **named)
    if output:
        write_arrays(output, results)
    summaries = [{"name": name, **summarize(array)} for name, array in results.items()]
    if as_json:
        show_json({"outputs": summaries})
        return
    for one in summaries:
        figures = "".join(f"  {key} {one[key]:.6g}" for key in ("min", "mean", "max") if one[key] is not None)
        warning = f"  {one['not_finite']} not finite" if one["not_finite"] else ""
        show(f"{one['name']}: {one['dtype']}{one['shape']}{figures}{warning}")
