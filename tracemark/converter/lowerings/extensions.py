"""The lowerings that users register, written with torch or with a builder.

`Builder`, `Value`, `Type` and `DynamicSize` are public. They wrap the IR, so that it can change without breaking users.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from types import FrameType
from typing import Any, TypeAlias

import sympy
import torch

from tracemark import ir
from tracemark.converter.capture.size_questions import Question, recording_questions
from tracemark.converter.capture.source_files import is_machinery, portable_name
from tracemark.converter.fx import schemas
from tracemark.converter.fx.torch_private import (
    CustomOpDef,
    OpOverload,
    OpOverloadPacket,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from tracemark.converter.importer.lowering import Lowering, LoweringBuilder
from tracemark.debuginfo.locations import SourceLocation
from tracemark.errors import UsageError
from tracemark.ir.attributes import symbols_in
from tracemark.ir.constants import scalar_constant
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import dtype_name


def user_lowerings(op: object, function: Callable[..., Any], takes_builder: bool) -> dict[object, Lowering]:
    """Return table entries for a user's lowering, one for each overload, so that they outrank any built-in one."""
    if isinstance(op, CustomOpDef):
        op = op._opoverload
    if not isinstance(op, OpOverload | OpOverloadPacket):
        raise UsageError(f"expected an operator such as torch.ops.aten.erf or a torch.library.custom_op, not {op!r}")
    if not callable(function):
        raise UsageError(f"a lowering is a function, not {type(function).__name__}")
    overloads = [op] if isinstance(op, OpOverload) else [getattr(op, name) for name in op.overloads()]
    return {one: _with_builder(function) if takes_builder else partial(_with_torch, one, function) for one in overloads}


def _arithmetic(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., "Size"], Callable[..., "Size"]]:
    """Return the method of `DynamicSize` for a binary operator, and its reflected form."""

    def apply(left: "Size", right: "Size") -> "Size":
        result: Size = _wrapped(function(_unwrapped(left), _unwrapped(right)))
        return result

    return apply, lambda right, left: apply(left, right)


@dataclass(frozen=True, slots=True, eq=False)
class DynamicSize:
    """The size of an axis that is known only at run time.

    It supports `+`, `-`, `*`, `//` and `%` with ints and other sizes. Comparing it with `==` or `!=` makes the
    conversion fail unless the answer is the same for all inputs.
    """

    _dim: ir.SymDim

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)

    def __eq__(self, other: object) -> bool:
        if not isinstance(theirs := _unwrapped(other), int | ir.SymDim):
            return NotImplemented
        if self._dim != theirs and not ir.dims.differ(self._dim, theirs):
            raise Unsupported(f"its lowering asks whether {self} is {other}, which is known only at run time")
        return self._dim == theirs

    def __bool__(self) -> bool:
        """Return whether the size is not 0. The conversion fails if that depends on the inputs."""
        return self != 0

    def __hash__(self) -> int:
        return hash(self._dim)

    def __repr__(self) -> str:
        return str(self._dim)


Size: TypeAlias = int | DynamicSize


@dataclass(frozen=True, slots=True)
class Type:
    """The dtype and shape of a tensor, as `Value.type` gives them and `Builder.onnx_node` takes them."""

    dtype: torch.dtype
    """The dtype of the elements."""
    shape: tuple[Size, ...]
    """The size of each axis, as an `int` or a `DynamicSize`."""

    def with_shape(self, shape: Iterable[Size]) -> "Type":
        """Return a type with the same dtype and this shape."""
        return Type(self.dtype, tuple(shape))

    def with_dtype(self, dtype: torch.dtype) -> "Type":
        """Return a type with the same shape and this dtype."""
        return Type(dtype, self.shape)


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor of the program that is being built. It holds no data, and cannot be written to."""

    _value: ir.Value

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the elements."""
        return self._value.dtype

    @property
    def shape(self) -> tuple[Size, ...]:
        """The size of each axis, as an `int` or a `DynamicSize`."""
        return tuple(map(_wrapped, self._value.shape))

    @property
    def rank(self) -> int:
        """The number of axes."""
        return self._value.rank

    @property
    def type(self) -> Type:
        """The dtype and the shape together."""
        return Type(self.dtype, self.shape)


Operand: TypeAlias = Value | Size | float


def _unary(kind: str) -> Callable[["Builder", Value], Value]:
    def method(self: "Builder", x: Value, /) -> Value:
        return self._build(kind, x)

    return method


def _binary(kind: str) -> Callable[["Builder", Operand, Operand], Value]:
    def method(self: "Builder", x: Operand, y: Operand, /) -> Value:
        _check_numbers(x, y)
        return self._build(kind, x, y)

    return method


def _reduction(kind: str) -> Callable[..., Value]:
    def method(self: "Builder", x: Value, /, axes: Iterable[int]) -> Value:
        return self._build(kind, x, axes=tuple(axes))

    return method


