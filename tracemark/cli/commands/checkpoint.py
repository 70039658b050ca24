"""`tracemark checkpoint` lists the tensors of a checkpoint, or writes them as safetensors."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracemark.cli.options.common import JsonFlag, with_groups
from tracemark.cli.options.weights import KeyOptions
from tracemark.cli.terminal import printable, show, show_json
from tracemark.errors import UsageError

if TYPE_CHECKING:
    from tracemark.checkpoints import Checkpoint


@with_groups
def checkpoint(
    path: Annotated[Path, typer.Argument(metavar="CHECKPOINT", help="A file, an index of shards, a folder or a tar.")],
    keys: KeyOptions,
    shards: Annotated[bool, typer.Option("--shards", help="List each shard's place and file.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="PATH", help="Write the tensors to a .safetensors file.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List or extract the tensors of a checkpoint."""
    if output and output.suffix != ".safetensors":
        raise typer.BadParameter("it must end in .safetensors", param_hint="--output")
    if output and output.resolve().is_relative_to(path.resolve()) and (output.exists() or not path.is_dir()):
        raise typer.BadParameter("it would replace the checkpoint, or a file of its folder", param_hint="--output")
    from tracemark.debugging.text import counted

    weights = keys.open(path)
    if output:
        if not weights:
            raise UsageError(f"no tensor of {path} is selected, so there is nothing to write")
        weights.save_safetensors(output)
    if as_json:
        show_json(_as_json(weights) | ({"path": str(output)} if output else {}))
    elif output:
        show(f"wrote {output} ({counted(len(weights), 'tensor')}, {output.stat().st_size:,} bytes)")
    else:
        _show_tensors(weights, shards)


def _as_json(weights: "Checkpoint") -> dict[str, object]:
    from tracemark.ir.types import dtype_name

    infos = {key: weights.info(key) for key in weights}
    tensors = [
        {"key": key, **asdict(info), "dtype": dtype_name(info.dtype), "bytes": info.nbytes}
        for key, info in infos.items()
    ]
    return {"format": weights.format, "tensors": tensors, "extras": list(weights.extras)}


def _show_tensors(weights: "Checkpoint", shards: bool) -> None:
    from tracemark.debugging.text import counted
    from tracemark.ir.types import TensorType

    infos = [weights.info(key) for key in weights]
    rows = [(printable(key), str(TensorType(one.dtype, one.shape))) for key, one in zip(weights, infos, strict=True)]
    key_width, type_width = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
    for (key, type), info in zip(rows, infos, strict=True):
        show(f"{key:{key_width}}  {type:{type_width}}  {counted(len(info.shards), 'shard')}")
        for shard in info.shards if shards else ():
            ranges = (f"{low}:{low + size}" for low, size in zip(shard.offsets, shard.sizes, strict=True))
            show(f"  [{', '.join(ranges)}]  {shard.file}")
    if extras := list(weights.extras):
        show(f"extras: {', '.join(extras[:5])}" + f", and {len(extras) - 5:,} more" * (len(extras) > 5))
    show(f"{weights.format}: {counted(len(infos), 'tensor')}, {sum(info.nbytes for info in infos):,} bytes")
