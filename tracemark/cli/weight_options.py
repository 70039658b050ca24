"""The options that bind a checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracemark.cli.options import parse_pairs

if TYPE_CHECKING:
    from tracemark.checkpoints import Checkpoint

WeightsOption = Annotated[
    Path | None, typer.Option(help="A checkpoint with the weights. A factory then builds its module without any.")
]
KeysOption = Annotated[list[str] | None, typer.Option("--weights-key", help="Take only these keys. Repeatable.")]
RenamesOption = Annotated[
    list[str] | None,
    typer.Option("--rename", metavar="OLD=NEW", help="Replace a prefix of the checkpoint's keys. Either may be empty."),
]


def open_weights(path: Path | None, keys: Sequence[str] | None, renames: Sequence[str] | None) -> "Checkpoint | None":
    if path is None:
        if keys or renames:
            raise typer.BadParameter("--weights-key and --rename need it", param_hint="--weights")
        return None
    from tracemark.checkpoints import open_checkpoint

    checkpoint = open_checkpoint(path, keys or None)
    for old, new in parse_pairs(renames, "--rename").items():
        checkpoint = checkpoint.rename_prefix(old, new)
    return checkpoint
