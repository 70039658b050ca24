"""The options of the commands that build engines."""

import re
from dataclasses import dataclass
from typing import Annotated

import typer

from tracemark.backends.tensorrt.settings import Profiles, Settings
from tracemark.cli.options.common import parse_bytes

_SHAPE = r"-?\d{1,19}(?:x\d{1,19})*"


@dataclass(frozen=True, slots=True)
class TensorRtOptions:
    ranges: Annotated[
        list[str] | None,
        typer.Option(
            "--profile",
            metavar="NAME=MIN,OPT,MAX",
            help="For TensorRT: the range of an input (ids=1x1,4x128,8x512) or of a size (batch=1,4,8). Repeatable.",
        ),
    ] = None
    guess_profiles: Annotated[
        bool, typer.Option("--guess-profiles", help="For TensorRT: make up a range for each unbounded size.")
    ] = False
    gpus: Annotated[
        list[str] | None,
        typer.Option(
            "--compute-capability",
            metavar="SM",
            help="For TensorRT-RTX: a GPU to build for, as 89, 8.9 or sm_89. Repeatable.",
        ),
    ] = None
    workspace: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For TensorRT: the most scratch memory, such as 512M or 4G.")
    ] = None
    tf32: Annotated[bool, typer.Option("--tf32", help="For TensorRT: let float32 products round to TF32.")] = False
    narrow_float64: Annotated[
        bool, typer.Option("--narrow-float64", help="For TensorRT: compute float64 in float32.")
    ] = False
    library: Annotated[
        str | None, typer.Option(metavar="NAME", help="For TensorRT: tensorrt_rtx or tensorrt, if both are installed.")
    ] = None

    def settings(self, *, strict: bool = False, precision: str | None = None) -> Settings:
        """Return the build settings. `convert` has its own option for `strict`, and `engines` for `precision`."""
        return Settings(
            compute_capabilities=[_compute_capability(one) for text in self.gpus or () for one in text.split(",")],
            workspace=parse_bytes(self.workspace, "--workspace"),
            tf32=self.tf32,
            narrow_float64=self.narrow_float64,
            guess_profiles=self.guess_profiles,
            strict=strict,
            precision=precision,
            library=self.library,
        )

    def profiles(self) -> Profiles:
        profiles: dict[str, list[int] | list[list[int]]] = {}
        for text in self.ranges or ():
            if not (found := re.fullmatch(rf"(.+)=({_SHAPE}),({_SHAPE}),({_SHAPE})", text)):
                message = f"{text!r} is not like ids=1x1,4x128,8x512 or batch=1,4,8"
                raise typer.BadParameter(message, param_hint="--profile")
            if found[1] in profiles:
                raise typer.BadParameter(f"{found[1]!r} is given twice", param_hint="--profile")
            shapes = [list(map(int, shape.split("x"))) for shape in found.groups()[1:]]
            profiles[found[1]] = shapes if "x" in text.rpartition("=")[2] else [shape[0] for shape in shapes]
        return profiles


def _compute_capability(text: str) -> int:
    if not (found := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", text.strip(), re.IGNORECASE)):
        raise typer.BadParameter(f"{text!r} is not like 89, 8.9 or sm_89", param_hint="--compute-capability")
    return int(found[1] + found[2])
