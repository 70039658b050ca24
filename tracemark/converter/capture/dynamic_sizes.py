"""Lets an export keep a recurrent layer's length dynamic.

torch finds the shapes of such a layer's results by running it step by step, which is slow and fixes the length.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from tracemark.converter.importer.lowering import aten

_KEY = torch._C.DispatchKey.CompositeImplicitAutograd


def _empty_results(x: Tensor, initial: Tensor | list[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    *_, two_way, batch_first = settings
    states = [initial] if isinstance(initial, Tensor) else initial
    length, batch = (x.transpose(0, 1) if batch_first else x).shape[:2]
    output = states[0].new_empty(length, batch, states[0].shape[2] * (2 if two_way else 1))
    return output.transpose(0, 1) if batch_first else output, *(one.new_empty(one.shape) for one in states)


@contextmanager
def _with_shape_rule(op: OpOverload) -> Iterator[None]:
    stepwise: Callable[..., Any] = op.py_kernels[_KEY]
    thread = threading.get_ident()

    def kernel(x: Tensor, *arguments: Any) -> Any:
        # While a tracer is listening, the steps are what goes into its graph.
        wants_shapes = threading.get_ident() == thread and is_fake(x) and get_proxy_mode() is None
        return (_empty_results if wants_shapes else stepwise)(x, *arguments)

    def install(function: Callable[..., Any]) -> None:
        op.py_kernels[_KEY] = function
        op._dispatch_cache.clear()

    install(kernel)
    try:
        yield
    finally:
        install(stepwise)


@contextmanager
def recurrent_shape_rules() -> Iterator[None]:
    """This changes torch for the whole process, so only one thread at a time may be inside."""
    with ExitStack() as stack:
        for layer in (aten.rnn_tanh, aten.rnn_relu, aten.gru, aten.lstm):
            stack.enter_context(_with_shape_rule(layer.input))
        yield
