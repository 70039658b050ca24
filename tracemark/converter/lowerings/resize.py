"""Interpolation."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tracemark.converter.lowering import LoweringBuilder, aten, lowers
from tracemark.ir import Dim, Value


def _interpolate(
    mode: str,
    b: LoweringBuilder,
    x: Value,
    sizes: Sequence[Dim] | None,
    align_corners: bool,
    scales: Sequence[float] | None,
) -> Any:
    return NotImplemented if sizes is None else b.resize(x, sizes=sizes, mode=mode, align_corners=align_corners)


lowers(aten.upsample_bicubic2d.vec)(partial(_interpolate, "cubic"))
lowers(aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec)(
    partial(_interpolate, "linear")
)
