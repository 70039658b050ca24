"""`tracemark diff` shows what changed between two artifacts, and can judge the change as a gate."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from tracemark.cli.options.common import (
    EntrypointOption,
    InputsOption,
    JsonFlag,
    SarifOption,
    SourceRootsOption,
    ThreadsOption,
    asking_for_inputs,
    parse_pairs,
    refuse_other_file,
)
from tracemark.cli.terminal import show_error, show_result
from tracemark.errors import TracemarkError

_TROUBLE = 2


def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The earlier artifact, of any kind.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The later one.")],
    inputs: InputsOption = None,
    fail_on: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CHECK[=LIMIT]",
            help="Make only this check: signature, outputs, size or time, as in time=25%. Repeatable.",
        ),
    ] = None,
    entrypoint: EntrypointOption = None,
    threads: ThreadsOption = None,
    symbols: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="The symbol file of a stripped artifact. Repeatable, in any order."),
    ] = None,
    source_roots: SourceRootsOption = None,
    sarif: SarifOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what changed between two artifacts, or judge it.

    Ops, shapes, dtypes and weights are listed by module and line. Exits with 1 if any changed.

    With --inputs or --fail-on it is a gate, and exits with 1 only if the signature changed, the outputs drifted (by
    over 0.1%), or the size (5%) or the time (10%) grew. It names the lines responsible. Any error exits with 2.
    """
    limits = _parse_limits(fail_on) if fail_on else None
    try:
        refuse_other_file(sarif, "a SARIF log")
        from tracemark import debugging

        with asking_for_inputs(inputs):
            difference = debugging.diff(
                old,
                new,
                symbols=symbols or (),
                source_roots=source_roots or (),
                inputs=inputs,
                fail_on=limits,
                entrypoint=entrypoint,
                threads=threads,
            )
        show_result(difference, as_json)
        if sarif:
            from tracemark.debugging.findings import write_difference

            write_difference(sarif, difference, symbols or (), source_roots or ())
    except TracemarkError as error:
        show_error(error)
        raise typer.Exit(_TROUBLE) from error
    raise typer.Exit(1 if (difference.failed if difference.checks else difference.differs) else 0)


def _parse_limits(texts: Sequence[str]) -> dict[str, float | None]:
    limits = parse_pairs([text for text in texts if "=" in text], "--fail-on")
    defaults = dict.fromkeys(text for text in texts if "=" not in text)
    return defaults | {name: _parse_limit(limit) for name, limit in limits.items()}


def _parse_limit(text: str) -> float:
    """Parse 5% or 0.05. A bare 5 is refused, since taking it for 500% would leave the gate open."""
    with suppress(ValueError):
        if text.endswith("%"):
            return float(text[:-1]) / 100
        if float(text) < 1:
            return float(text)
    raise typer.BadParameter(f"{text!r} is not a percentage such as 5%, or a fraction below 1", param_hint="--fail-on")
