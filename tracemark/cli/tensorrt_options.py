"""The options of the commands that build engines, and how their text is read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from tracemark.backends.tensorrt.settings import Profiles, Settings

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}
_SHAPE = r"-?\d{1,19}(?:x\d{1,19})*"

ProfilesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--profile",
        metavar="NAME=MIN,OPT,MAX",
        help="For TensorRT: the range of an input (ids=1x1,4x128,8x512) or of a size (batch=1,4,8). Repeatable.",
    ),
]
GuessProfilesFlag = Annotated[
    bool, typer.Option("--guess-profiles", help="For TensorRT: make up a range for each unbounded size.")
]
ComputeCapabilitiesOption = Annotated[
    list[str] | None,
    typer.Option("--compute-capability", help="For tensorrt_rtx: a GPU to build for, as 89, 8.9 or sm_89. Repeatable."),
]
WorkspaceOption = Annotated[str | None, typer.Option(help="For TensorRT: the most scratch memory, such as 512M or 4G.")]
Tf32Flag = Annotated[bool, typer.Option("--tf32", help="For TensorRT: let float32 products round to TF32.")]
NarrowFloat64Flag = Annotated[bool, typer.Option("--narrow-float64", help="For TensorRT: compute float64 in float32.")]
StrictFlag = Annotated[
    bool, typer.Option("--strict", help="For TensorRT: fail on refused ops, instead of leaving them to ONNX Runtime.")
]
LibraryOption = Annotated[str | None, typer.Option(help="tensorrt_rtx or tensorrt, where both are installed.")]


@dataclass(frozen=True, slots=True)
class TensorRtOptions:
    profiles: ProfilesOption = None
    guess_profiles: GuessProfilesFlag = False
    compute_capabilities: ComputeCapabilitiesOption = None
    workspace: WorkspaceOption = None
    tf32: Tf32Flag = False
    narrow_float64: NarrowFloat64Flag = False
    strict: StrictFlag = False
    library: LibraryOption = None

    def settings(self) -> Settings:
        return parse_settings(
            self.compute_capabilities,
            self.workspace,
            tf32=self.tf32,
            narrow_float64=self.narrow_float64,
            guess_profiles=self.guess_profiles,
            strict=self.strict,
            library=self.library,
        )


def parse_settings(compute_capabilities: Sequence[str] | None, workspace: str | None, **plain: Any) -> Settings:
    """`plain` has the fields that need no parsing."""
    capabilities = parse_compute_capabilities(compute_capabilities)
    return Settings(compute_capabilities=capabilities, workspace=parse_workspace(workspace), **plain)


def parse_profiles(texts: Sequence[str] | None) -> Profiles:
    profiles: dict[str, list[int] | list[list[int]]] = {}
    for text in texts or ():
        if not (found := re.fullmatch(rf"(.+)=({_SHAPE}),({_SHAPE}),({_SHAPE})", text)):
            raise typer.BadParameter(f"{text!r} is not like ids=1x1,4x128,8x512 or batch=1,4,8", param_hint="--profile")
        if found[1] in profiles:
            raise typer.BadParameter(f"{found[1]!r} is given twice", param_hint="--profile")
        shapes = [list(map(int, shape.split("x"))) for shape in found.groups()[1:]]
        profiles[found[1]] = shapes if "x" in text.rpartition("=")[2] else [shape[0] for shape in shapes]
    return profiles


def parse_compute_capabilities(texts: Sequence[str] | None) -> list[int]:
    capabilities = []
    for text in (one for listing in texts or () for one in listing.split(",")):
        if not (found := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", text.strip(), re.IGNORECASE)):
            raise typer.BadParameter(f"{text!r} is not like 89, 8.9 or sm_89", param_hint="--compute-capability")
        capabilities.append(int(found[1] + found[2]))
    return capabilities


def parse_workspace(text: str | None) -> int | None:
    """In bytes. The units are powers of 1024."""
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmg])i?)?b?", text, re.IGNORECASE)):
        raise typer.BadParameter(f"{text!r} is not a size such as 512M or 4G", param_hint="--workspace")
    return int(float(found[1]) * _UNITS[(found[2] or "").lower()])
