"""The options that bind a checkpoint."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracemark.cli.options import parse_pairs

if TYPE_CHECKING:
    from tracemark.checkpoints import Checkpoint

WeightsOption = Annotated[Path | None, typer.Option(help="A checkpoint to take the weights from.")]
DropsOption = Annotated[list[str] | None, typer.Option("--drop", help="Leave out the keys that match this regex.")]
KeysOption = Annotated[list[str] | None, typer.Option("--weights-key", help="Take only these keys. Repeatable.")]
RenamesOption = Annotated[
    list[str] | None,
    typer.Option("--rename", metavar="OLD=NEW", help="Replace a prefix of the checkpoint's keys. Either may be empty."),
]


def open_weights(
    path: Path | None, keys: Sequence[str] | None, drops: Sequence[str] | None, renames: Sequence[str] | None
) -> "Checkpoint | None":
    if path is None:
        if keys or drops or renames:
            raise typer.BadParameter("--weights-key, --drop and --rename need it", param_hint="--weights")
        return None
    try:
        patterns = [re.compile(text) for text in drops or ()]
    except re.error as error:
        raise typer.BadParameter(f"it is not a regular expression: {error}", param_hint="--drop") from error
    prefixes = parse_pairs(renames, "--rename")
    from tracemark.checkpoints import open_checkpoint

    checkpoint = open_checkpoint(path, keys or None)
    checkpoint = checkpoint.rename(lambda key: None if any(pattern.search(key) for pattern in patterns) else key)
    for old, new in prefixes.items():
        checkpoint = checkpoint.rename_prefix(old, new)
    return checkpoint
