"""The arguments and options that several commands take."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from tracemark.errors import InputError

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="hf:NAME for a Hugging Face model or folder, a .pt2 file, or a factory as file.py:function or "
        "module:function. It returns an ExportedProgram, a Converter, (module, args) or (module, args, "
        "dynamic_shapes).",
    ),
]
ArtifactArgument = Annotated[
    Path, typer.Argument(metavar="ARTIFACT", help="An asset, an ONNX file, a bundle, an engine or a folder of engines.")
]
TrustCodeFlag = Annotated[
    bool,
    typer.Option("--trust-code", help="Run the code that a .pt2 file names, instead of refusing the file."),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
InputsOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="An .npz file of arrays, by name or by position, or one .npy.")
]
EntrypointOption = Annotated[str | None, typer.Option(metavar="NAME", help="The entry point, if there are several.")]
OpsetOption = Annotated[int | None, typer.Option(metavar="N", help="For ONNX: the opset.")]
ThreadsOption = Annotated[int | None, typer.Option(metavar="N", min=1, help="How many threads an op may use.")]
SymbolsOption = Annotated[Path | None, typer.Option(metavar="FILE", help="The symbol file of a stripped artifact.")]
SourceRootsOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--source-root",
        metavar="FOLDER",
        exists=True,
        file_okay=False,
        help="Look for source files here too. Repeatable.",
    ),
]


@contextmanager
def asking_for_inputs(inputs: Path | None) -> Iterator[None]:
    """A model may have no inputs, so that `--inputs` was needed shows only once it is run."""
    try:
        yield
    except InputError as error:
        if inputs:
            raise
        raise InputError(f"{error}. Give the inputs with --inputs FILE.npz") from error
