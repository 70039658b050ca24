"""Finds the Python function that does what an operator of a TorchScript graph does, also for symbolic numbers.

An operator on tensors is torch's own. Those on numbers, lists and dicts would take each size as a plain number, so
Python's run in their place.
"""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils import rnn

from tracemark.converter.capture.control_flow import builtin_functions
from tracemark.converter.capture.control_flow.branches import both, either
from tracemark.converter.capture.control_flow.regions import number_dtype
from tracemark.converter.capture.control_flow.statements import Site, negation
from tracemark.converter.capture.substitutes.table import has_substitute
from tracemark.converter.capture.tracing.numbers import is_from_data
from tracemark.converter.capture.tracing.tracer import truth_of_tensor
from tracemark.converter.fx.torch_private import (
    DisableTorchFunction,
    disable_current_modes,
    pack_sorted,
    schema_of,
    storage_id,
)

_Function = Callable[..., Any]


def _giving_first(function: _Function) -> _Function:
    return lambda container, *args: (function(container, *args), container)[1]


def _method(name: str) -> _Function:
    return lambda container, *args: getattr(container, name)(*args)


def _extreme(choose: _Function) -> _Function:
    return lambda *args: reduce(choose, args[0] if len(args) == 1 else args)


def _truth(value: Any) -> Any:
    if isinstance(value, Tensor):
        return truth_of_tensor(value)
    return value if isinstance(value, torch.SymBool) else value != 0


def _lists_equal(left: list[Any], right: list[Any]) -> Any:
    return len(left) == len(right) and reduce(both, map(operator.eq, left, right), True)


_BUILTINS: dict[str, _Function] = {
    "len": len,
    "Int": int,
    "IntImplicit": int,
    "Float": float,
    "FloatImplicit": float,
}
"""What `builtin_functions` has a symbolic version of, by the operator's name."""

_ON_ANYTHING: dict[str, _Function] = {
    "size": lambda tensor, axis=None: list(tensor.shape) if axis is None else tensor.shape[axis],
    "shape": lambda tensor: list(tensor.shape),
    "stride": lambda tensor, axis=None: list(tensor.stride()) if axis is None else tensor.stride(axis),
    "numel": Tensor.numel,
    "dim": Tensor.dim,
    "data": Tensor.detach,
    "device": lambda value, *rest: value.device if isinstance(value, Tensor) else torch.device(value, *rest),
    "Bool": _truth,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": negation,
    "append": _giving_first(list.append),
    "_set_item": _giving_first(operator.setitem),
    "__contains__": operator.contains,
    "tolist": lambda tensor, *_: tensor.tolist(),
    "format": str.format,
    **dict.fromkeys(("item", "ScalarImplicit"), Tensor.item),
    **dict.fromkeys(("unchecked_cast", "unchecked_unwrap_optional", "_unwrap_optional", "wait"), lambda value: value),
    **dict.fromkeys(("warn", "Print"), lambda *_: None),
}

