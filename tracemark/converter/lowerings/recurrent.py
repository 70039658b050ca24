"""Stacks of recurrent layers."""

from collections.abc import Sequence
from functools import partial

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.ir import Value, dims

_GATE_ORDERS = {"tanh": (0,), "relu": (0,), "gru": (1, 0, 2), "lstm": (0, 3, 1, 2)}
"""For each kind of cell, the positions at which torch keeps the IR's gates."""


def _in_gate_order(b: LoweringBuilder, cell: str, parameter: Value) -> Value:
    order = _GATE_ORDERS[cell]
    size = parameter.shape[0] // len(order)
    return b.concat([b.slice(parameter, 0, size * gate, size * (gate + 1)) for gate in order], 0)


def _direction_weights(b: LoweringBuilder, cell: str, parameters: Sequence[Value], has_biases: bool) -> list[Value]:
    """Return one direction's two weights, its joined biases, and its projection if there is one."""
    gated = 4 if has_biases else 2
    input_weight, hidden_weight, *biases = (_in_gate_order(b, cell, one) for one in parameters[:gated])
    joined = b.concat(biases, 0) if biases else b.full((2 * input_weight.shape[0],), 0.0, input_weight.dtype)
    return [input_weight, hidden_weight, joined, *parameters[gated:]]


def _layer(
    b: LoweringBuilder, cell: str, x: Value, state: Sequence[Value], directions: Sequence[Sequence[Value]]
) -> list[Value]:
    """Build one layer, and return its output, with the directions side by side, followed by its final state."""
    weights = [b.concat([b.unsqueeze(one, 0) for one in same], 0) for same in zip(*directions, strict=True)]
    history, *final = b.recurrent(x, *weights[:3], *state, *weights[3:], cell=cell)
    length, count, batch, features = history.shape
    side_by_side = history if count == 1 else b.swap_axes(history, 1, 2)
    return [b.reshape(side_by_side, (length, batch, count * features)), *final]


def _stack(
    cell: str,
    b: LoweringBuilder,
    x: Value,
    initial: Value | Sequence[Value],
    parameters: Sequence[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    two_way: bool,
    batch_first: bool,
) -> list[Value]:
    count = 2 if two_way else 1
    each = len(parameters) // (layers * count)
    groups = [parameters[start : start + each] for start in range(0, len(parameters), each)]
    weights = [_direction_weights(b, cell, group, has_biases) for group in groups]
    states = [initial] if isinstance(initial, Value) else initial
    x = b.swap_axes(x, 0, 1) if batch_first else x
    if not dims.at_most(1, x.shape[0]):
        b.check_sizes(1, "<=", x.shape[0])
    finals = []
    for first in range(0, layers * count, count):
        if first:
            x = b.call(aten.dropout.default, x, dropout, training)
        state = [b.slice(one, 0, first, first + count) for one in states]
        x, *final = _layer(b, cell, x, state, weights[first : first + count])
        finals.append(final)
    return [b.swap_axes(x, 0, 1) if batch_first else x, *(b.concat(same, 0) for same in zip(*finals, strict=True))]


lowers("aten.rnn_tanh.input")(partial(_stack, "tanh"))
lowers("aten.rnn_relu.input")(partial(_stack, "relu"))
lowers("aten.gru.input")(partial(_stack, "gru"))
lowers("aten.lstm.input")(partial(_stack, "lstm"))
