"""Turns the syntax tree of a function into one whose branches and loops are calls, so that a trace can keep them.

The bodies become nested functions, called *blocks*, which share the function's variables. Every expression keeps its
position in the source.

    if x.sum() > 0:                 def block(): nonlocal y; y = f(x)
        y = f(x)             =>     if_(site, truth(x.sum() > 0), block, None)
"""

import ast
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any, TypeVar

from tracemark.converter.capture.call_stacks import BLOCK_MARK
from tracemark.converter.capture.control_flow import builtin_functions, iteration, statements
from tracemark.converter.capture.control_flow.analysis import (
    always_leaves,
    always_raises,
    bound_names,
    called_name,
    collected_lists,
    declared,
    error_name,
    failure_message,
    is_check,
    keeps_sizes,
    may_leave,
    names_read_first,
    own_nodes,
    used_finally,
)
from tracemark.converter.capture.control_flow.statements import Exit, Site
from tracemark.converter.capture.source_files import is_users_file

_Node = TypeVar("_Node", bound=ast.AST)


class NotRewritable(Exception):
    """The function uses something that would behave otherwise inside a block."""


class Transformer(ast.NodeTransformer):
    """Rewrites one function. `constants` has the object for which each marked string in the result stands."""

    def __init__(self, function: ast.FunctionDef, path: str, outer: Iterable[str]) -> None:
        self._function, self._path, self._outer = function, path, used_finally(function).union(outer)
        self._globals = declared(function, ast.Global)
        self._numbers = count()
        self.constants: dict[str, Any] = {}
        self._loop_facts = {
            node: (names_read_first(function, node), collected_lists(function, node))
            for node in own_nodes(function.body)
            if isinstance(node, ast.For | ast.While)
        }

    def body(self) -> list[ast.stmt]:
        """Return the function's new body."""
        function = self._function
        if any(isinstance(one, ast.Yield | ast.YieldFrom | ast.Await) for one in own_nodes(function.body)):
            raise NotRewritable
        own = bound_names(function.body) - self._globals - declared(function, ast.Nonlocal)
        end = ast.copy_location(ast.Return(None), function.body[-1])
        definition, block = self._block([*function.body, end], function)
        ending = ast.Return(self._call(function, statements.result, ast.Call(block, [], [])))
        # Nothing reaches this assignment. It only makes the names variables of the function.
        binding = ast.Assign([ast.Name(name, ast.Store()) for name in sorted(own) or ["_tm_none"]], ast.Constant(None))
        return [_placed(one, function) for one in (definition, ending, binding)]

    def _statements(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        """Rewrite a list of statements, which then return an `Exit` if they leave and None if they do not."""
        result: list[ast.stmt] = []
        for index, node in enumerate(body):
            rest = body[index + 1 :]
            if isinstance(node, ast.If) and rest and not is_check(node):
                # If one side always leaves, the rest belongs to the other, and no flag has to say so.
                if always_leaves(node.body):
                    return result + self._statements([_with(node, orelse=[*node.orelse, *rest])])
                if always_leaves(node.orelse):
                    return result + self._statements([_with(node, body=[*node.body, *rest])])
            if isinstance(node, ast.Return | ast.Break | ast.Continue | ast.Raise):
                return result + self._visited(node)
            if rest and may_leave([node]):
                (first, leaves), (second, goes_on) = self._block([node], node), self._block(rest, node)
                call = self._call(node, statements.then, self._site(_header(node)), ast.Call(leaves, [], []), goes_on)
                return [*result, first, second, _placed(ast.Return(call), node)]
            result += self._visited(node)
        return result

    def _visited(self, node: ast.stmt) -> list[ast.stmt]:
        visited = self.visit(node)
        return [_placed(one, node) for one in (visited if isinstance(visited, list) else [visited])]

    def _block(self, body: Sequence[ast.stmt], at: ast.AST) -> tuple[ast.stmt, ast.expr]:
        """Return the definition of a block, and the expression that names it."""
        names, name = bound_names(body), f"_tm_{next(self._numbers)}"
        groups = (ast.Global, self._globals), (ast.Nonlocal, names - self._globals)
        declarations = [kind(sorted(group)) for kind, group in groups if group]
        definition = ast.FunctionDef(name, _block_arguments(), [*declarations, *self._statements(body), ast.Pass()], [])
        return _placed(definition, at), ast.Name(name, ast.Load())

    def _blocks(self, at: ast.AST, *bodies: Sequence[ast.stmt]) -> tuple[list[ast.stmt], list[ast.expr]]:
        blocks = [self._block(body, at) if body else (None, ast.Constant(None)) for body in bodies]
        return [definition for definition, _ in blocks if definition], [name for _, name in blocks]

    def _statement(self, node: ast.stmt, definitions: list[ast.stmt], call: ast.expr, leaves: bool) -> list[ast.stmt]:
        return [*definitions, ast.Return(call) if leaves else ast.Expr(call)]

    def visit_If(self, node: ast.If) -> Any:
        if is_check(node):
            wanted = not always_raises(node.body)
            test = self._expected(node.test, wanted, (node.orelse if wanted else node.body)[-1])
            return ast.If(test, self._statements(node.body), self._statements(node.orelse))
        leaves, test = may_leave([node]), self._test(node.test, keeps_sizes(node, self._path))
        definitions, blocks = self._blocks(node, node.body, node.orelse)
        call = self._call(node.test, statements.if_, self._site(node.test), test, *blocks)
        return self._statement(node, definitions, call, leaves)

    def visit_For(self, node: ast.For) -> Any:
        leaves, site = may_leave([node]), self._site(node.iter, *self._loop_facts[node])
        assignment = ast.copy_location(ast.Assign([node.target], _block_argument()), node.target)
        iterable = self.visit(node.iter)
        definitions, blocks = self._blocks(node, [assignment, *node.body], node.orelse)
        return self._statement(
            node, definitions, self._call(node.iter, iteration.for_, site, iterable, *blocks), leaves
        )

    def visit_While(self, node: ast.While) -> Any:
        leaves, site = may_leave([node]), self._site(node.test, *self._loop_facts[node])
        definitions, blocks = self._blocks(node, [_Test(node.test)], node.body, node.orelse)
        return self._statement(node, definitions, self._call(node.test, iteration.while_, site, *blocks), leaves)

    def visit__Test(self, node: "_Test") -> Any:
        return ast.Return(self._test(node.value, is_users_file(self._path)))

    def visit_Assert(self, node: ast.Assert) -> Any:
        return ast.Assert(self._expected(node.test, True, node), node.msg)

    def visit_Return(self, node: ast.Return) -> Any:
        value = self.visit(node.value) if node.value else ast.Constant(None)
        return ast.Return(self._call(node, Exit, *map(ast.Constant, (True, False, False)), value))

    def visit_Break(self, node: ast.Break) -> Any:
        return ast.Return(self._constant(Exit(broke=True)))

    def visit_Continue(self, node: ast.Continue) -> Any:
        return ast.Return(self._constant(Exit(continued=True)))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        # A variable of an enclosing function cannot be annotated.
        return self.visit(ast.Assign([node.target], node.value)) if node.value else ast.Pass()

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> Any:
        return ast.Pass()

    visit_Nonlocal = visit_Global

    def visit_With(self, node: ast.With) -> Any:
        return ast.With([self.visit(one) for one in node.items], self._statements(node.body))

    def visit_Try(self, node: ast.Try) -> Any:
        if may_leave(node.finalbody) or (node.orelse and may_leave(node.body)):
            raise NotRewritable
        handlers = [_with(one, body=self._statements(one.body)) for one in node.handlers]
        body, orelse, finalbody = map(self._statements, (node.body, node.orelse, node.finalbody))
        return ast.Try(body, handlers, orelse, finalbody)

    def visit_TryStar(self, node: ast.TryStar) -> Any:
        raise NotRewritable

    def visit_Match(self, node: ast.Match) -> Any:
        return ast.Match(self.visit(node.subject), [_with(one, body=self._statements(one.body)) for one in node.cases])

    def visit_FunctionDef(self, node: ast.AST) -> Any:
        """Leave a nested function or class as it is. It is rewritten if the trace needs that."""
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda = visit_FunctionDef

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if _assigns(node):
            return self.generic_visit(node)
        test = self._test(node.test, keeps_sizes(node, self._path))
        sides = (self._deferred(self.visit(one), node) for one in (node.body, node.orelse))
        return self._call(node.test, statements.if_, self._site(node), test, *sides)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self.generic_visit(node) if _assigns(node) else self._connected(node, self.visit)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self._test(node) if isinstance(node.op, ast.Not) else self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> Any:
        match node:
            case ast.Compare(left, [ast.Is() | ast.IsNot() as op], [right]) if getattr(right, "value", 0) is not None:
                call = self._call(node, statements.is_, self.visit(left), self.visit(right))
                return call if isinstance(op, ast.Is) else self._call(node, statements.negation, call)
            case ast.Compare(left, [first, second], [ast.Name() as middle, right]):
                parts = ast.Compare(left, [first], [middle]), ast.Compare(middle, [second], [right])
                return self.visit(_placed(ast.BoolOp(ast.And(), list(parts)), node))
        return self.generic_visit(node)

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        (loop, *others), site = node.generators, self._site(node)
        if others or loop.ifs or _assigns(node):
            return self.generic_visit(node)
        once = ast.comprehension(loop.target, ast.List([_block_argument()], ast.Load()), [], 0)
        element = ast.Subscript(_placed(ast.ListComp(self.visit(node.elt), [once]), node), ast.Constant(0), ast.Load())
        return self._call(node, iteration.comprehension, site, self.visit(loop.iter), self._deferred(element, node))

    def visit_Call(self, node: ast.Call) -> Any:
        name = called_name(node)
        is_plain = isinstance(node.func, ast.Name)
        if is_plain and name in ("locals", "eval", "exec", "vars") and (name != "vars" or not node.args):
            raise NotRewritable
        if is_plain and name == "super" and not node.args:
            first = [*self._function.args.posonlyargs, *self._function.args.args][0].arg
            node.args = [_placed(ast.Name(one, ast.Load()), node) for one in ("__class__", first)]
        if is_plain and name in ("sum", "list", "tuple") and node.args and isinstance(node.args[0], ast.GeneratorExp):
            node.args[0] = ast.copy_location(ast.ListComp(node.args[0].elt, node.args[0].generators), node.args[0])
        self.generic_visit(node)
        if name in builtin_functions.NAMES:
            node.func = self._call(node.func, builtin_functions.symbolic, self._site(node), node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else []
        ranges = [at for at, one in enumerate(indices) if getattr(getattr(one, "func", None), "id", "") == "range"]
        self.generic_visit(node)
        for at in ranges:
            indices[at] = self._call(indices[at], builtin_functions.as_index, indices[at])
        if isinstance(node.ctx, ast.Load) and not isinstance(node.slice, ast.Constant | ast.Slice | ast.Tuple):
            node.value = self._call(node.value, builtin_functions.indexable, self._site(node), node.value)
        return node

    def _test(self, node: ast.expr, on_sizes: bool = False) -> ast.expr:
        """Rewrite an expression of which only the truth matters, into one that gives a plain or a symbolic bool."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return self._call(node, statements.negation, self._test(node.operand, on_sizes))
        if isinstance(node, ast.BoolOp) and not _assigns(node):
            return self._connected(node, lambda one: self._test(one, on_sizes), on_sizes)
        return self._call(node, statements.truth, self.visit(node), ast.Constant(on_sizes))

    def _expected(self, node: ast.expr, wanted: bool, failure: ast.stmt) -> ast.expr:
        """Rewrite a test whose other outcome raises an error, into one that gives a plain bool."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return _with(node, operand=self._expected(node.operand, not wanted, failure))
        if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And) == wanted:
            return _with(node, values=[self._expected(one, wanted, failure) for one in node.values])
        facts = ast.Constant(wanted), ast.Constant(failure_message(failure)), ast.Constant(error_name(failure))
        return self._call(node, statements.expect, self._test(node), *facts)

    def _connected(self, node: ast.BoolOp, rewrite: Callable[[ast.expr], ast.expr], on_sizes: bool = False) -> ast.expr:
        function = statements.and_ if isinstance(node.op, ast.And) else statements.or_
        result = rewrite(node.values[-1])
        for left in reversed(node.values[:-1]):
            site = self._site(left)
            result = self._call(
                left, function, site, rewrite(left), self._deferred(result, node), ast.Constant(on_sizes)
            )
        return result

    def _deferred(self, value: ast.expr, at: ast.AST) -> ast.expr:
        return _placed(ast.Lambda(_block_arguments(), value), at)

    def _call(self, at: ast.AST, function: Callable[..., Any], *arguments: ast.expr) -> ast.expr:
        return _placed(ast.Call(self._constant(function), list(arguments), []), at)

    def _site(self, at: Any, needed: Iterable[str] = (), collected: Iterable[str] = ()) -> ast.expr:
        position = at.lineno, at.col_offset, at.end_lineno, at.end_col_offset
        return self._constant(Site(self._path, position, self._outer, frozenset(needed), tuple(collected)))

    def _constant(self, value: Any) -> ast.expr:
        # A function cannot be given more variables than it has, but its constants can be any object.
        self.constants[mark := f"<tracemark {next(self._numbers)}>"] = value
        return ast.Constant(mark)


class _Test(ast.Expr):
    """The test of a `while` loop, as the one statement of a block."""

    def __init__(self, value: ast.expr) -> None:
        super().__init__(value)
        ast.copy_location(self, value)


def _assigns(node: ast.expr) -> bool:
    return any(isinstance(one, ast.NamedExpr) for one in ast.walk(node))


def _header(node: ast.stmt) -> ast.AST:
    return getattr(node, "test", None) or getattr(node, "iter", None) or node


def _block_arguments() -> ast.arguments:
    return ast.arguments([], [], ast.arg(BLOCK_MARK), [], [], None, [])


def _block_argument() -> ast.expr:
    return ast.Subscript(ast.Name(BLOCK_MARK, ast.Load()), ast.Constant(0), ast.Load())


def _with(node: _Node, **changes: Any) -> _Node:
    return ast.copy_location(type(node)(**dict(ast.iter_fields(node)) | changes), node)


def _placed(node: _Node, at: ast.AST) -> _Node:
    """Give a new node, and the new ones inside it, the position of an old one."""
    pending: list[ast.AST] = [node]
    while pending:
        one = pending.pop()
        if "lineno" not in one._attributes or not hasattr(one, "lineno"):
            pending += ast.iter_child_nodes(ast.copy_location(one, at))
    return node
