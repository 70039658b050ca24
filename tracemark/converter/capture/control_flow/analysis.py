"""Answers questions about a function's syntax tree: what it assigns, where it leaves, and what its loops need."""

import ast
import builtins
import re
from collections.abc import Iterable, Iterator, Sequence

from tracemark.converter.capture.source_files import is_users_file

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_ON_NUMBERS = frozenset({"int", "float", "round", "min", "max", "abs", "len", "floor", "ceil", "sqrt"})


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield the nodes of some trees in the order in which they run, without the insides of nested functions."""
    for node in roots:
        yield node
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr | ast.For | ast.comprehension):
            children = list(ast.iter_child_nodes(node))
            source = getattr(node, "iter", None) or getattr(node, "value", None)
            yield from own_nodes(sorted(children, key=lambda child: child is not source))
        elif not isinstance(node, _SCOPES):
            yield from own_nodes(ast.iter_child_nodes(node))


def called_name(call: ast.Call) -> str | None:
    """Return the last name of the function, which is `sqrt` for both `sqrt(n)` and `math.sqrt(n)`."""
    return getattr(call.func, "id", None) or getattr(call.func, "attr", None)


def bound_names(body: Sequence[ast.stmt]) -> frozenset[str]:
    """Return the variables that some statements assign or delete."""
    nodes = list(own_nodes(body))
    inner = {id(one) for node in nodes if isinstance(node, ast.comprehension) for one in ast.walk(node.target)}
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load) and id(node) not in inner:
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif name := getattr(node, "name", None) or getattr(node, "rest", None):
            # Definitions, `except ... as` and the patterns of `match` hold the name as text.
            names.add(name)
    return frozenset(names)


def declared(function: ast.FunctionDef, kind: type[ast.Global] | type[ast.Nonlocal]) -> frozenset[str]:
    return frozenset(name for node in own_nodes(function.body) if isinstance(node, kind) for name in node.names)


def used_finally(function: ast.FunctionDef) -> frozenset[str]:
    """Return the variables that the function's `finally` clauses mention."""
    clauses = (one for node in own_nodes(function.body) if isinstance(node, ast.Try) for one in node.finalbody)
    return frozenset(one.id for one in own_nodes(clauses) if isinstance(one, ast.Name))


def may_leave(body: Iterable[ast.AST], in_loop: bool = False) -> bool:
    """Return whether some statements have a `return`, or a `break` or `continue` of a loop around them."""

    def leaves(node: ast.AST) -> bool:
        if isinstance(node, ast.For | ast.While):
            return may_leave(node.body, in_loop=True) or may_leave(node.orelse, in_loop)
        if isinstance(node, ast.Return | ast.Break | ast.Continue):
            return isinstance(node, ast.Return) or not in_loop
        return not isinstance(node, (*_SCOPES, ast.expr)) and may_leave(ast.iter_child_nodes(node), in_loop)

    return any(map(leaves, body))


def always_leaves(body: Sequence[ast.stmt]) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return always_leaves(last.body) and always_leaves(last.orelse)
    return isinstance(last, ast.Return | ast.Break | ast.Continue | ast.Raise)


def always_raises(body: Sequence[ast.stmt]) -> bool:
    """Return whether some statements end in an error. What they do on the way, such as word it, does not matter."""
    match body[-1] if body else None:
        case ast.Raise() | ast.Assert(ast.Constant(False)):
            return not may_leave(body)
        case ast.Expr(ast.Call(ast.Attribute(attr="_assert"), [ast.Constant(False), *_])):
            return not may_leave(body)
    return False


def failure_message(node: ast.stmt) -> str:
    """Return the message of an `assert` or a `raise` as it is written, with its fields left as source text."""
    match node:
        case ast.Assert(test, None):
            return f"assertion failed: {ast.unparse(test)}"
        case ast.Assert(_, ast.expr() as text) | ast.Raise(ast.Call(_, [text, *_])) | ast.Expr(ast.Call(_, [_, text])):
            if isinstance(text, ast.Constant):
                return str(text.value)
            if isinstance(text, ast.JoinedStr):
                parts = (one.value if isinstance(one, ast.Constant) else "..." for one in text.values)
                return " ".join("".join(map(str, parts)).split())
    return ast.unparse(node)


def error_name(node: ast.stmt) -> str:
    """Return the name of the class of error that an `assert` or a `raise` gives, as it is written."""
    if not isinstance(node, ast.Raise):
        return AssertionError.__name__
    raised = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
    return ast.unparse(raised).rpartition(".")[2] if raised else Exception.__name__


