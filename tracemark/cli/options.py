"""The arguments and options that several commands take."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

ModelArgument = Annotated[
    str,
    typer.Argument(
        help="A .pt2 file, hf:NAME for a Hugging Face model or folder, or module:function. The function returns an "
        "ExportedProgram, a Converter, (module, args) or (module, args, dynamic_shapes)."
    ),
]
ArtifactArgument = Annotated[Path, typer.Argument(help="An asset, an ONNX file, a bundle or an engine.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
InputsOption = Annotated[Path | None, typer.Option(help="An .npz file of arrays, by name or by position, or one .npy.")]
EntrypointOption = Annotated[str | None, typer.Option(help="The entry point, if there are several.")]
ThreadsOption = Annotated[int | None, typer.Option(min=1, help="How many threads an op may use.")]
SymbolsOption = Annotated[Path | None, typer.Option(help="The symbol file of a stripped artifact.")]
SourceRootsOption = Annotated[
    list[Path] | None,
    typer.Option("--source-root", exists=True, file_okay=False, help="A folder to look for source files in."),
]


def parse_pairs(texts: Sequence[str] | None, flag: str) -> dict[str, str]:
    """The values of a repeated option, each written as KEY=VALUE."""
    pairs: dict[str, str] = {}
    for key, equals, value in (text.partition("=") for text in texts or ()):
        if not equals or key in pairs:
            raise typer.BadParameter(f"{key!r} {'is given twice' if equals else 'has no = in it'}", param_hint=flag)
        pairs[key] = value
    return pairs
