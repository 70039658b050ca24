"""`tracemark verify` checks a bundle, a folder of engines or an asset against its digests."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tracemark.cli.options.common import JsonFlag
from tracemark.cli.terminal import show, show_json
from tracemark.errors import ArtifactError


def verify(
    path: Annotated[Path, typer.Argument(metavar="ARTIFACT", help="A bundle, a folder of engines or a .tmk asset.")],
    digest: Annotated[
        str | None, typer.Option(metavar="HEX", help="The SHA-256 expected of manifest.json, or of all of an asset.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check that a release is whole and unchanged.

    Every byte is read. Exits with 1 if one is wrong.
    """
    from tracemark import bundles
    from tracemark.debugging.text import counted

    try:
        found = bundles.verify(path, digest=digest)
    except ArtifactError as error:
        if not as_json:
            raise
        show_json({"verified": False, "path": str(path), "error": str(error)})
        raise typer.Exit(1) from error
    if as_json:
        show_json({"verified": True, **asdict(found)})
        return
    show(f"verified {found.path}: {counted(found.file_count, 'file')}, {found.total_bytes:,} bytes")
    show(f"digest {found.digest}")
