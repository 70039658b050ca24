"""Recurrent layers."""

from tracemark.ir import dims
from tracemark.ir.builder import Builder
from tracemark.ir.definition import define
from tracemark.ir.graph import Value
from tracemark.ir.ops.creation import INDEX_SCALAR
from tracemark.ir.types import TensorType, check, common_dtype

GATE_COUNTS = {"tanh": 1, "relu": 1, "gru": 3, "lstm": 4}


def _gates(b: Builder, stacked: Value, count: int) -> list[Value]:
    size = stacked.shape[1] // count
    return [b.slice(stacked, 1, size * index, size * (index + 1)) for index in range(count)]


def _step(b: Builder, cell: str, from_input: Value, from_hidden: Value, *state: Value) -> list[Value]:
    if cell == "lstm":
        admit, emit, keep, candidate = _gates(b, b.add(from_input, from_hidden), 4)
        memory = b.add(b.mul(b.sigmoid(keep), state[1]), b.mul(b.sigmoid(admit), b.tanh(candidate)))
        return [b.mul(b.sigmoid(emit), b.tanh(memory)), memory]
    if cell == "gru":
        updates, resets, candidates = zip(_gates(b, from_input, 3), _gates(b, from_hidden, 3), strict=True)
        fresh = b.tanh(b.add(candidates[0], b.mul(b.sigmoid(b.add(*resets)), candidates[1])))
        return [b.add(fresh, b.mul(b.sigmoid(b.add(*updates)), b.sub(state[0], fresh)))]
    return [b.build(cell, b.add(from_input, from_hidden)).result]


def _run_forwards(b: Builder, cell: str, x: Value, *operands: Value) -> tuple[Value, ...]:
    """Return one direction's hidden states, then its final state. The operands lack their axis of directions."""
    input_weight, hidden_weight, biases = operands[:3]
    state, projection = operands[3:5], operands[5:]
    input_bias, hidden_bias = (b.select(b.reshape(biases, (2, input_weight.shape[0])), 0, half) for half in (0, 1))
    from_inputs = b.linear(x, input_weight, input_bias)

    def body(inner: Builder, time: Value, *state: Value) -> list[Value]:
        from_hidden = inner.linear(state[0], hidden_weight, hidden_bias)
        hidden, *memory = _step(inner, cell, inner.gather(from_inputs, time, axis=0), from_hidden, *state)
        if projection:
            hidden = inner.linear(hidden, *projection)
        return [hidden, *memory, hidden]

    region = b.region([INDEX_SCALAR, *(one.type for one in state)], body)
    *final, history = b.build("scan", *state, regions=[region], length=x.shape[0], rows=[state[0].type]).results
    return history, *final


@define("recurrent")
class Recurrent:
    """One layer over `[length, batch, features]`, laid out as in ONNX. The cell is "tanh", "relu", "gru" or "lstm".

    Every other operand starts with an axis of directions, the second of which runs backwards. `biases` holds the
    input's and then the hidden state's. A GRU's gates are ordered update, reset, candidate. An LSTM's are ordered
    input, output, forget, candidate, and it also takes its memory and, optionally, a projection of its hidden state.

    It gives the hidden states as `[length, directions, batch, features]`, the last of them, and an LSTM's last memory.
    """

    @staticmethod
    def infer(
        x: TensorType,
        input_weight: TensorType,
        hidden_weight: TensorType,
        biases: TensorType,
        hidden: TensorType,
        memory: TensorType | None = None,
        projection: TensorType | None = None,
        *,
        cell: str,
    ) -> tuple[TensorType, ...]:
        common_dtype(x, input_weight, hidden_weight, biases, hidden, memory, projection)
        check(cell in GATE_COUNTS and (cell == "lstm") == (memory is not None), "the state does not fit the cell")
        check(x.rank == hidden.rank == 3 and hidden.shape[0] in (1, 2), "it takes a batch, and one or two directions")
        check(not dims.differ(x.shape[2], input_weight.shape[2]), "the input does not fit its weight")
        return hidden.with_shape((x.shape[0], *hidden.shape)), hidden, *([memory] if memory else [])

    @staticmethod
    def decompose(b: Builder, x: Value, *operands: Value, cell: str) -> tuple[Value, ...]:
        runs = [_run_forwards(b, cell, x, *(b.select(one, 0, 0) for one in operands))]
        if operands[0].shape[0] == 2:
            history, *final = _run_forwards(b, cell, b.flip(x, axes=(0,)), *(b.select(one, 0, 1) for one in operands))
            runs.append((b.flip(history, axes=(0,)), *final))
        return tuple(b.concat([b.unsqueeze(one, -3) for one in results], -3) for results in zip(*runs, strict=True))
