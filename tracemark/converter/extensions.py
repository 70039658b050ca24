"""Lowerings that users register."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

from tracemark.converter.fx import schemas
from tracemark.converter.importer.lowering import Lowering, LoweringBuilder
from tracemark.converter.lowerings.extensions import with_builder
from tracemark.converter.user_functions import call_users_function
from tracemark.errors import UsageError


def user_lowerings(op: object, function: Callable[..., Any], takes_builder: bool) -> dict[object, Lowering]:
    """Entries for the table of lowerings, one for each overload, so that they outrank any built-in one."""
    if isinstance(op, CustomOpDef):
        op = op._opoverload
    if not isinstance(op, OpOverload | OpOverloadPacket):
        raise UsageError(f"expected an operator such as torch.ops.aten.erf or a torch.library.custom_op, not {op!r}")
    if not callable(function):
        raise UsageError(f"a lowering is a function, not {type(function).__name__}")
    overloads = [op] if isinstance(op, OpOverload) else [getattr(op, name) for name in op.overloads()]
    return {one: with_builder(function) if takes_builder else partial(_with_torch, one, function) for one in overloads}


def _with_torch(op: OpOverload, function: Callable[..., Any], b: LoweringBuilder, /, *args: Any, **kwargs: Any) -> Any:
    bound = schemas.bind(op, args, kwargs)
    return call_users_function(b, function, args, kwargs, [bound[name] for name in schemas.written_parameters(op)])
