"""Gives the dynamically quantised layers of an encoder-decoder's decoder the kernel that is quickest on a few rows.

Rounding a row of activations by its own range takes ten nodes around the product. On one token, those cost more than
the product does. The kernel for weights by block rounds the activations itself, and more finely, but is slower on many
rows. A decoder that reads a source never has many: its prompt went through the encoder.
"""

from tracemark.ir import Builder, EntryPoint, Module, Op, Rewriter, Value
from tracemark.ir.constants import Constant
from tracemark.ir.ops.quantization import kernel_block


def round_in_kernels(module: Module, rewriter: Rewriter) -> None:
    """Leave the rounding of activations to the kernel, for each weight that only such a decoder multiplies by.

    Before:
        y = quantized_linear(x, codes, scales, activations="row", ...)
    After:
        y = quantized_linear(x, codes, scales, activations="float", ...)
    """
    readers: dict[Constant | None, list[Op]] = {}
    in_decoders = {op for entry in module.entry_points.values() if _reads_source(module, entry) for op in entry.graph}
    for op in module.walk() if in_decoders else ():
        if op.kind in ("quantized_linear", "quantized_gather") and op["activations"] in ("row", "tensor"):
            readers.setdefault(op.operands[1].constant, []).append(op)
    # All readers of a weight change together, since the two kernels lay it out differently.
    for ops in readers.values():
        layers, (_, codes, scales, *_) = {op for op in ops if op.kind == "quantized_linear"}, ops[0].operands
        if layers <= in_decoders and kernel_block(codes.type, scales.type):
            for op in ops:
                rewriter.rewrite(op, _taking_floats)


def _reads_source(module: Module, entry: EntryPoint) -> bool:
    """Return whether the entry point updates some state, as a decoder does its cache, and attends to another."""
    written = module.states.keys() & {output.updates for output in entry.outputs}
    sources = module.states.keys() - written
    return bool(written) and any(op.kind == "attention" and op.operands[1].name in sources for op in entry.graph)


def _taking_floats(b: Builder, op: Op) -> Value:
    return b.build(op.kind, *op.operands, **{**op.attributes, "activations": "float"}).result