def catches(node: ast.AST, inner: ast.AST, error: str) -> bool:
    """Return whether a statement goes on after an error of the class of this name from a statement directly in it."""
    classes: list[ast.expr | None] = []
    if isinstance(node, ast.Try) and inner in node.body:
        classes = [one.type for one in node.handlers if not always_raises(one.body)]
    elif isinstance(node, ast.With) and inner in node.body:
        calls = (one.context_expr for one in node.items if isinstance(one.context_expr, ast.Call))
        classes = [kind for call in calls if called_name(call) == "suppress" for kind in call.args]
    builtin = getattr(builtins, error, None)
    names = {error, *(one.__name__ for one in (builtin if isinstance(builtin, type) else Exception).__mro__)}
    return any(one is None or not names.isdisjoint(re.findall(r"\w+", ast.unparse(one))) for one in classes)


def is_check(node: ast.If) -> bool:
    return always_raises(node.body) or always_raises(node.orelse)


def keeps_sizes(node: ast.If | ast.IfExp, path: str) -> bool:
    """Return whether a branch keeps both sides if it tests sizes: in the user's own file, or if it is arithmetic."""
    if is_users_file(path):
        return not (isinstance(node, ast.If) and is_check(node))
    sides = [node.body, node.orelse] if isinstance(node, ast.IfExp) else [*node.body, *node.orelse]

    def is_arithmetic(one: ast.AST) -> bool:
        if isinstance(one, ast.Call):
            return called_name(one) in _ON_NUMBERS
        if isinstance(one, ast.Constant):
            return type(one.value) in (int, float)
        is_other_statement = isinstance(one, ast.stmt) and not isinstance(one, ast.Assign | ast.AugAssign | ast.If)
        return not is_other_statement and not isinstance(one, ast.Slice)

    return all(map(is_arithmetic, own_nodes(sides)))


def names_read_first(function: ast.FunctionDef, loop: ast.For | ast.While) -> set[str]:
    """Return the variables that a loop, or the code after it, mentions first in order to read them."""
    inside, nodes = list(own_nodes([loop])), list(own_nodes(function.body))
    names = set()
    for part in (inside, nodes[nodes.index(loop) + len(inside) :]):
        is_read: dict[str, bool] = {}
        for node in part:
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                is_read.setdefault(node.target.id, True)
            elif isinstance(node, ast.Name):
                is_read.setdefault(node.id, isinstance(node.ctx, ast.Load))
        names |= {name for name in is_read if is_read[name]}
    return names


def collected_lists(function: ast.FunctionDef, loop: ast.For | ast.While) -> list[str]:
    """Return the lists that a loop appends to, if until its end the function has only made and appended to them."""
    inside, nodes = list(own_nodes([loop])), list(own_nodes(function.body))
    so_far = nodes[: nodes.index(loop) + len(inside)]
    appended = {id(one): one.id for node in so_far if (one := _appended_to(node))}
    assignments = (node for node in nodes[: nodes.index(loop)] if isinstance(node, ast.Assign | ast.AnnAssign))
    made = {id(one) for node in assignments for one in _new_lists(node)}
    mentions = [one for node in so_far for one in (ast.walk(node) if isinstance(node, _SCOPES) else [node])]
    others = {one.id for one in mentions if isinstance(one, ast.Name) and id(one) not in made | appended.keys()}
    others |= {one.arg for one in ast.walk(function.args) if isinstance(one, ast.arg)}
    own = bound_names(function.body) - declared(function, ast.Global) - declared(function, ast.Nonlocal)
    return sorted({appended[id(one)] for one in inside if id(one) in appended} & (own - others))


def _appended_to(node: ast.AST) -> ast.Name | None:
    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name() as name, "append"))) | ast.AugAssign(
            ast.Name() as name, ast.Add(), ast.List()
        ):
            return name
    return None


def _new_lists(node: ast.Assign | ast.AnnAssign) -> Iterator[ast.expr]:
    """Yield the targets of an assignment that each get a new list of their own."""
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    pairs = [(targets[0], node.value)] if len(targets) == 1 else []
    match pairs:
        case [(ast.Tuple(names), ast.Tuple(values))]:
            pairs = list(zip(names, values, strict=False))
    return (target for target, value in pairs if isinstance(value, ast.List))
