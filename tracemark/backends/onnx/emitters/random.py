"""Uniform draws that are independent of each other, and of every other run, session and process."""

import math

import torch

from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op
from tracemark.ir.types import Shape
from tracemark.passes.target import Quirk

_KEY_BITS = 63
_SPLITMIX_STEP = 0x9E3779B97F4A7C15
_SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_XOR_OPSET = 18


@emits("random_uniform")
def random_uniform(w: NodeWriter, op: Op, *, shape: Shape, dtype: torch.dtype) -> str:
    if Quirk.REPEATED_DRAWS not in w.quirks:
        return w.node("RandomUniformLike", w.node("Expand", w.scalar(0.0, dtype), w.ints(shape)))
    positions = w.node("Range", w.scalar(0), w.scalar(op.result.type.numel), w.scalar(1))
    draws = _hashed(w, _fresh_key(w), w.cast(positions, torch.uint64), dtype)
    return w.node("Reshape", draws, w.ints(shape), allowzero=1)


def _fresh_key(w: NodeWriter) -> str:
    """Emit a random number whose bits are a dropout's mask, the one op that ONNX Runtime seeds anew for each run."""
    ones = w.constant(torch.ones(_KEY_BITS, dtype=torch.float32, device="cpu"))
    _, mask = w.nodes("Dropout", ones, w.scalar(0.5, torch.float32), w.scalar(True, torch.bool), outputs=2)
    bits = w.node("Mul", w.cast(mask, torch.int64), w.ints(1 << bit for bit in range(_KEY_BITS)))
    # ReduceSum would round, and a GPU has no MatMul of integers.
    key = w.node("Gather", w.node("CumSum", bits, w.scalar(0)), w.scalar(_KEY_BITS - 1))
    return w.cast(key, torch.uint64)


def _hashed(w: NodeWriter, key: str, positions: str, dtype: torch.dtype) -> str:
    """Emit the leading bits of the SplitMix64 stream that starts at the key, as fractions.

    An opset without exclusive or gets rounds of the middle-square method instead, which need none.
    """

    def word(number: int) -> str:
        return w.constant(torch.tensor(number, dtype=torch.uint64, device="cpu"))

    def shifted(bits: str, distance: int) -> str:
        return w.node("BitShift", bits, word(distance), direction="RIGHT")

    state = w.node("Add", w.node("Mul", positions, word(_SPLITMIX_STEP)), key)
    if w.opset >= _XOR_OPSET:
        for distance, factor in _SPLITMIX_ROUNDS:
            state = w.node("Mul", w.node("BitwiseXor", state, shifted(state, distance)), word(factor))
    else:
        this, following = state, w.node("Add", state, word(_SPLITMIX_STEP))
        for addend in (this, following, this, following):
            square = w.node("Add", w.node("Mul", state, state), addend)
            state = w.node("Add", shifted(square, 32), w.node("Mul", square, word(2**32)))
        state = w.node("Add", w.node("Mul", state, state), this)
    digits = 1 - int(math.log2(torch.finfo(dtype).eps))
    return w.node("Mul", w.cast(shifted(state, 64 - digits), dtype), w.scalar(2.0**-digits, dtype))
