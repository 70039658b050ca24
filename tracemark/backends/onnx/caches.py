"""Lets a graph take its key-value caches in buffers that have room to grow."""

from functools import partial

import torch

from tracemark.backends.onnx.nodes import NodeWriter
from tracemark.formats.artifact import CACHE_AXIS
from tracemark.ir import EntryPoint, TensorType
from tracemark.ir.constants import Recipe


def declare_caches(writer: NodeWriter, entry: EntryPoint) -> list[int]:
    """Gives the caches' positions among the inputs, and adds an optional input with the spare room in each.

    That is zero by default, so the graph also runs as it reads: on plain tensors, giving longer copies.
    """
    pasts = {past for op in entry.graph if op.kind == "cached_attention" for past in op.operands[3:5]}
    positions = [position for position, argument in enumerate(entry.graph.arguments) if argument in pasts]
    if positions:
        type = TensorType(torch.int64, (len(positions),))
        # As a recipe of its own it is never merged with a constant that happens to be equal.
        none = Recipe(type, "no spare room", partial(torch.zeros, len(positions), dtype=type.dtype, device="cpu"), ())
        spare = writer.add_input(type, writer.namespace.initializer(none))
        for index, position in enumerate(positions):
            writer.sizes.leave_out(entry.graph.arguments[position].name, CACHE_AXIS, spare, index)
    return positions
