"""Handles the torch functions that matter to a trace but never reach an operator."""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tracemark.converter.capture.substitutes import Substituting
from tracemark.converter.capture.torch_patches import FOUND_CONTIGUOUS_KEY
from tracemark.converter.capture.tracing.numbers import Recipe, as_scalar, with_recipe
from tracemark.converter.capture.tracing.tracer import Tracer, truth_of_tensor
from tracemark.converter.fx.schemas import aten
from tracemark.converter.fx.torch_private import (
    BelowAutograd,
    FakeTensor,
    HigherOrderOperator,
    are_functorch_transforms_active,
    is_traceable_wrapper_subclass,
    is_transforming,
    tree_leaves,
)

_DIFFERENTIATE = (torch.autograd.grad, torch._make_dual)
_WITH_A_BOOL = {getattr(Tensor, f"__{kind}{name}__") for kind in ("", "r", "i") for name in ("and", "or", "xor")}
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_READ_DATA = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


class Functions(TorchFunctionMode):
    """`higher_order` has a function to trace each operator that takes functions, such as `cond`."""

    def __init__(self, tracer: Tracer, higher_order: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__()
        self._tracer, self._higher_order = tracer, higher_order
        self._handlers: dict[object, Callable[..., Any]] = {
            Tensor.contiguous: self._contiguous,
            Tensor.stride: self._stride,
            Tensor.__bool__: lambda tensor: bool(truth_of_tensor(tensor)),
            torch._assert: self._assert,
            **dict.fromkeys((torch.equal, Tensor.equal), _equal),
            **dict.fromkeys((torch.allclose, Tensor.allclose), _all_close),
            **dict.fromkeys((torch.autograd.backward, Tensor.backward), _backward),
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self._tracer, kwargs or {}
        tracer.begin_call()
        if isinstance(func, HigherOrderOperator):
            if func.name() not in self._higher_order:
                raise NotImplementedError(f"it calls {func.name()}, which has no lowering. Write it as a loop instead")
            with self, Substituting():
                return self._higher_order[func.name()](tracer, func, *args, **kwargs)
        if func in _READ_DATA and not is_traceable_wrapper_subclass(args[0]):
            # A weight's own method would go past the tracer, to the data that it has now.
            args = (tracer.fakes.twin(args[0]), *args[1:])
        if func in _WITH_A_BOOL and isinstance(args[-1], torch.SymBool):
            args = (*args[:-1], as_scalar(args[-1], torch.bool))
        if func in _INDEXING and _is_one_bool(args[1]):
            # torch would read the mask to learn whether to index at all.
            args = (args[0].unsqueeze(0), args[1].unsqueeze(0), *args[2:])
        func = self._handlers.get(func, func)
        if func is torch.autograd.grad and not tracer.plan.calls_grad:
            tracer.plan.uses_autograd = tracer.plan.calls_grad = True
            tracer.attempt.retrace()
        if not tracer.plan.uses_autograd:
            if func in _DIFFERENTIATE or are_functorch_transforms_active():
                tracer.plan.uses_autograd = True
                tracer.attempt.retrace()
            return func(*args, **kwargs)
        if func is torch.autograd.grad:
            tracer.attempt.differentiate()
        with nullcontext() if _needs_autograd(func, (args, kwargs), tracer.plan.calls_grad) else BelowAutograd():
            return func(*args, **kwargs)

    def _contiguous(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = Tensor.contiguous(tensor, *args, **kwargs)
        if result is tensor and not are_functorch_transforms_active() and not is_traceable_wrapper_subclass(tensor):
            meta = self._tracer.builder.node_of(tensor).meta
            meta["custom"] = {**meta.get("custom", {}), FOUND_CONTIGUOUS_KEY: True}
        return result

    def _stride(self, tensor: Tensor, dim: int | None = None) -> Any:
        """Return strides that are read from the tensor, so that the importer sees the model rely on its layout."""
        strides: list[Any] = list(Tensor.stride(tensor))
        stacks = self._tracer.stacks
        is_the_models = stacks.running_frame(stacks.asking_frame(sys._getframe(1)))
        for axis, stride in enumerate(strides):
            if is_the_models and isinstance(stride, torch.SymInt) and isinstance(tensor, FakeTensor):
                recipe = Recipe(aten.sym_stride.int, (self._tracer.builder.node_of(tensor), axis), stacks.meta())
                strides[axis] = torch.SymInt(with_recipe(stride.node, recipe))
        return tuple(strides) if dim is None else strides[dim]

    def _assert(self, condition: Any, message: str) -> None:
        truth = truth_of_tensor(condition) if isinstance(condition, Tensor) else condition
        if isinstance(truth, torch.SymBool) and truth.node.hint is None:
            truth = self._tracer.expect(truth, str(message), AssertionError.__name__)
        if not truth:
            raise AssertionError(message)


def _needs_autograd(func: Any, arguments: Any, calls_grad: bool) -> bool:
    """Return whether a call is part of what the model differentiates. Any other keeps its composite operators whole."""
    if func in _DIFFERENTIATE or is_transforming():
        return True
    is_recorded = calls_grad and torch.is_grad_enabled()
    return is_recorded and any(getattr(one, "requires_grad", False) for one in tree_leaves(arguments))


def _is_one_bool(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and index.ndim == 0


def _equal(input: Tensor, other: Tensor) -> Any:
    is_alike = input.ndim == other.ndim and all(a == b for a, b in zip(input.shape, other.shape, strict=True))
    return is_alike and (input == other).all().item()


def _all_close(*args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


def _backward(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        "it calls backward(), which stores gradients in the module. Write `(slope,) = torch.autograd.grad(y, x)`"
    )
