"""Sequences of unequal length: padded, packed, and passed through recurrent layers.

A packed sequence keeps the tensors that it has in eager, so a model can do as it likes with its `data`. A recurrent
layer pads it again, runs over the whole batch, and takes each row's state from that row's last step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils.weak import WeakTensorKeyDictionary

from tracemark.converter.capture.substitutes.dynamic_numbers import Size, aligned, is_dynamic, read
from tracemark.converter.capture.substitutes.table import patches, substitutes
from tracemark.converter.fx.torch_private import assert_async, check, pack_sorted, pad_tensors

_ONE_LAYER = (1, 0.0, False, False, False)
"""The last arguments of `torch.lstm` and its like, for one layer that runs forwards over `[steps, batch, ...]`."""


@substitutes(pad_tensors)
def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Any:
    if not is_dynamic([one.shape for one in sequences], padding_value) or padding_side not in ("left", "right"):
        return NotImplemented
    longest = reduce(torch.sym_max, (one.shape[0] for one in sequences))

    def padded(one: Tensor) -> Tensor:
        missing = longest - one.shape[0]
        sides = (missing, 0) if padding_side == "left" else (0, missing)
        return torch.constant_pad_nd(one.to(sequences[0].dtype), (0, 0) * (one.ndim - 1) + sides, padding_value)

    return torch.stack(list(map(padded, sequences)), 0 if batch_first else 1)


@dataclass(frozen=True, slots=True)
class _Packing:
    """Where the rows of a packed sequence's `data` are in a padded tensor of `[steps, batch, ...]`."""

    lengths: Tensor
    steps: Size

    @property
    def is_present(self) -> Tensor:
        return torch.arange(self.steps)[:, None] < self.lengths

    def pack(self, padded: Tensor) -> Tensor:
        return padded[self.is_present]

    def pad(self, data: Tensor, value: float = 0.0) -> Tensor:
        is_present = self.is_present
        counts = is_present.sum(1, keepdim=True)
        rows = torch.where(is_present, counts.cumsum(0) - counts + is_present.cumsum(1) - 1, 0)
        return torch.where(aligned(is_present.to(data.device), data, 0), data[rows], data.new_full((), value))

    def reverse(self, padded: Tensor) -> Tensor:
        """Reverse each sequence within its own length."""
        steps = (self.lengths - 1 - torch.arange(self.steps)[:, None]).clamp(min=0)
        return padded[steps, torch.arange(self.lengths.shape[0])]

    def last(self, padded: Tensor) -> Tensor:
        return padded[self.lengths - 1, torch.arange(self.lengths.shape[0])]


_PACKINGS = WeakTensorKeyDictionary()
"""The packing behind each tensor of batch sizes. Unlike that tensor, it has sizes that follow from the inputs'."""


def _packing_of(batch_sizes: Tensor) -> _Packing:
    known: _Packing | None = _PACKINGS.get(batch_sizes)
    if known:
        return known
    batch = read(batch_sizes[0])
    check(batch >= 1)
    return _Packing((batch_sizes[:, None] > torch.arange(batch)).sum(0), batch_sizes.shape[0])