_ON_PYTHON_VALUES: dict[str, _Function] = {
    **{
        name: getattr(operator, name)
        for name in ["add", "sub", "mul", "neg", "floordiv", "pow", "abs", "eq", "ne", "lt", "le", "gt", "ge"]
    },
    **{name: getattr(math, name) for name in ["sqrt", "log", "floor", "ceil"]},
    **{name: _method(name) for name in ("extend", "insert", "pop", "get", "clear", "update", "setdefault")},
    **{name: _method(name) for name in ("copy", "reverse")},
    **{name: lambda held, name=name: list(getattr(held, name)()) for name in ("keys", "values", "items")},
    "div": operator.truediv,
    "remainder": operator.mod,
    "round": round,
    "min": _extreme(torch.sym_min),
    "max": _extreme(torch.sym_max),
    "sum": sum,
    "any": lambda items: reduce(either, map(_truth, items), False),
    "all": lambda items: reduce(both, map(_truth, items), True),
    "__and__": operator.and_,
    "__or__": operator.or_,
    "add_": operator.iadd,
    "list": lambda items: items.copy() if isinstance(items, list) else list(items),
    "dict": dict,
    "Delete": operator.delitem,
    "slice": lambda items, *bounds: items[slice(*bounds)],
    "__range_length": lambda start, stop, step: torch.sym_max(-((start - stop) // step), 0),
    "__derive_index": lambda position, start, step: start + position * step,
}
"""For operators that take no tensor, though they may take a list of them."""

_ON_SIZES: dict[str, _Function] = {
    "add": lambda left, right, alpha=1: left + right * alpha,
    "sub": lambda left, right, alpha=1: left - right * alpha,
    "rsub": lambda left, right, alpha=1: right - left * alpha,
    "div": lambda left, right, mode=None: _rounded_quotient(left, right, mode),
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    **dict.fromkeys(("NumToTensor", "detach", "clone"), lambda value: value),
}

_LIBRARIES = {one.__name__: one for one in (functional, rnn)}

_PUBLIC: dict[str, _Function] = {
    **{name: getattr(torch, name) for name in ("cat", "concat", "stack", "tensor", "as_tensor", "narrow", "istft")},
    **{name: getattr(torch, name) for name in ("arange", "linspace", "logspace", "take_along_dim")},
    **{name: getattr(torch, name) for name in ("gru", "lstm", "rnn_tanh", "rnn_relu")},
    **{name: getattr(functional, name) for name in ("one_hot", "pad", "adaptive_avg_pool1d")},
    "scaled_dot_product_attention": functional.scaled_dot_product_attention,
    "fft_fftfreq": torch.fft.fftfreq,
    "fft_rfftfreq": torch.fft.rfftfreq,
    "unfold": Tensor.unfold,
    "pad_sequence": rnn.pad_sequence,
    "_pack_padded_sequence": pack_sorted,
}
"""Operators that are called as a model's Python would, since substitutes and lists of dynamic length know only that.

Each function takes the same arguments as its operator.
"""


def function_for(node: Any, site: Site, args: Sequence[Any]) -> _Function:
    """Return the function to call with the values of a node's inputs."""
    namespace, name = node.kind().split("::")
    if namespace not in ("aten", "prim"):
        return _torch_operator(node)
    if name in _BUILTINS:
        return builtin_functions.symbolic(site, _BUILTINS[name])  # type: ignore[no-any-return]
    if name in _ON_ANYTHING:
        return _ON_ANYTHING[name]
    if name in ("__getitem__", "TupleIndex"):
        return lambda items, index: builtin_functions.indexable(site, items)[index]
    if name in ("unbind", "split") and isinstance(args[0], Tensor):
        split = builtin_functions.symbolic(site, getattr(torch, name))
        return lambda *given: list(parts) if isinstance(parts := split(*given), tuple) else parts
    if name in ("eq", "ne") and all(isinstance(one, list) for one in args) and any(map(is_from_data, chain(*args))):
        return _lists_equal if name == "eq" else lambda *lists: negation(_lists_equal(*lists))
    if name in _ON_PYTHON_VALUES and not any(isinstance(one, Tensor) for one in args):
        function = _ON_PYTHON_VALUES[name]
        function = builtin_functions.symbolic(site, function) if function.__module__ == "math" else function
        gives_float = node.outputsSize() == 1 and node.output().type().kind() == "FloatType"
        return (lambda *given: torch.sym_float(function(*given))) if gives_float else function
    return _torch_operator(node)


def layer_function(qualified_name: str) -> _Function | None:
    """Return the Python function of `torch.nn` that was scripted under some name, if that is what it is."""
    *package, name = (part for part in qualified_name.split(".")[1:] if not part.startswith("___torch_mangle"))
    function = getattr(_LIBRARIES.get(".".join(package)), name, None)
    if not inspect.isfunction(function):
        return None
    names = list(inspect.signature(function).parameters)
    return lambda *args: function(
        *(_dtype(one) if at == "dtype" else one for at, one in zip(names, args, strict=False))
    )


class Sizes:
    """Follows the sizes that `torch.jit.trace` has put into tensors, so that they come out again as what they are.

    A number that is simply read from a tensor counts as data, of which nothing is known.
    """

    def __init__(self) -> None:
        self._held: dict[int, tuple[Tensor, Any]] = {}

    def note_constant(self, value: Any) -> None:
        if isinstance(value, Tensor):
            with disable_current_modes(), DisableTorchFunction():
                if not value.ndim and value.dtype == torch.int64:
                    self._held[id(value)] = value, int(value)

    def note_call(self, kind: str, args: Sequence[Any], result: Any) -> None:
        name, numbers = kind.partition("::")[2], list(map(self.number, args))
        if name.endswith("_") and args and isinstance(args[0], Tensor) and args[0].dtype == torch.int64:
            written = storage_id(args[0])
            self._held = {key: one for key, one in self._held.items() if storage_id(one[0]) != written}
        compute = _ON_SIZES.get(name.removesuffix("_"))
        is_known = compute and all(isinstance(one, int | torch.SymInt | str | None) for one in numbers)
        if compute and is_known and isinstance(result, Tensor) and result.dtype == torch.int64:
            self._held[id(result)] = result, compute(*numbers)

    def number(self, value: Any) -> Any:
        """Return the size that a tensor holds, and any other value as it is."""
        return self._held.get(id(value), (None, value))[1]


def dtype_code(dtype: torch.dtype) -> int:
    """Return the number by which TorchScript knows a dtype."""
    with disable_current_modes(), DisableTorchFunction():
        return int(torch.ops.prim.dtype(torch.empty(0, dtype=dtype)))


def _dtype(code: int | None) -> torch.dtype | None:
    with disable_current_modes(), DisableTorchFunction():
        return None if code is None else torch.ops.aten.empty([0], dtype=code).dtype


def _rounded_quotient(left: Any, right: Any, mode: str | None) -> Any:
    if mode == "floor" or (left >= 0 and right > 0):
        return left // right
    return torch.sym_int(left / right)


def _torch_operator(node: Any) -> _Function:
    if node.kind() == "prim::NumToTensor":
        return lambda number: torch.scalar_tensor(number, dtype=number_dtype(number))
    if node.schema() == "(no schema)" or node.kind() == "aten::_pad_packed_sequence":
        raise NotImplementedError(
            f"it is TorchScript that uses {node.kind()}, which cannot be followed. Call the Python module or function "
            "that it was made from, as in `self.block = Block()` for `self.block = torch.jit.script(Block())`"
        )
    return _operator(node.schema())


@cache
def _operator(declaration: str) -> _Function:
    schema = torch.parse_schema(declaration)
    namespace, name = schema.name.split("::")
    packet = getattr(getattr(torch.ops, namespace), name)
    op = getattr(packet, schema.overload_name or "default")
    function = packet if has_substitute(packet) else _PUBLIC.get(name) if namespace == "aten" else None
    return partial(_call, op, function)


def _call(op: Any, function: _Function | None, *values: Any) -> Any:
    parameters = schema_of(op).arguments
    args, kwargs = list(values[len(parameters) :]), {}
    for position, (parameter, value) in enumerate(zip(parameters, values, strict=False)):
        if function and parameter.name == "dtype":
            value = _dtype(value)
        if not parameter.kwarg_only:
            args.insert(position, value)
        elif not function or (value is not None and parameter.name != "layout"):
            kwargs[parameter.name] = value
    result = (function or op)(*args, **kwargs)
    # A write to a weight gives back its fake twin, which the graph may then assign to the weight's attribute.
    is_in_place = schema_of(op).name.endswith("_") and schema_of(op).is_mutable and isinstance(result, Tensor)
    return args[0] if is_in_place else result
