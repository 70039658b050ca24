"""Substitutes for the layers of `quantize_dynamic`, which keep their weights in C++ objects that no graph can hold.

Each substitute takes the codes and the scales out of the object, and rounds its input as the kernel does. Layers that
pass quantised tensors to each other are refused. torchao's layers need only to be kept from asking about the CPU.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NoReturn
from weakref import finalize

import torch
import torch.nn.functional as F
from torch import Tensor

from tracemark.converter.capture.substitutes.table import patches, substitutes
from tracemark.converter.fx.torch_private import DisableTorchFunction, disable_current_modes

_quantized: Any = torch.ops.quantized

_LEAST_SCALE = 6.1e-5
"""The least scale that the kernels give an input, which is about the least normal float16."""

_State = Sequence[Tensor]


@dataclass(frozen=True, slots=True)
class _Layer:
    """An unpacked linear layer. Without scales, `codes` is the weight itself, in float16."""

    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    bias: Tensor | None

    @staticmethod
    def of(packed: Any) -> "_Layer":
        weight, bias = packed.unpack()
        bias = None if bias is None else bias.detach()
        if not weight.is_quantized:
            return _Layer(weight.half(), None, None, bias)
        if weight.qscheme() == torch.per_tensor_affine:
            scales, zeros = torch.tensor([weight.q_scale()]), torch.tensor([weight.q_zero_point()])
        else:
            scales, zeros = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
        return _Layer(weight.int_repr(), scales.float()[:, None], zeros.float()[:, None], bias)

    def __call__(self, x: Tensor, reduce_range: bool) -> Tensor:
        if self.scales is None or self.zeros is None:
            return F.linear(x, self.codes.float(), self.bias)
        return F.linear(_rounded(x, reduce_range), (self.codes.float() - self.zeros) * self.scales, self.bias)


_UNPACKED: dict[int, Any] = {}


def _unpacked(packed: Any, unpack: Callable[[Any], Any]) -> Any:
    """Unpack an object once, so that all its calls read the same tensors. The result lives as long as the object."""
    if id(packed) not in _UNPACKED:
        with disable_current_modes(), DisableTorchFunction(), torch.inference_mode(False):
            _UNPACKED[id(packed)] = unpack(packed)
        finalize(packed, _UNPACKED.pop, id(packed))
    return _UNPACKED[id(packed)]


def _rounded(x: Tensor, reduce_range: bool) -> Tensor:
    """Round a tensor to 8 bits of its own range, or to 7."""
    high = 127 if reduce_range and torch.backends.quantized.engine != "qnnpack" else 255
    # The range takes in 0, which also gives an empty tensor one. The kernel works out the grid in float64.
    smallest, largest = F.pad(x.amin(-1).flatten(), (0, 1)).amin(), F.pad(x.amax(-1).flatten(), (0, 1)).amax()
    smallest, largest = smallest.double(), largest.double()
    scale = (largest - smallest) / high
    scale = torch.where(scale < 1 / torch.finfo(torch.float32).max, 0.1, scale)
    zero = (-smallest / scale).round().clamp(0, high).int().float()
    scale = scale.float().clamp(min=_LEAST_SCALE)
    # A range that is symmetric puts its ends midway between codes, so the last bit counts. The kernels add the zero
    # before they round, and FBGEMM's does so in one step with the product. A code of 7 bits can then reach 128.
    is_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
    if is_fbgemm and _fbgemm_rounds_first():
        steps = (x * scale.reciprocal()).round() + zero
    else:
        steps = (x.to(torch.float64 if is_fbgemm else torch.float32) * scale.reciprocal() + zero).float()
    codes = torch.fake_quantize_per_tensor_affine(steps, 1.0, 0, 0, min(high + 1, 255))
    return (codes - zero) * scale


@cache
def _fbgemm_rounds_first() -> bool:
    """Return whether FBGEMM rounds before it adds the zero, as it does in later releases of torch."""
    with disable_current_modes(), DisableTorchFunction():
        # The scale and the zero are both 1, so that 0.5 is rounded to even either as it is or as 1.5.
        x = torch.tensor([[0.5, -1.0, 126.0] + [0.0] * 61], dtype=torch.float32, device="cpu")
        first = torch.quantize_per_tensor((x == 0.5).float(), 1.0, 0, torch.qint8)
        return not _quantized.linear_dynamic(x, _quantized.linear_prepack(first, None), True).item()


@substitutes(_quantized.linear_dynamic, _quantized.linear_dynamic_fp16)
def linear(X: Tensor, W_prepack: Any, reduce_range: bool = False) -> Tensor:
    layer: _Layer = _unpacked(W_prepack, _Layer.of)
    return layer(X, reduce_range)


@substitutes(_quantized.linear_relu_dynamic, _quantized.linear_relu_dynamic_fp16)
def linear_relu(X: Tensor, W_prepack: Any, reduce_range: bool = False) -> Tensor:
    return linear(X, W_prepack, reduce_range).relu()


# Embeddings


def _table(packed: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return a table's codes, with each row's scale and offset."""
    weight = _quantized.embedding_bag_unpack(packed)
    if weight.dtype != torch.quint8:
        raise NotImplementedError(
            "it reads a table that is packed in 4 bits; quantise the table with float_qparams_weight_only_qconfig, "
            "or with torchao's IntxWeightOnlyConfig"
        )
    scales, zeros = weight.q_per_channel_scales().float(), weight.q_per_channel_zero_points().float()
    return weight.int_repr(), scales[:, None], (-zeros * scales)[:, None]