@substitutes(pack_sorted)
def pack(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    padded = input.transpose(0, 1) if batch_first else input
    check(lengths.shape[0] == padded.shape[1])
    assert_async((lengths > 0).all(), "the length of every packed sequence must be greater than 0")
    assert_async(
        (lengths == lengths.sort(descending=True).values).all(),
        "the lengths must be in decreasing order, unless pack_padded_sequence is given enforce_sorted=False",
    )
    assert_async(lengths[0] <= padded.shape[0], "a length is greater than that of the padded sequences")
    longest = read(lengths[0])
    check(longest >= 1)
    batch_sizes = _Packing(lengths, longest).is_present.sum(1)
    packing = _PACKINGS[batch_sizes] = _Packing(lengths.clone(), padded.shape[0])
    return packing.pack(padded), batch_sizes


@patches(rnn, "pad_packed_sequence")
def pad_packed(
    sequence: rnn.PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: Size = None
) -> tuple[Tensor, Tensor]:
    lengths = _packing_of(sequence.batch_sizes).lengths.clone()
    steps = sequence.batch_sizes.shape[0] if total_length is None else read(total_length)
    assert_async(lengths[0] <= steps, "total_length is less than the length of the longest sequence")
    padded = _Packing(lengths, steps).pad(sequence.data, padding_value)
    padded = padded.transpose(0, 1) if batch_first else padded
    if (order := sequence.unsorted_indices) is None:
        return padded, lengths
    return padded.index_select(0 if batch_first else 1, order), lengths[order]


@patches(nn.RNNBase, "check_forward_args")
def check_packed_input(layer: nn.RNNBase, input: Tensor, hidden: Any, batch_sizes: Tensor | None) -> Any:
    """Leave the size of the state to be checked later, since torch would read the size of the batch from data."""
    return NotImplemented if batch_sizes is None else layer.check_input(input, batch_sizes)


def _recurrent(function: Any, data: Tensor, *arguments: Any, **named: Any) -> Any:
    # Only for a packed sequence is the third argument a state. Otherwise it is the parameters, and a bool follows.
    if named or isinstance(arguments[2], bool):
        return NotImplemented
    batch_sizes, initial, parameters, has_biases, layers, dropout, training, two_way = arguments
    packing, directions = _packing_of(batch_sizes), 2 if two_way else 1
    states = [initial] if isinstance(initial, Tensor) else initial
    rows = torch.arange(packing.lengths.shape[0], device=data.device)
    for one in states:
        assert_async(batch_sizes[0] == one.shape[1], "the initial state must have a row for each sequence")
    # torch's layers read the size of the batch from data, and that of the lengths is better known.
    states = [one.index_select(1, rows) for one in states]
    each = len(parameters) // (layers * directions)
    x, finals = packing.pad(data), []
    for layer in range(layers):
        x, outputs = functional.dropout(x, dropout, training) if layer else x, []
        for backwards in range(directions):
            number = layer * directions + backwards
            state, weights = [one[number : number + 1] for one in states], parameters[number * each :][:each]
            given = packing.reverse(x) if backwards else x
            history = function(given, state if len(state) > 1 else state[0], weights, has_biases, *_ONE_LAYER)[0]
            outputs.append(packing.reverse(history) if backwards else history)
            finals.append([packing.last(history)])
            if function is torch.lstm:
                finals[-1].append(_last_memory(packing, given, history, state, weights[: 4 if has_biases else 2]))
        x = torch.cat(outputs, -1)
    packed = packing.pack(x)
    check(packed.shape[0] == data.shape[0])
    return packed, *map(torch.stack, zip(*finals, strict=True))


def _last_memory(
    packing: _Packing, x: Tensor, history: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]
) -> Tensor:
    """Return an LSTM's memory at each row's last step. The layer itself gives only that after the padding.

    With the hidden states known, the gates of all steps can be computed at once. The memory is then the sum of what
    each step admitted, less what the later ones forgot. None of this is kept unless the model reads the result.
    """
    previous = torch.cat([state[0], history])[torch.arange(packing.steps)]
    gates = functional.linear(x, *weights[0::2]) + functional.linear(previous, *weights[1::2])
    admit, keep, candidate, _ = gates.to(torch.promote_types(x.dtype, torch.float32)).chunk(4, -1)
    is_present = packing.is_present[..., None].to(x.device)
    admitted = torch.where(is_present, admit.sigmoid() * candidate.tanh(), 0)
    log_kept = functional.pad(torch.where(is_present, functional.logsigmoid(keep), 0), (0, 0, 0, 0, 0, 1))
    return (torch.cat([state[1], admitted]) * log_kept.flip(0).cumsum(0).flip(0).exp()).sum(0).to(x.dtype)


for _function in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
    substitutes(_function)(partial(_recurrent, _function))
