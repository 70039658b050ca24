"""Recurrent layers, guarded against the kernels' handling of NaN and of empty inputs."""

import math
from collections.abc import Sequence

import torch

from tracemark.backends.onnx.emitters.control_flow import require
from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op, dims
from tracemark.ir.matching import uniform_number
from tracemark.ir.ops.recurrent import GATE_COUNTS
from tracemark.passes.target import Quirk


@emits("recurrent")
def recurrent(w: NodeWriter, op: Op, x: str, *operands: str, cell: str) -> list[str]:
    weights, states, (length, batch, _) = operands[:3], operands[3:], op.operands[0].shape
    if Quirk.FATAL_EMPTY_INPUTS not in w.quirks or all(isinstance(size, int) and size for size in (length, batch)):
        return _run_kernel(w, op, x, weights, states)
    # An empty input makes ONNX Runtime abort the process, so it is given a filler that is then dropped.
    missing = w.node("Max", w.node("Sub", w.ints([1, 1, 0]), w.node("Shape", x)), w.ints([0]))
    pads = w.node("Concat", w.ints([0, 0, 0]), missing, axis=0)
    batch_pads = w.node("Mul", pads, w.ints([0, 0, 0, 0, 1, 0]))
    padded_states = [w.node("Pad", state, batch_pads) for state in states]
    history, *finals = _run_kernel(w, op, w.node("Pad", x, pads), weights, padded_states)
    return [
        w.node("Slice", history, w.ints([0, 0]), w.ints([length, batch]), w.ints([0, 2])),
        *(w.node("Slice", final, w.ints([0]), w.ints([batch]), w.ints([1])) for final in finals),
    ]


def _run_kernel(w: NodeWriter, op: Op, x: str, weights: Sequence[str], states: Sequence[str]) -> list[str]:
    cell, (directions, gate_rows, _) = op["cell"], op.operands[2].shape
    assert isinstance(directions, int)
    is_plain = GATE_COUNTS[cell] == 1
    history, *finals = w.nodes(
        "RNN" if is_plain else cell.upper(),
        *(x, *weights, "", *states),
        outputs=len(op.results),
        hidden_size=gate_rows // GATE_COUNTS[cell],
        direction="forward" if directions == 1 else "bidirectional",
        activations=[cell.title()] * directions if is_plain else None,
        linear_before_reset=1 if cell == "gru" else None,
    )
    if Quirk.HIDDEN_NANS not in w.quirks:
        return [history, *finals]
    # ONNX Runtime's gates turn NaN into a number, which would hide bad input.
    hidden, *memory = (
        None if uniform_number(value) == 0 else name for name, value in zip(states, op.operands[4:], strict=True)
    )
    _refuse_infinity(w, op, [x, hidden] if hidden else [x])
    nans = _nans_so_far(w, x, [hidden] if hidden else [], directions, op.results[0].dtype)
    if memory and memory[0]:
        nans = w.node("Add", nans, _nans_from_memory(w, op, memory[0]))
    at_the_end = w.node("ReduceSum", nans, w.ints([0]), keepdims=0)
    return [w.node("Add", history, nans), *(w.node("Add", final, at_the_end) for final in finals)]


def _nans_so_far(w: NodeWriter, x: str, states: Sequence[str], directions: int, dtype: torch.dtype) -> str:
    """Emit `[length, directions, batch, 1]`: NaN from the step at which a sequence meets one, and 0 until then."""
    zero = w.scalar(0.0, dtype)

    def by_row(name: str) -> str:
        return w.node("ReduceSum", w.node("Clip", name, zero, zero), w.ints([2]))

    by_step = w.node("Unsqueeze", by_row(x), w.ints([1]))
    runs = [w.node("CumSum", by_step, w.scalar(0), reverse=backwards) for backwards in range(directions)]
    return w.node("Sum", w.node("Concat", *runs, axis=1) if directions > 1 else runs[0], *map(by_row, states))


def _nans_from_memory(w: NodeWriter, op: Op, memory: str) -> str:
    """Emit `[length, directions, batch, features]`: an LSTM memory's NaN, which reaches all features at step two."""
    length, directions = dims.maximum(op.results[0].shape[0], 1), op.operands[2].shape[0]
    assert isinstance(directions, int)
    zero = w.scalar(0.0, op.results[0].dtype)
    at_first = w.node("Clip", memory, zero, zero)
    later = w.node("Add", at_first, w.node("ReduceSum", at_first, w.ints([2])))
    steps = w.node("Unsqueeze", w.node("Range", w.scalar(0), w.scalar(length), w.scalar(1)), w.ints([1]))
    is_first = w.node("Equal", steps, w.ints([0, length - 1][:directions]))
    picks = w.node("Where", is_first, w.ints(range(directions)), w.ints(range(directions, 2 * directions)))
    return w.node("Gather", w.node("Concat", at_first, later, axis=0), picks)


def _refuse_infinity(w: NodeWriter, op: Op, tensors: Sequence[str]) -> None:
    """Fail the run on an infinity. Those that cancel inside the kernel give a NaN, which its gates hide."""
    peak = w.node("Max", *(w.node("ReduceMax", w.node("Abs", one), keepdims=0) for one in tensors))
    is_infinite = w.node("Equal", peak, w.scalar(math.inf, op.results[0].dtype))
    require(w, op, w.node("Not", is_infinite), message="a recurrent layer was given an infinity")
