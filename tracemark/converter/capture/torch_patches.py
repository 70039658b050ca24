"""The changes to torch that an export runs under, which keep its sizes dynamic and record `contiguous()`.

Each changes torch for the whole process, so only one thread at a time may be inside.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from tracemark.converter.capture.tracing.older_torch import pooling_any_size
from tracemark.converter.capture.tracing.tracer import current_tracer
from tracemark.converter.fx.schemas import aten
from tracemark.converter.fx.torch_private import (
    DispatchKey,
    FakeTensor,
    OpOverload,
    compiling_state_context,
    enable_python_dispatcher,
    fake_tensor,
    get_proxy_mode,
    get_proxy_slot,
    ignore_backend_decomps,
    is_fake,
    prims_common,
    set_python_kernel,
)
from tracemark.converter.shapes.input_sizes import example_size

FOUND_CONTIGUOUS_KEY = "tracemark.found_contiguous"
"""Under `node.meta["custom"]`: `contiguous()` gave this tensor back as it was, which leaves no node of its own."""

_KEY = DispatchKey.CompositeImplicitAutograd


@contextmanager
def as_in_an_export() -> Iterator[None]:
    """Show a model what it sees while `torch.export` traces it, such as `torch.compiler.is_exporting()`."""
    with (
        compiling_state_context(),
        ignore_backend_decomps(),
        torch.compiler.set_stance("force_eager"),
        enable_python_dispatcher(),
        pooling_any_size(),
        # An operator that fails is reported once, by whoever catches its error.
        mock.patch.object(fake_tensor.log, "disabled", True),
        mock.patch.object(logging.getLogger("torch.fx.experimental.symbolic_shapes"), "disabled", True),
    ):
        yield


@contextmanager
def recurrent_shape_rules() -> Iterator[None]:
    """Give the shapes of a recurrent layer's results by a rule."""
    # torch finds them by running the layer step by step, which is slow and fixes the length.
    with ExitStack() as stack:
        for layer in (aten.rnn_tanh, aten.rnn_relu, aten.gru, aten.lstm):
            stack.enter_context(_with_shape_rule(layer.input))
        yield


@contextmanager
def _with_shape_rule(op: OpOverload) -> Iterator[None]:
    stepwise: Callable[..., Any] = op.py_kernels[_KEY]
    thread = threading.get_ident()

    def kernel(x: Tensor, *arguments: Any) -> Any:
        # While a tracer is listening, the steps are what goes into its graph.
        is_heard = get_proxy_mode() is not None or ((tracer := current_tracer()) and not tracer.is_in_operator)
        wants_shapes = threading.get_ident() == thread and is_fake(x) and not is_heard
        return (_empty_results if wants_shapes else stepwise)(x, *arguments)

    set_python_kernel(op, _KEY, kernel)
    try:
        yield
    finally:
        set_python_kernel(op, _KEY, stepwise)


def _empty_results(x: Tensor, initial: Tensor | list[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    *_, two_way, batch_first = settings
    states = [initial] if isinstance(initial, Tensor) else initial
    length, batch = (x.transpose(0, 1) if batch_first else x).shape[:2]
    output = states[0].new_empty(length, batch, states[0].shape[2] * (2 if two_way else 1))
    return output.transpose(0, 1) if batch_first else output, *(one.new_empty(one.shape) for one in states)


@contextmanager
def without_layout_guards() -> Iterator[None]:
    """Keep an export from recording that a tensor is not contiguous, where nothing relies on that.

    For `x[:, -n:]` it would record `n != x.shape[1]`, and so refuse a decoder's first call, whose cache is empty. Such
    a guard cannot be waived afterwards: it reads like that of a Python branch, and stands for any that follows it.
    """
    guarded: Callable[..., Any] = prims_common.check_contiguous_sizes_strides
    thread = threading.get_ident()

    def is_contiguous(sizes: Sequence[Any], strides: Sequence[Any], **options: bool) -> Any:
        # With that flag the caller takes "no" to mean "not known", and goes a way that is right for any layout.
        # Later releases of torch have dropped the flag, and always mean that.
        if options.get("false_if_dde", True) and threading.get_ident() == thread:
            example = [list(map(example_size, one)) for one in (sizes, strides)]
            if not any(None in one for one in example) and not guarded(*example):
                return False
        return guarded(sizes, strides, **options)

    with mock.patch.object(prims_common, "check_contiguous_sizes_strides", is_contiguous):
        yield


@contextmanager
def noting_contiguous_calls() -> Iterator[None]:
    """Mark each node whose tensor `contiguous()` gives back as it is."""
    thread = threading.get_ident()

    def contiguous(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        result = torch.Tensor.contiguous(tensor, *args, **kwargs)
        mode = get_proxy_mode() if result is tensor and threading.get_ident() == thread else None
        if mode and (traced := get_proxy_slot(tensor, mode.tracer, None)):
            meta = traced.proxy.node.meta
            meta["custom"] = {**meta.get("custom", {}), FOUND_CONTIGUOUS_KEY: True}
        return result

    with mock.patch.object(FakeTensor, "contiguous", contiguous):
        yield
