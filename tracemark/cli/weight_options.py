"""The options that bind a checkpoint."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracemark.cli.options import parse_pairs

if TYPE_CHECKING:
    from tracemark.checkpoints import Checkpoint


@dataclass(frozen=True, slots=True)
class WeightOptions:
    weights: Annotated[Path | None, typer.Option(help="A checkpoint to take the weights from.")] = None
    keys: Annotated[list[str] | None, typer.Option("--weights-key", help="Take only these keys. Repeatable.")] = None
    drops: Annotated[list[str] | None, typer.Option("--drop", help="Leave out the keys that match this regex.")] = None
    renames: Annotated[
        list[str] | None,
        typer.Option(
            "--rename", metavar="OLD=NEW", help="Replace a prefix of the checkpoint's keys. Either may be empty."
        ),
    ] = None

    def open(self) -> "Checkpoint | None":
        if self.weights is None:
            if self.keys or self.drops or self.renames:
                raise typer.BadParameter("--weights-key, --drop and --rename need it", param_hint="--weights")
            return None
        try:
            patterns = [re.compile(text) for text in self.drops or ()]
        except re.error as error:
            raise typer.BadParameter(f"it is not a regular expression: {error}", param_hint="--drop") from error
        prefixes = parse_pairs(self.renames, "--rename")
        from tracemark.checkpoints import open_checkpoint

        checkpoint = open_checkpoint(self.weights, self.keys or None)
        checkpoint = checkpoint.rename(lambda key: None if any(pattern.search(key) for pattern in patterns) else key)
        for old, new in prefixes.items():
            checkpoint = checkpoint.rename_prefix(old, new)
        return checkpoint
