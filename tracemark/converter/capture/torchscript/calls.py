"""Takes a call from Python into TorchScript, with the conversions that torch makes on the way."""

import inspect
from typing import Any

import torch
from torch import nn

from tracemark.converter.capture.substitutes.table import patches
from tracemark.converter.capture.torchscript.interpreter import Interpreter
from tracemark.converter.capture.torchscript.operators import dtype_code
from tracemark.converter.fx.torch_private import (
    is_native_object,
    own_buffers,
    own_parameters,
    script_class_name,
    script_object,
)
from tracemark.errors import UsageError


def as_plain_module(model: Any) -> Any:
    """Return an ordinary module that stands for a TorchScript module or function, and anything else as it is."""
    if isinstance(model, torch.jit.ScriptFunction):
        return _calling(model, _signature(model), model.qualified_name.rpartition(".")[2])
    if not isinstance(model, torch.jit.ScriptModule):
        return model
    name = script_class_name(model).rpartition(".")[2]
    if not hasattr(model, "forward"):
        raise UsageError(
            f"the TorchScript module {name} has no `forward`, so it cannot be called. Give the module that it was made "
            "from, or a module whose `forward` calls one of its methods"
        )
    module = _calling(model, _signature(model.forward), name)
    # The weights and the submodules keep their names.
    own_parameters(module).update(own_parameters(model).items())
    own_buffers(module).update(own_buffers(model).items())
    for child_name, child in model.named_children():
        module.add_module(child_name, child)
    module.training = getattr(model, "training", False)
    return module


@patches(torch.jit, "fork")
def fork(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Make the call at once, as eager does."""
    future: Any = torch.futures.Future()
    future.set_result(func(*args, **kwargs))
    return future


def _calling(model: Any, signature: inspect.Signature, class_name: str) -> nn.Module:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    return type(class_name, (nn.Module,), {"forward": staticmethod(forward)})()  # type: ignore[no-any-return]


@patches(torch.ScriptMethod, "__call__")
@patches(torch.jit.ScriptFunction, "__call__")
def _interpret(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(callee, torch.ScriptMethod) and is_native_object(callee.owner):
        return NotImplemented
    call = _signature(callee).bind(*args, **kwargs)
    call.apply_defaults()
    values = [_converted(call.arguments[one.name], one.type) for one in _arguments(callee)]
    owner = [callee.owner] if isinstance(callee, torch.ScriptMethod) else []
    # An error may leave a `with torch.no_grad()` of the graph open.
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        return Interpreter().call(callee, *owner, *values)


def _arguments(callee: Any) -> list[Any]:
    return callee.schema.arguments[isinstance(callee, torch.ScriptMethod) :]  # type: ignore[no-any-return]


def _signature(callee: Any) -> inspect.Signature:
    if not isinstance(callee, torch.ScriptMethod | torch.jit.ScriptFunction):
        return inspect.signature(callee)
    return inspect.Signature(list(map(_parameter, _arguments(callee))))


def _parameter(argument: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY if argument.kwarg_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
    return inspect.Parameter(argument.name, kind, default=default)


def _converted(value: Any, kind: Any) -> Any:
    """Return an argument as TorchScript holds it. A list or a dict is a copy, so the caller's never changes."""
    match kind.kind(), value:
        case "OptionalType", _:
            return None if value is None else _converted(value, kind.getElementType())
        case "ListType", _:
            return [_converted(one, kind.getElementType()) for one in value]
        case "DictType", _:
            return {key: _converted(one, kind.getValueType()) for key, one in value.items()}
        case "TupleType", _:
            items = (_converted(*pair) for pair in zip(value, kind.elements(), strict=True))
            return value._make(items) if hasattr(value, "_make") else tuple(items)
        case "IntType" | "FloatType", torch.Tensor():
            return _converted(value.item(), kind)
        case "FloatType", _:
            return torch.sym_float(value)
        case "DeviceObjType", _:
            return torch.device(value)
        case _, torch.dtype():
            return dtype_code(value)
        case _, torch.jit.ScriptModule():
            return script_object(value)
    return value