@dataclass(frozen=True, slots=True)
class Builder:
    """The first argument of a lowering registered with `builder=True`. Its methods add operations to the program.

    The tensors of one operation must share a dtype. A number or a size takes the dtype of the tensor beside it, and a
    number which that dtype cannot hold, such as 2.5 beside integers, makes the conversion fail.

    `neg`, `abs`, `exp`, `log`, `sqrt`, `sin`, `cos`, `tanh`, `erf`, `sigmoid` and `relu` take one `Value`. `add`,
    `sub`, `mul`, `div`, `pow`, `minimum`, `maximum`, `less`, `less_equal`, `equal` and `matmul` take two operands,
    which broadcast. `reduce_sum`, `reduce_mean`, `reduce_max` and `reduce_min` take a `Value` and `axes`, which count
    from 0 and stay in the result with size 1.
    """

    _builder: LoweringBuilder
    _unbound_sizes: list[ir.SymDim] = field(default_factory=list)

    neg, abs, exp, log, sqrt, sin, cos = map(_unary, ("neg", "abs", "exp", "log", "sqrt", "sin", "cos"))
    tanh, erf, sigmoid, relu = map(_unary, ("tanh", "erf", "sigmoid", "relu"))
    add, sub, mul, div, pow, matmul = map(_binary, ("add", "sub", "mul", "div", "pow", "matmul"))
    minimum, maximum, less, less_equal, equal = map(_binary, ("minimum", "maximum", "less", "less_equal", "equal"))
    reduce_sum, reduce_mean = map(_reduction, ("reduce_sum", "reduce_mean"))
    reduce_max, reduce_min = map(_reduction, ("reduce_max", "reduce_min"))

    def where(self, condition: Value, x: Operand, y: Operand, /) -> Value:
        """Return `x` where `condition` is true, and `y` elsewhere. The three broadcast together."""
        _check_numbers(x, y)
        return self._build("where", condition, x, y)

    def softmax(self, x: Value, /, axis: int) -> Value:
        """Return the softmax of `x` along `axis`, which counts from 0."""
        return self._build("softmax", x, axis=axis)

    def cast(self, x: Value, /, dtype: torch.dtype) -> Value:
        """Return `x` converted to `dtype`."""
        return self._build("cast", x, dtype)

    def reshape(self, x: Value, /, shape: Iterable[Size]) -> Value:
        """Return the elements of `x` in another shape. Give every size, since none is inferred from -1."""
        return self._build("reshape", x, tuple(shape))

    def expand(self, x: Value, /, shape: Iterable[Size]) -> Value:
        """Return `x` broadcast to `shape`."""
        return self._build("expand", x, tuple(shape))

    def transpose(self, x: Value, /, perm: Iterable[int]) -> Value:
        """Return `x` with its axes in the order that `perm` lists, as `torch.permute` does."""
        return self._build("transpose", x, perm)

    def concat(self, parts: Iterable[Value], /, axis: int) -> Value:
        """Return the tensors in `parts` joined along `axis`."""
        return self._build("concat", list(parts), axis)

    def constant(self, tensor: torch.Tensor, /) -> Value:
        """Return a `Value` that holds the data of a `torch.Tensor`, which is stored in the program."""
        return self._build("constant", tensor)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call an overload such as `torch.ops.aten.erf.default`, or a function written with torch.

        Pass a `Value` wherever `function` takes a tensor. Each tensor that it returns comes back as a `Value`. An
        overload that writes in place makes the conversion fail.
        """
        if not isinstance(function, OpOverload):
            return _wrapped(_call_users_function(self._builder, function, _unwrapped(args), _unwrapped(kwargs)))
        if schema_of(function).is_mutable:
            raise Unsupported(f"its lowering calls {function}, but a builder's values cannot be written to")
        return _wrapped(self._builder.call(function, *_unwrapped(args), **_unwrapped(kwargs)))

    def new_size(self) -> DynamicSize:
        """Return a size that depends on data. The first `onnx_node` that has it in its `results` gives it its value."""
        self._unbound_sizes.append(self._builder.new_size())
        return DynamicSize(self._unbound_sizes[-1])

    def onnx_node(
        self,
        op_type: str,
        /,
        *operands: Value | None,
        domain: str = "",
        results: Sequence[Type],
        version: int = 1,
        **attributes: Any,
    ) -> Any:
        """Add one node of type `op_type`, with `operands` as its inputs. A None leaves an optional input out.

        Without a `domain` the node is a standard ONNX operator, and `version` is the least opset that it is right for.
        With one, `version` is that of the domain.

        `results` gives the type of each output, and other keywords become the node's attributes. The method returns a
        `Value` for one output, and a tuple for several. The node is never folded or merged, and whatever runs the saved
        model must have a kernel for it.
        """
        types = [ir.TensorType(one.dtype, _unwrapped(one.shape)) for one in results]
        binds = [size for size in self._unbound_sizes if any(size in one.shape for one in types)]
        self._unbound_sizes[:] = [size for size in self._unbound_sizes if size not in binds]
        return self._build(
            "onnx_node",
            *operands,
            op_type=op_type,
            domain="" if domain == "ai.onnx" else domain,
            version=version,
            types=types,
            settings=list(_unwrapped(attributes).items()),
            omitted=[position for position, operand in enumerate(operands) if operand is None],
            binds=binds,
        )

    def _build(self, method: str, *args: Any, **attributes: Any) -> Value:
        built: Value = _wrapped(getattr(self._builder, method)(*_unwrapped(args), **attributes))
        return built


def _with_builder(function: Callable[..., Any]) -> Lowering:
    def lowering(b: LoweringBuilder, /, *args: Any, **kwargs: Any) -> Any:
        builder = Builder(b)
        results = function(builder, *_wrapped(args), **_wrapped(kwargs))
        if builder._unbound_sizes:
            raise Unsupported("its lowering calls new_size, but no result of an onnx_node has an axis of that size")
        return _unwrapped(results)

    return lowering


def _check_numbers(x: Operand, y: Operand) -> None:
    """Refuse a number that would change on taking the integer or bool dtype of the tensor beside it."""
    for tensor, number in ((x, y), (y, x)):
        if isinstance(tensor, Value) and isinstance(number, int | float):
            is_exact = not (tensor.dtype.is_floating_point or tensor.dtype.is_complex)
            if is_exact and scalar_constant(number, tensor.dtype).uniform_value != number:
                raise Unsupported(
                    f"its lowering puts {number} beside a tensor of {dtype_name(tensor.dtype)}; cast that"
                )


def _wrapped(tree: Any) -> Any:
    return tree_map_only(ir.SymDim, DynamicSize, tree_map_only(ir.Value, Value, tree))


def _unwrapped(tree: Any) -> Any:
    return tree_map_only(DynamicSize, lambda one: one._dim, tree_map_only(Value, lambda one: one._value, tree))


def _with_torch(op: OpOverload, function: Callable[..., Any], b: LoweringBuilder, /, *args: Any, **kwargs: Any) -> Any:
    bound = schemas.bind(op, args, kwargs)
    return _call_users_function(b, function, args, kwargs, [bound[name] for name in schemas.written_parameters(op)])


def _call_users_function(
    b: LoweringBuilder,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    writable: Sequence[Any] = (),
) -> Any:
    """Lower a call of a user's torch function. The model sees its writes to the `writable` arguments, and no others."""
    results, least_sizes = b.call(_InOneImport(function, b.context.identity), *args, **kwargs)
    leaves = tree_leaves((args, kwargs))
    for symbol in dict.fromkeys(symbols_in(tuple(one.type if isinstance(one, ir.Value) else one for one in leaves))):
        if symbol.name in least_sizes:
            b.assume(least_sizes[symbol.name], "<=", symbol.dim)
    for value in leaves:
        if isinstance(value, ir.Value) and value not in tree_leaves(writable):
            b.updates.pop(value, None)
    return results


