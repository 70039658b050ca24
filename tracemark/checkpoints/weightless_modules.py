"""Builds modules whose parameters take no memory."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from tracemark.ir.constants import holds_data

# torch's hook is global, and other threads may be building real modules.
_is_active = ContextVar("weightless", default=False)


@contextmanager
def weightless() -> Iterator[None]:
    """Put the parameters of modules built in this `with` block on the meta device, where they take no memory.

    Buffers are built as usual, and tied parameters stay tied. Export such a module with `tracemark.export` or
    `Converter.add_pytorch_module`, and pass its weights to `Converter.convert`.
    """
    emptied = WeakIdKeyDictionary()

    def empty(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        is_lazy = isinstance(parameter, nn.UninitializedParameter)
        if not _is_active.get() or is_lazy or not holds_data(parameter):
            return None
        # One parameter that is registered twice is a tie.
        if parameter not in emptied:
            emptied[parameter] = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            vars(emptied[parameter]).update(vars(parameter))
        replacement: nn.Parameter = emptied[parameter]
        return replacement

    with register_module_parameter_registration_hook(empty), _activity(True):  # type: ignore[arg-type]
        yield


def with_weights() -> AbstractContextManager[None]:
    """Suspend `weightless`, for an export inside its block."""
    return _activity(False)


@contextmanager
def _activity(is_active: bool) -> Iterator[None]:
    token = _is_active.set(is_active)
    try:
        yield
    finally:
        _is_active.reset(token)