@substitutes(_quantized.embedding_byte, _quantized.embedding_4bit)
def embedding(weight: Any, indices: Tensor, pruned_weights: bool = False) -> Tensor:
    codes, scales, offsets = (F.embedding(indices, one) for one in _unpacked(weight, _table))
    return codes.float() * scales + offsets


@substitutes(_quantized.embedding_bag_byte, _quantized.embedding_bag_4bit)
def embedding_bag(
    weight: Any,
    indices: Tensor,
    offsets: Tensor | None = None,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    pruned_weights: bool = False,
    per_sample_weights: Tensor | None = None,
    compressed_indices_mapping: Tensor | None = None,
    include_last_offset: bool = False,
) -> Tensor:
    """Sum each bag of rows. The kernel has no other mode."""
    if pruned_weights:
        raise NotImplementedError("it reads a quantised table with pruned rows; quantise the whole table")
    rows = embedding(weight, indices.flatten())
    places = torch.arange(rows.shape[0], device=rows.device).reshape(indices.shape)
    if indices.ndim == 2:  # the kernel makes an offset for each row, and may take the last for the end
        sums = F.embedding_bag(places, rows, mode="sum", per_sample_weights=per_sample_weights)
        return sums[:-1] if include_last_offset else sums
    options = {"per_sample_weights": per_sample_weights, "include_last_offset": include_last_offset}
    return F.embedding_bag(places, rows, offsets, mode="sum", **options)  # type: ignore[arg-type]


# Recurrent layers. A step takes the products with the input and with the hidden state, and gives the next state.


def _lstm_step(given: Tensor, kept: Tensor, state: _State) -> _State:
    entering, forgetting, candidate, leaving = (given + kept).chunk(4, -1)
    cell = forgetting.sigmoid() * state[1] + entering.sigmoid() * candidate.tanh()
    return [leaving.sigmoid() * cell.tanh(), cell]


def _gru_step(given: Tensor, kept: Tensor, state: _State) -> _State:
    given_gates, kept_gates = given.chunk(3, -1), kept.chunk(3, -1)
    reset, update = ((given_gates[one] + kept_gates[one]).sigmoid() for one in (0, 1))
    candidate = (given_gates[2] + reset * kept_gates[2]).tanh()
    return [(state[0] - candidate) * update + candidate]


