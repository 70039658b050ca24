"""Lets scripted modules run while they are traced."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch


@contextmanager
def running_torchscript(root: torch.nn.Module) -> Iterator[None]:
    """Run each scripted module under `root` from its Python source if it has that, and otherwise op by op.

    While it exports, torch itself calls a method's source, but with the method in place of `self`.
    """
    with ExitStack() as stack:
        # The optimising executor reads each tensor's sizes as plain numbers.
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        for module in (one for one in root.modules() if isinstance(one, torch.jit.ScriptModule)):
            for method in (one for one in vars(module).values() if isinstance(one, torch.ScriptMethod)):
                if source := getattr(method, "__wrapped__", None):
                    stack.enter_context(mock.patch.object(method, "__wrapped__", _called_on(module, source)))
        yield


def _called_on(module: torch.nn.Module, source: Callable[..., Any]) -> Callable[..., Any]:
    function = source.__func__ if inspect.ismethod(source) else source
    return lambda _, *args, **kwargs: function(module, *args, **kwargs)