@dataclass(frozen=True, slots=True)
class _InOneImport:
    """A user's function as a key of the trace cache, valid for one import, since it may read variables that change."""

    function: Callable[..., Any]
    identity: object

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, int]]:
        with recording_questions(_users_line) as questions:
            results = self.function(*args, **kwargs)
        return results, _least_sizes(questions)


def _users_line(frame: FrameType) -> SourceLocation | None:
    name = portable_name(frame.f_code.co_filename)
    return None if is_machinery(name) or name.startswith("torch/") else SourceLocation(name, frame.f_lineno)


def _least_sizes(questions: Sequence[Question]) -> dict[str, int]:
    """Return a lower bound, by name, for each size whose test would go the other way at 0 or 1, which tracing skips."""
    least: dict[str, int] = {}
    for question in questions:
        sides = question.left, question.right
        shape_env = next(side.node.shape_env for side in sides if hasattr(side, "node"))
        left, right = (side.node.expr if hasattr(side, "node") else sympy.sympify(side) for side in sides)
        examples = {symbol: shape_env.backed_var_to_val[symbol] for symbol in left.free_symbols | right.free_symbols}
        for small, symbols in product((0, 1), [*([one] for one in examples), list(examples)]):
            sizes = examples | dict.fromkeys(symbols, sympy.Integer(small))
            try:
                holds = sympy.Rel(left.xreplace(sizes), right.xreplace(sizes), question.relation)
            except ZeroDivisionError:
                holds = False
            for name in (shape_env.var_to_sources[one][0].name for one in symbols if not holds):
                least[name] = max(least.get(name, 0), small + 1)
    return least