def _cell(step: Callable[..., _State], x: Tensor, hx: Any, w_ih: Any, w_hh: Any, *biases: Tensor) -> Any:
    """Run one step. The packed weights hold the biases too."""
    state = [hx] if isinstance(hx, Tensor) else hx
    following = step(linear(x, w_ih, reduce_range=True), linear(state[0], w_hh, reduce_range=True), state)
    return following[0] if isinstance(hx, Tensor) else tuple(following)


for _op, _step in (
    (_quantized.quantized_lstm_cell_dynamic, _lstm_step),
    (_quantized.quantized_gru_cell_dynamic, _gru_step),
    (_quantized.quantized_rnn_tanh_cell_dynamic, lambda given, kept, state: [(given + kept).tanh()]),
    (_quantized.quantized_rnn_relu_cell_dynamic, lambda given, kept, state: [(given + kept).relu()]),
):
    substitutes(_op)(partial(_cell, _step))


def _direction(packed: Any) -> tuple[_Layer, _Layer, bool]:
    """Return the layers for the input and for the hidden state, and whether they round to 7 bits."""
    (_, _, _, flags, layers), _ = packed.__getstate__()
    return _Layer.of(layers[0]), _Layer.of(layers[1]), bool(flags and flags[0])


def _run_direction(step: Callable[..., _State], x: Tensor, state: _State, packed: Any, is_reversed: bool) -> _State:
    """Return the final state followed by every step's output."""
    for_input, for_state, reduce_range = _unpacked(packed, _direction)

    def body(*arguments: Tensor) -> _State:
        *state, given = arguments
        following = step(given, for_state(state[0], reduce_range), state)
        return [*following, following[0].clone()]

    # The whole sequence is rounded by one range, and the hidden state by its own at each step.
    products = for_input(x, reduce_range)
    products = products.flip(0) if is_reversed else products
    *final, history = torch.ops.higher_order.scan(body, [one.clone() for one in state], [products], ())
    return [*final, history.flip(0) if is_reversed else history]


def _stack(step: Callable[..., _State], x: Tensor, hx: Any, weights: Any, *settings: Any, **_: Any) -> _State:
    if isinstance(hx, Tensor) and not hx.is_floating_point():
        raise NotImplementedError(
            "it gives a packed sequence to a dynamically quantised recurrent layer; "
            "pass it the padded tensor, or leave the layer out of quantize_dynamic"
        )
    _, _, dropout, is_training, is_two_way, batch_first = settings
    states, count, finals = [hx] if isinstance(hx, Tensor) else hx, 1 + is_two_way, []
    x = x.transpose(0, 1) if batch_first else x
    for first in range(0, len(weights), count):
        x, histories = F.dropout(x, dropout, is_training and first > 0), []
        for index in range(first, first + count):
            *final, history = _run_direction(step, x, [one[index] for one in states], weights[index], index > first)
            finals.append(final)
            histories.append(history)
        x = torch.cat(histories, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


substitutes(torch.ops.aten.quantized_lstm)(partial(_stack, _lstm_step))
substitutes(torch.ops.aten.quantized_gru)(partial(_stack, _gru_step))


# What is refused


@substitutes(torch.quantize_per_tensor, torch.quantize_per_channel, torch.quantize_per_tensor_dynamic)
def refuse_quantized_tensor(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "it makes a tensor of a quantised dtype, which a graph cannot hold. Convert the model as it is before "
        "torch.ao.quantization.convert, prepared with prepare_qat and after model.apply(disable_observer). In code of "
        "your own, write torch.fake_quantize_per_tensor_affine(x, scale, zero_point, 0, 255)"
    )


@substitutes(*(getattr(_quantized, f"{kind}{rank}d_dynamic") for kind in ("conv", "conv_transpose") for rank in "123"))
def refuse_dynamic_convolution(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "it runs a dynamically quantised convolution; leave that out, as in quantize_dynamic(model, {torch.nn.Linear})"
    )


@patches("torchao.kernel.intmm", "_cpu_is_vnni_supported")
def has_vnni() -> bool:
    """Keep torchao to its plain integer product. Its detour for some CPUs gives the same, but no target fuses it."""
    return False
