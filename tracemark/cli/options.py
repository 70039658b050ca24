"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

ModelArgument = Annotated[
    str,
    typer.Argument(
        help="A .pt2 file, or module:function. The function returns an ExportedProgram, a Converter, "
        "(module, args) or (module, args, dynamic_shapes)."
    ),
]
ArtifactArgument = Annotated[Path, typer.Argument(help="An asset, an ONNX file, a bundle or an engine.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
InputsOption = Annotated[Path | None, typer.Option(help="An .npz file of arrays, by name or by position.")]
EntrypointOption = Annotated[str | None, typer.Option(help="The entry point, if there are several.")]
ThreadsOption = Annotated[int | None, typer.Option(min=1, help="How many threads an op may use.")]
SymbolsOption = Annotated[Path | None, typer.Option(help="The symbol file of a stripped artifact.")]
SourceRootsOption = Annotated[
    list[Path] | None,
    typer.Option("--source-root", exists=True, file_okay=False, help="A folder to look for source files in."),
]
