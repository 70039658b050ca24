"""The options that several commands take, and the means to group and to parse options."""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from tracemark.errors import InputError, UsageError
from tracemark.support.file_kinds import START_BYTES, FileKind, file_kind
from tracemark.support.files import writing

_OUTPUTS = {
    "an artifact": ((".tmk", ".onnx"), (FileKind.ASSET, FileKind.ONNX)),
    "a file of arrays": ((".npz", ".npy"), (FileKind.NPY,)),
    "a trace": ((".json",), (FileKind.JSON,)),
    "a SARIF log": ((".sarif", ".json"), (FileKind.JSON,)),
}

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}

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
    bool, typer.Option("--trust-code", help="Run the code that a .pt2 file names, instead of refusing the file.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SarifOption = Annotated[
    Path | None, typer.Option(metavar="PATH", help="Also write the findings as SARIF, for a code host or an editor.")
]
InputsOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="An .npz file of arrays, by name or by position, or one .npy.")
]
EntrypointOption = Annotated[str | None, typer.Option(metavar="NAME", help="The entry point, if there are several.")]
OpsetOption = Annotated[int | None, typer.Option(metavar="N", help="For ONNX: the opset.")]
ThreadsOption = Annotated[int | None, typer.Option(metavar="N", min=1, help="How many threads an op may use.")]
ProviderOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Where to run, such as cpu or cuda. By default, where it was saved for."),
]
OnnxFallbackFlag = Annotated[
    bool, typer.Option("--onnx-fallback", help="Run an asset's ONNX if its TensorRT engines cannot run here.")
]
LowMemoryFlag = Annotated[bool, typer.Option("--low-memory", help="Leave the weights mapped, at a cost in speed.")]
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
    """Add advice to an input error if `--inputs` was left out. That shows only in a run, as a model may need none."""
    try:
        yield
    except InputError as error:
        if inputs:
            raise
        raise InputError(f"{error}. Give the inputs with --inputs FILE.npz") from error


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take related options as one dataclass, whose fields Typer sees as flat parameters."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {one.name: one.annotation for one in parameters if is_dataclass(one.annotation)}
    flat = [
        inner.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for one in parameters
        for inner in (inspect.signature(one.annotation).parameters.values() if one.name in groups else [one])
    ]

    @wraps(command)
    def run(**given: Any) -> None:
        made = {name: group(*(given.pop(one.name) for one in fields(group))) for name, group in groups.items()}
        command(**given, **made)

    vars(run)["__signature__"] = inspect.Signature(flat)
    run.__annotations__ = {one.name: one.annotation for one in flat}
    return run


def parse_pairs(texts: Sequence[str] | None, flag: str) -> dict[str, str]:
    """Parse the values of a repeated option, each written as KEY=VALUE."""
    pairs: dict[str, str] = {}
    for key, equals, value in (text.partition("=") for text in texts or ()):
        if not equals or key in pairs:
            raise typer.BadParameter(f"{key!r} {'is given twice' if equals else 'has no = in it'}", param_hint=flag)
        pairs[key] = value
    return pairs


def parse_bytes(text: str | None, flag: str) -> int | None:
    """Parse a size such as 512M, whose units are powers of 1024."""
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmg])i?)?b?", text, re.IGNORECASE)):
        raise typer.BadParameter(f"{text!r} is not a size such as 1000, 512M or 4G", param_hint=flag)
    return int(float(found[1]) * _UNITS[(found[2] or "").lower()])


def refuse_other_file(output: Path | None, writes: str) -> None:
    """Raise if a command would replace a file that is not of the kind that it `writes`, by its name or its content.

    A factory can read any file without Tracemark's knowing, and a slip of the hand can name a source file.
    """
    suffixes, kinds = _OUTPUTS[writes]
    if output and output.suffix.lower() not in suffixes and os.path.isfile(output):
        with writing(output), output.open("rb") as file:
            start = file.read(START_BYTES)
        if start and file_kind(start) not in kinds:
            raise UsageError(f"writing {output} would overwrite a file that is not {writes}; name another")
