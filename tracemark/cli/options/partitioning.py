"""The options that split a model into parts, and the strategies that they spell."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from tracemark.cli.options.common import parse_bytes, parse_pairs


@dataclass(frozen=True, slots=True)
class PartitionOptions:
    share: Annotated[
        bool, typer.Option("--share", help="Make one part of all the work that several entry points begin with.")
    ] = False
    shared_modules: Annotated[
        list[str] | None,
        typer.Option(
            "--share-module",
            metavar="[ENTRYPOINT=]MODULE",
            help="Share just this module, or say why it differs. Repeatable, once for each entry point.",
        ),
    ] = None
    modules: Annotated[
        list[str] | None,
        typer.Option("--cut", metavar="[PART=]MODULE", help="Make a part of a module, by path or glob. Repeatable."),
    ] = None
    values: Annotated[
        list[str] | None,
        typer.Option(
            "--cut-after", metavar="[PART=]VALUE", help="End a part after file.py:42, or an FX node. Repeatable."
        ),
    ] = None
    split_for: Annotated[
        str | None,
        typer.Option(metavar="TARGET", help="Give the ops that a target such as tensorrt lacks parts of their own."),
    ] = None
    unsupported: Annotated[
        list[str] | None,
        typer.Option(metavar="OP", help="Do the same for this op, such as nonzero or aten.cumsum. Repeatable."),
    ] = None
    min_ops: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The fewest ops that are worth a part between such ops.")
    ] = None
    max_part_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Keep each part's weights within this size, such as 2G.")
    ] = None
    new_names: Annotated[
        list[str] | None,
        typer.Option("--rename-part", metavar="OLD=NEW", help="Rename a part, or a tensor between two. Repeatable."),
    ] = None

    @property
    def is_wanted(self) -> bool:
        return self != PartitionOptions()

    def names(self) -> dict[str, str]:
        return parse_pairs(self.new_names, "--rename-part")

    def strategies(self) -> list[Any]:
        """Return the strategies in the order they apply: sharing needs whole graphs, and a limit must hold at last."""
        is_split = self.split_for is not None or bool(self.unsupported)
        if self.share and self.shared_modules:
            raise typer.BadParameter("it already shares; leave out --share", param_hint="--share-module")
        if self.min_ops and not is_split:
            raise typer.BadParameter("it needs --split-for or --unsupported", param_hint="--min-ops")
        if (most := parse_bytes(self.max_part_size, "--max-part-size")) == 0:
            raise typer.BadParameter("it must be at least one byte", param_hint="--max-part-size")
        shared = _shared_module(self.shared_modules or ())
        modules, values = _places(self.modules or (), "--cut"), _places(self.values or (), "--cut-after")
        if not self.is_wanted:
            return []
        from tracemark.partitioning import ByCapability, ByCut, BySharing, BySize

        strategies: list[Any] = []
        if self.share or self.shared_modules:
            strategies.append(BySharing(shared))
        if modules or values:
            strategies.append(ByCut(modules, values=values))
        if is_split:
            target = "standard" if self.split_for is None else self.split_for
            strategies.append(ByCapability(target, unsupported=self.unsupported or (), min_ops=self.min_ops or 1))
        if most:
            strategies.append(BySize(most))
        return strategies


def _shared_module(texts: Sequence[str]) -> str | dict[str, str] | None:
    if len(texts) == 1 and "=" not in texts[0]:
        return texts[0]
    if not all("=" in text for text in texts):
        raise typer.BadParameter("give one MODULE, or ENTRYPOINT=MODULE for each", param_hint="--share-module")
    return parse_pairs(texts, "--share-module") or None


def _places(texts: Sequence[str], flag: str) -> list[str] | dict[str, list[str]]:
    """Parse the places of a cut. Those that name the same part go into it together."""
    pairs = [(name, place) for name, _, place in (text.rpartition("=") for text in texts)]
    places = [place for _, place in pairs]
    for text, place in zip(texts, places, strict=True):
        if not place or places.count(place) > 1:
            raise typer.BadParameter(f"{place!r} is given twice" if place else f"{text!r} is empty", param_hint=flag)
    if not any(name for name, _ in pairs):
        return places
    if not all(name for name, _ in pairs):
        raise typer.BadParameter("name the part of every one, as PART=..., or of none", param_hint=flag)
    return {name: [place for own, place in pairs if own == name] for name, _ in pairs}
