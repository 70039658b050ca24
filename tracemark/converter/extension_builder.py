"""What a lowering that is registered with `builder=True` is given.

The public members here are promised. They stand in front of the IR, which is not.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.utils._pytree import tree_map_only

from tracemark import ir
from tracemark.converter.lowering import Lowering, LoweringBuilder

Size: TypeAlias = ir.Dim
"""An int, or a dynamic size, of which only `+`, `-`, `*`, `//` and `%` are promised."""


@dataclass(frozen=True, slots=True)
class Type:
    dtype: torch.dtype
    shape: tuple[Size, ...]

    def with_shape(self, shape: Iterable[Size]) -> "Type":
        return Type(self.dtype, tuple(shape))

    def with_dtype(self, dtype: torch.dtype) -> "Type":
        return Type(dtype, self.shape)


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor of the program that is being built."""

    _value: ir.Value

    @property
    def dtype(self) -> torch.dtype:
        return self._value.dtype

    @property
    def shape(self) -> tuple[Size, ...]:
        return self._value.shape

    @property
    def rank(self) -> int:
        return self._value.rank

    @property
    def type(self) -> Type:
        return Type(self.dtype, self.shape)


Operand: TypeAlias = Value | Size | float


def _unary(kind: str) -> Callable[["Builder", Value], Value]:
    def method(self: "Builder", x: Value, /) -> Value:
        return self._build(kind, x)

    return method


def _binary(kind: str) -> Callable[["Builder", Operand, Operand], Value]:
    def method(self: "Builder", x: Operand, y: Operand, /) -> Value:
        return self._build(kind, x, y)

    return method


def _reduction(kind: str) -> Callable[..., Value]:
    def method(self: "Builder", x: Value, /, axes: Iterable[int]) -> Value:
        return self._build(kind, x, axes=tuple(axes))

    return method


@dataclass(frozen=True, slots=True)
class Builder:
    """Operands share a dtype, and a number or a size takes that of the tensor beside it."""

    _builder: LoweringBuilder

    neg, abs, exp, log, sqrt, sin, cos = map(_unary, ("neg", "abs", "exp", "log", "sqrt", "sin", "cos"))
    tanh, erf, sigmoid, relu = map(_unary, ("tanh", "erf", "sigmoid", "relu"))
    add, sub, mul, div, pow, matmul = map(_binary, ("add", "sub", "mul", "div", "pow", "matmul"))
    minimum, maximum, less, less_equal, equal = map(_binary, ("minimum", "maximum", "less", "less_equal", "equal"))
    reduce_sum, reduce_mean = map(_reduction, ("reduce_sum", "reduce_mean"))
    reduce_max, reduce_min = map(_reduction, ("reduce_max", "reduce_min"))

    def where(self, condition: Value, x: Operand, y: Operand, /) -> Value:
        return self._build("where", condition, x, y)

    def softmax(self, x: Value, /, axis: int) -> Value:
        return self._build("softmax", x, axis=axis)

    def cast(self, x: Value, /, dtype: torch.dtype) -> Value:
        return self._build("cast", x, dtype)

    def reshape(self, x: Value, /, shape: Iterable[Size]) -> Value:
        return self._build("reshape", x, shape)

    def expand(self, x: Value, /, shape: Iterable[Size]) -> Value:
        return self._build("expand", x, shape)

    def transpose(self, x: Value, /, perm: Iterable[int]) -> Value:
        return self._build("transpose", x, perm)

    def concat(self, parts: Iterable[Value], /, axis: int) -> Value:
        return self._build("concat", list(parts), axis)

    def constant(self, tensor: torch.Tensor, /) -> Value:
        return self._build("constant", tensor)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An overload under `torch.ops`, or a function written with torch."""
        return _wrapped(self._builder.call(function, *_unwrapped(args), **_unwrapped(kwargs)))

    def onnx_node(
        self,
        op_type: str,
        /,
        *operands: Value,
        domain: str,
        results: Sequence[Type],
        version: int = 1,
        **attributes: Any,
    ) -> Any:
        """A node of a custom ONNX domain. It gives a value for one type in `results`, and a tuple for several."""
        types = [ir.TensorType(one.dtype, one.shape) for one in results]
        settings = list(attributes.items())
        return self._build(
            "onnx_node", *operands, op_type=op_type, domain=domain, version=version, types=types, settings=settings
        )

    def _build(self, method: str, *args: Any, **attributes: Any) -> Value:
        built: Value = _wrapped(getattr(self._builder, method)(*_unwrapped(args), **attributes))
        return built


def with_builder(function: Callable[..., Any]) -> Lowering:
    return lambda b, *args, **kwargs: _unwrapped(function(Builder(b), *_wrapped(args), **_wrapped(kwargs)))


def _wrapped(tree: Any) -> Any:
    return tree_map_only(ir.Value, Value, tree)


def _unwrapped(tree: Any) -> Any:
    return tree_map_only(Value, lambda one: one._value, tree)
