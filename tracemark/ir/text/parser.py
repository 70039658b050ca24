"""Parses the text that the printer writes. Types are inferred, and an op with no origin gets its own line as one."""

import ast
import math
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple
from types import UnionType
from typing import Any

import torch

from tracemark.debuginfo.locations import Origin, Position, SourceLocation
from tracemark.errors import IRError
from tracemark.ir import dims
from tracemark.ir.builder import Builder
from tracemark.ir.constants import Constant, Stored
from tracemark.ir.graph import Graph
from tracemark.ir.module import EntryPoint, Module, Output
from tracemark.ir.types import TensorType, check, dtype_name
from tracemark.ir.verifier import verify
from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Condition, Route, Signature, SizeRange, Step, TensorSpec
from tracemark.support.limits import LARGEST_TEXT, MOST_TERMS, check_count, check_size

_FILE_NAME = "<ir>"
_DTYPES = {dtype_name(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_NUMBERS = {"inf": math.inf, "nan": math.nan}


def parse_module(text: str, weights: Mapping[str, Constant | torch.Tensor] | None = None) -> Module:
    """Parse and verify a module. `weights` supplies the constants that the text names by label."""
    try:
        check_size("it", len(text), LARGEST_TEXT)
        tree = ast.parse(textwrap.dedent(text.removeprefix("\ufeff").replace("\r\n", "\n")))
    except SyntaxError as error:
        raise IRError(f"line {error.lineno or 1}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise IRError(f"the text is not IR: {str(error) or 'it is nested too deeply'}") from None
    module = _Parser(weights or {}).parse(tree)
    check(bool(module.entry_points), "the text has no entry point")
    verify(module)
    return module


class _Parser:
    def __init__(self, weights: Mapping[str, Constant | torch.Tensor]) -> None:
        self.weights = weights
        self.module = Module()
        self.places: dict[str, Any] = {}  # notes, origins and frames
        self.sizes: dict[str, dims.Dim] = {}
        self.functions: dict[str, Callable[..., Any]] = {
            "frame": _typed(SourceLocation, str, int, int, int, int, str),
            "origin": _typed(_origin, str, str, str, str, tuple, str),
            "state": _typed(self.module.states.__setitem__, str, Constant),
            "tensor": lambda type, data: Stored(torch.tensor(data, dtype=type.dtype).reshape(type.shape)),
            "weight": self.weight,
            "complex": complex,
            "named": str,
            "size": _typed(dims.Symbol, str, int | float, int | float, int | None),
            "condition": _typed(Condition, str, str),
            "min": dims.minimum,
            "max": dims.maximum,
            **_route_functions(self.module.routes),
        }

    def parse(self, tree: ast.Module) -> Module:
        # Origins and frames are printed last, each before those it refers to.
        for statement in reversed(tree.body):
            if isinstance(statement, ast.Assign):
                with _at(statement):
                    self.places[ast.unparse(statement.targets[0])] = _shallow(self.literal(statement.value))
        for statement in tree.body:
            with _at(statement):
                if isinstance(statement, ast.FunctionDef):
                    entry = self.entry_point(statement)
                    self.module.entry_points[entry.name] = entry
                elif isinstance(statement, ast.Expr):
                    self.literal(statement.value)
                else:
                    check(isinstance(statement, ast.Assign), "expected an entry point, a route, a state or an origin")
        return self.module

    def weight(self, type: TensorType, label: str) -> Constant:
        check(label in self.weights, f"no data was given for the weight {label!r}")
        data = self.weights[label]
        constant = data if isinstance(data, Constant) else Stored(data, label)
        check(constant.type == type, f"the weight {label!r} is {constant.type}, not {type}")
        return constant

    def literal(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return tuple(map(self.literal, items))
            case ast.Name(id=name):
                return _find(name, self.sizes, self.places, _DTYPES, _NUMBERS)
            case ast.Subscript(value=ast.Name(id=dtype), slice=shape):
                sizes = self.literal(shape)
                return TensorType(_find(dtype, _DTYPES), sizes if isinstance(sizes, tuple) else (sizes,))
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                return _find(name, self.functions)(*map(self.literal, arguments))
        _check_expansion(node)
        names = {name: _find(name, self.sizes, _NUMBERS) for name in size_expressions.names_in(node)}
        return size_expressions.formula(node, {"min": dims.minimum, "max": dims.maximum})(names)

    def entry_point(self, function: ast.FunctionDef) -> EntryPoint:
        self.sizes = {}
        facts = [self.literal(decorator) for decorator in function.decorator_list]
        self.sizes = {fact.name: fact.dim for fact in facts if isinstance(fact, dims.Symbol)}
        scope: dict[str, Any] = {}
        graph, returned = self.graph(function, scope, name_arguments=True)
        if not isinstance(returned, ast.Dict):
            raise IRError("an entry point returns a dict of named outputs")
        outputs, results = [], []
        for key, node in zip(returned.keys, returned.values, strict=True):
            node, origins, _ = self.annotated(node, "output")
            updates = None
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "updates":
                updates, node = self.literal(node.args[0]), node.args[1]
            outputs.append(_typed(Output, str, Origin, str | None)(self.literal(key or node), origins[0], updates))
            results.append(_find(ast.unparse(node), scope))
        graph.set_results(results)
        name = next((fact for fact in facts if isinstance(fact, str)), function.name)
        return EntryPoint(name, graph, outputs, [fact for fact in facts if isinstance(fact, Condition)])

    def graph(self, function: ast.FunctionDef, scope: dict[str, Any], name_arguments: bool) -> tuple[Graph, ast.expr]:
        graph = Graph()
        for argument in function.args.args:
            declared = self.literal(argument.annotation) if argument.annotation else None
            type, name = declared if isinstance(declared, tuple) else (declared, argument.arg)
            check(isinstance(type, TensorType), f"the argument {argument.arg} has no type")
            scope[argument.arg] = graph.add_argument(type, name if name_arguments else "")
        *statements, last = function.body
        for statement in statements:
            with _at(statement):
                self.statement(statement, graph, scope)
        if not isinstance(last, ast.Return) or last.value is None:
            raise IRError(f"{function.name} does not end by returning its results")
        return graph, last.value

    def statement(self, statement: ast.stmt, graph: Graph, scope: dict[str, Any]) -> None:
        match statement:
            case ast.FunctionDef():
                inner = dict(scope)
                region, returned = self.graph(statement, inner, name_arguments=False)
                region.set_results(_find(name, inner) for name in _names(returned))
                scope[statement.name] = region
            case ast.Assign(targets=[targets], value=call):
                self.op(_names(targets), call, graph, scope)
            case ast.Expr(value=call):
                self.op([], call, graph, scope)
            case _:
                raise IRError("expected an op or a region")

    def op(self, targets: list[str], node: ast.expr, graph: Graph, scope: dict[str, Any]) -> None:
        call, origins, remarks = self.annotated(node, targets[0] if targets else "effect")
        if not isinstance(call, ast.Call):
            raise IRError("expected a call of an op")
        keywords = {str(keyword.arg): keyword.value for keyword in call.keywords}
        regions = [_find(name, scope) for name in _names(keywords.pop("regions", ast.List([])))]
        operands = [
            _find(one.id, scope, _NUMBERS) if isinstance(one, ast.Name) else self.literal(one) for one in call.args
        ]
        attributes = {name: self.literal(value) for name, value in keywords.items()}
        op = Builder(graph, origins).build(ast.unparse(call.func), *operands, regions=regions, **attributes)
        op.passes = tuple(remark for remark in remarks if isinstance(remark, str))
        op.notes = tuple((key, text) for notes in remarks if not isinstance(notes, str) for key, text in notes)
        check(len(targets) == len(op.results), f"{op.kind} has {len(op.results)} results")
        scope.update(zip(targets, op.results, strict=True))

    def annotated(self, node: ast.expr, name: str) -> tuple[ast.expr, tuple[Origin, ...], tuple[Any, ...]]:
        """Split `expression @ [origins..., passes..., notes]`."""
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            notes = self.literal(node.right)
            origins = tuple(note for note in notes if isinstance(note, Origin))
            return node.left, origins, tuple(note for note in notes if not isinstance(note, Origin))
        return node, (Origin("ir", name, "", "", (SourceLocation(_FILE_NAME, node.lineno),), Position.LINE),), ()


@contextmanager
def _at(node: ast.stmt | ast.expr) -> Iterator[None]:
    """Report any error as one at this line. Ops trust their operands and attributes, so a wrong one raises anything."""
    try:
        yield
    except Exception as error:
        message = str(error)
        raise IRError(message if message.startswith("line ") else f"line {node.lineno}: {message}") from None


def _typed(function: Callable[..., Any], *kinds: type | UnionType) -> Callable[..., Any]:
    """Wrap a function to check its arguments' types, for a record that takes any values and fails only when used."""

    def call(*arguments: Any) -> Any:
        for place, (argument, kind) in enumerate(zip(arguments, kinds, strict=False), 1):
            check(isinstance(argument, kind), f"argument {place} cannot be of type {type(argument).__name__}")
        return function(*arguments)

    return call


def _shallow(place: Any) -> Any:
    """Check that a named value is a frame, an origin or notes. Lists of named lists could double at each line."""
    pairs = place if isinstance(place, tuple) else ()
    are_notes = all(isinstance(pair, tuple) and list(map(type, pair)) == [str, str] for pair in pairs)
    check(are_notes, "only a frame, an origin or notes can be named")
    return place


def _check_expansion(size: ast.AST) -> int:
    """Count the terms that a size can have once it is multiplied out, and refuse one that has too many."""
    operands = [_check_expansion(one) for one in ast.iter_child_nodes(size) if isinstance(one, ast.expr)]
    is_product = isinstance(size, ast.BinOp) and isinstance(size.op, ast.Mult)
    terms = operands[0] * operands[1] if is_product else sum(operands) or 1
    check_count("terms", terms, MOST_TERMS)
    return terms


class _Input(TensorSpec):
    """An input of a route, as a class of its own so that the parser can tell it from an output."""


def _route_functions(routes: dict[str, Route]) -> dict[str, Callable[..., Any]]:
    """Return the functions that the text of a route calls. Calling `route` adds one to `routes`."""

    def route(name: str, *facts: Any) -> None:
        kinds: tuple[Any, ...] = _Input, TensorSpec, SizeRange, Condition, Step
        check(all(type(fact) in kinds for fact in facts), "a route has inputs, sizes, conditions, steps and outputs")
        inputs, outputs, sizes, conditions, steps = (tuple(one for one in facts if type(one) is kind) for kind in kinds)
        inputs = tuple(TensorSpec(*astuple(spec)) for spec in inputs)
        routes[name] = Route(Signature(name, inputs, outputs, sizes, conditions), steps)

    return {"route": route, "takes": _Input, "size_range": SizeRange, "step": Step, "gives": TensorSpec}


def _origin(op: str, node: str, path: str, owner: str, stack: tuple[Any, ...], position: str) -> Origin:
    check(all(isinstance(frame, SourceLocation) for frame in stack), "a call stack is a list of frames")
    return Origin(op, node, path, owner, stack, Position(position))


def _names(node: ast.expr) -> list[str]:
    return [ast.unparse(item) for item in (node.elts if isinstance(node, ast.List | ast.Tuple) else [node])]


def _find(name: str, *tables: Mapping[str, Any]) -> Any:
    for table in tables:
        if name in table:
            return table[name]
    raise IRError(f"{name!r} is not defined")
