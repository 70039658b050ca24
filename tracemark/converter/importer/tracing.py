"""Traces one call of a torch function on fake tensors, in a shape environment of its own."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import sympy
import torch
from torch.fx import GraphModule

from tracemark.converter.fx.schemas import is_composite
from tracemark.converter.fx.torch_private import (
    TRACING,
    ConstantSource,
    DimDynamic,
    DisableTorchFunction,
    FakeTensorMode,
    OpOverload,
    ShapeEnv,
    TreeSpec,
    decomposition_table,
    enable_python_dispatcher,
    make_fx,
    tree_flatten,
    tree_unflatten,
)
from tracemark.converter.importer.promotion import RuntimeNumber
from tracemark.converter.shapes.input_sizes import TRACING_LOWER_BOUND, DimReader
from tracemark.ir import Dim, Symbol, SymDim, TensorType, Value, dims
from tracemark.ir.refusals import Unsupported, error_summary
from tracemark.signatures import size_expressions

_SYMBOLIC_FUNCTIONS = {"min": torch.sym_min, "max": torch.sym_max}


@dataclass(frozen=True, slots=True)
class Trace:
    """The FX graph of one traced call, with the structure of its results."""

    module: GraphModule
    results: TreeSpec
    guards: tuple[tuple[Dim, str, Dim], ...]
    """What the function assumed about sizes: two dimensions with "<=", "==" or "!=" between them."""


@dataclass(frozen=True, slots=True)
class _Literal:
    """An argument that the trace bakes in. Its spelling tells 1 from 1.0, and 0.0 from -0.0."""

    spelling: str
    value: Hashable


def trace_call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Trace, list[Any]]:
    """Trace a call, and return the trace with the arguments that its placeholders stand for."""
    leaves, spec = tree_flatten((tuple(args), dict(kwargs)))
    described = tuple(map(_describe, leaves))
    inputs = [leaf for leaf, kind in zip(leaves, described, strict=True) if not isinstance(kind, _Literal)]
    return _trace(function, spec, described, torch.get_default_dtype()), inputs


def trace_decomposition(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Trace, list[Any]] | None:
    """Trace torch's own decomposition of the operator, one level deep, if it has one."""
    if is_composite(op):
        try:
            return trace_call(_composite_body(op), args, kwargs)
        except Unsupported:
            # A body written in C++ often fixes sizes that its twin in Python leaves symbolic.
            if op not in decomposition_table:
                raise
    return trace_call(decomposition_table[op], args, kwargs) if op in decomposition_table else None


@cache
def _composite_body(op: OpOverload) -> Callable[..., Any]:
    def body(*args: Any, **kwargs: Any) -> Any:
        # Otherwise the tracer records this as a call of the operator itself.
        with DisableTorchFunction():
            return op.decompose(*args, **kwargs)

    return body


def _describe(leaf: Any) -> Hashable:
    if isinstance(leaf, Value):
        return leaf.type
    if isinstance(leaf, RuntimeNumber):
        return (leaf.value.dtype,)
    return leaf if isinstance(leaf, SymDim) else _Literal(repr(leaf), leaf)


@lru_cache(maxsize=4096)
def _trace(
    function: Callable[..., Any], spec: TreeSpec, leaves: tuple[Hashable, ...], default_dtype: torch.dtype
) -> Trace:
    """Trace a function and cache the result. `default_dtype` is passed only so that changing it gives a new trace."""
    fakes = _Fakes()
    result_specs: list[TreeSpec] = []

    def call(*inputs: Any) -> list[Any]:
        given = iter(inputs)
        arguments = [leaf.value if isinstance(leaf, _Literal) else next(given) for leaf in leaves]
        args, kwargs = tree_unflatten(arguments, spec)
        results, result_spec = tree_flatten(function(*args, **kwargs))
        result_specs.append(result_spec)
        return results

    try:
        with TRACING, fakes.mode, torch.no_grad(), enable_python_dispatcher():
            inputs = [fakes.make(leaf) for leaf in leaves if not isinstance(leaf, _Literal)]
            fakes.shape_env.pending_fresh_unbacked_symbols.clear()
            known_guards = len(fakes.shape_env.guards)
            module = make_fx(call, pre_dispatch=True)(*inputs)
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(f"its decomposition cannot be traced ({error_summary(error)})") from error
    reader, assumed = DimReader(fakes.dims), fakes.shape_env.guards[known_guards:]
    return Trace(module, result_specs[0], tuple(one for guard in assumed for one in _relations(guard.expr, reader)))


class _Fakes:
    def __init__(self) -> None:
        self.shape_env = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.shape_env, allow_non_fake_inputs=True)
        self.dims: dict[sympy.Expr, Dim] = {}
        self._sizes: dict[str, torch.SymInt] = {}

    def make(self, leaf: Hashable) -> Any:
        if isinstance(leaf, TensorType):
            return torch.empty([self._size(dim) for dim in leaf.shape], dtype=leaf.dtype, device="cpu")
        if isinstance(leaf, SymDim):
            return self._size(leaf)
        if leaf == (torch.bool,):
            return self.shape_env.create_unbacked_symbool()
        return self.shape_env.create_unbacked_symfloat()

    def _size(self, dim: Dim) -> Any:
        for symbol in sorted(dims.symbols(dim), key=str):
            if symbol.name not in self._sizes:
                self._sizes[symbol.name] = self._symbol(symbol)
                self.dims[self._sizes[symbol.name].node._expr] = symbol.dim
        return size_expressions.formula(size_expressions.parse(str(dim)), _SYMBOLIC_FUNCTIONS)(self._sizes)

    def _symbol(self, symbol: Symbol) -> Any:
        if symbol.example is None or symbol.example < TRACING_LOWER_BOUND:
            size = self.shape_env.create_unbacked_symint()
            if symbol.lower >= 0:
                torch._check(size >= int(symbol.lower))
            return size
        created = self.shape_env.create_symbol(symbol.example, ConstantSource(symbol.name), DimDynamic.DYNAMIC)
        return self.shape_env.create_symintnode(created, hint=symbol.example)


def _relations(guard: sympy.Basic, reader: DimReader) -> list[tuple[Dim, str, Dim]]:
    if isinstance(guard, sympy.And):
        return [relation for part in guard.args for relation in _relations(part, reader)]
    sides = [reader.expression(side) for side in guard.args] if guard.is_Relational else [None, None]
    left, right = sides
    if left is None or right is None:
        raise Unsupported(f"its decomposition holds only for some values of a dynamic size ({guard})")
    match guard.rel_op:
        case "!=":
            # Tracing rules out sizes of 0 and 1 to reason about strides, which the IR does not have.
            return [] if right in (0, 1) and dims.grows_with_its_sizes(left) else [(left, "!=", right)]
        case "==" if dims.solve(left - right):
            raise Unsupported("its decomposition would fix a dynamic size at the example's; export that axis as static")
        case "==" | "<=":
            return [(left, guard.rel_op, right)]
        case "<":
            return [(left + 1, "<=", right)]
    return [(right + (guard.rel_op == ">"), "<=", left)]
