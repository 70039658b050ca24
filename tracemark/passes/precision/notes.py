"""Writes each op's precision, and the reason for it, into the notes that become its debug record."""

import torch

from tracemark.ir import Module, Op, Rewriter
from tracemark.ir.types import is_half
from tracemark.passes.precision.formats import FLOATS, Choice, dtype_label
from tracemark.passes.precision.survey import float_dtype, own_dtype

AS_WRITTEN = "the model computes it so"
NO_FLOATS = "it computes no floats"

MEANT_FOR = "floats"
"""The note of an op that was asked for in 16 bits, or whose whole model is in them. An autocast region lacks it."""


def noted_reason(op: Op) -> str | None:
    return dict(op.notes).get("precision_reason")


def note_choice(rewriter: Rewriter, op: Op, choice: Choice) -> None:
    rewriter.note(op, precision=choice.precision, precision_reason=choice.reason)
    if choice.floats in FLOATS and FLOATS[choice.floats] not in (float_dtype(op), torch.float32):
        rewriter.note(op, **{MEANT_FOR: choice.floats})


def note_as_written(module: Module, rewriter: Rewriter) -> None:
    """Note the dtype that the model has as the precision of each op that was given none."""
    for graph in module.graphs():
        own = own_dtype(graph)
        for op in graph.walk():
            _note_if_bare(rewriter, op)
            if is_half(own) and float_dtype(op) == own:
                rewriter.note(op, **{MEANT_FOR: dtype_label(own)})


def note_as_lowered(module: Module, rewriter: Rewriter) -> None:
    """Correct the notes of the 16-bit ops that lowering has made compute in float32."""
    for op in module.walk():
        _note_if_bare(rewriter, op)
        noted = dict(op.notes)["precision"]
        if noted in ("fp16", "bf16") and op.kind != "cast" and float_dtype(op) == torch.float32:
            reason = f"the target has no safe {noted} kernel for it, so it is computed wider and then rounded"
            rewriter.note(op, precision="fp32", precision_reason=reason)


def _note_if_bare(rewriter: Rewriter, op: Op) -> None:
    if not noted_reason(op):
        dtype = float_dtype(op) or next((one.dtype for one in (*op.operands, *op.results)), torch.int64)
        reason = AS_WRITTEN if dtype.is_floating_point else NO_FLOATS
        rewriter.note(op, precision=dtype_label(dtype), precision_reason=reason)
