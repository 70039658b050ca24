"""The options that name a checkpoint, and choose and rename its tensors."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracemark.cli.options.common import parse_pairs

if TYPE_CHECKING:
    from tracemark.checkpoints import Checkpoint

WeightsOption = Annotated[Path | None, typer.Option(metavar="CHECKPOINT", help="Take the model's weights from here.")]


@dataclass(frozen=True, slots=True)
class KeyOptions:
    keys: Annotated[
        list[str] | None,
        typer.Option("--key", metavar="KEY", help="Of a checkpoint, take this key and those under it. Repeatable."),
    ] = None
    drops: Annotated[
        list[str] | None, typer.Option("--drop", metavar="REGEX", help="Leave out the keys that match. Repeatable.")
    ] = None
    renames: Annotated[
        list[str] | None,
        typer.Option("--rename", metavar="OLD=NEW", help="Replace a prefix of keys. Either may be empty. Repeatable."),
    ] = None

    def open(self, path: Path) -> "Checkpoint":
        try:
            patterns = [re.compile(text) for text in self.drops or ()]
        except re.error as error:
            raise typer.BadParameter(f"it is not a regular expression: {error}", param_hint="--drop") from error
        prefixes = parse_pairs(self.renames, "--rename")
        from tracemark.checkpoints import open_checkpoint

        checkpoint = open_checkpoint(path, self.keys or None)
        if patterns:
            checkpoint = checkpoint.rename(lambda key: None if any(one.search(key) for one in patterns) else key)
        for old, new in prefixes.items():
            checkpoint = checkpoint.rename_prefix(old, new)
        return checkpoint

    def open_weights(self, weights: Path | None) -> "Checkpoint | None":
        if weights is None and (self.keys or self.drops or self.renames):
            raise typer.BadParameter("--key, --drop and --rename need it", param_hint="--weights")
        return None if weights is None else self.open(weights)
