"""Recompiles the functions whose control flow a trace has to keep, and lends them the new code while it runs.

Only a function that has forced a symbolic value is rewritten, so most of a model runs as it is.
"""

import __future__

import ast
import copy
import gc
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise, takewhile
from types import CellType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

from torch import nn

from tracemark.converter.capture.call_stacks import CallStacks, is_block, position_of
from tracemark.converter.capture.control_flow import builtin_functions
from tracemark.converter.capture.control_flow.analysis import called_name, catches, keeps_sizes, own_nodes
from tracemark.converter.capture.control_flow.syntax import NotRewritable, Transformer
from tracemark.converter.capture.source_files import is_users_file

_COMPREHENSIONS = ("<listcomp>", "<genexpr>", "<dictcomp>", "<setcomp>")
_HOLDING_FUNCTIONS = (FunctionType, MethodType, CellType, type, staticmethod, classmethod, property, partial)
_TEMPORARY_NAME = "_tm_function"


class Rewrites:
    """The functions that the traces of one module have had rewritten."""

    def __init__(self, module: nn.Module, stacks: CallStacks) -> None:
        self._module, self._stacks = module, stacks
        self._kept: list[CodeType] = []
        self._rewritten: set[int] = set()
        self._trees: dict[str, ast.Module] = {}
        self._codes: dict[Hashable, CodeType | None] = {}
        self._functions: dict[int, list[FunctionType]] = {}
        self._declined: set[tuple[int, int]] = set()

    def request(self, frame: FrameType, is_about_sizes: bool) -> bool:
        """Rewrite the function of a frame that has just forced a value, if that may help. Return whether it was."""
        place = id(frame.f_code), frame.f_lasti
        position = position_of(frame)
        while frame.f_code.co_name in _COMPREHENSIONS and frame.f_back:
            frame = frame.f_back
        code = frame.f_code
        is_done = is_block(code) or id(code) in self._rewritten or _key(code) in self._codes
        if is_done or place in self._declined or None in position:
            return False
        path = _nodes_around(self._tree(code), position)
        functions = [one for one in path if isinstance(one, ast.FunctionDef | ast.Lambda)]
        is_found = functions and getattr(functions[-1], "name", "<lambda>") == code.co_name
        if not is_found or (is_about_sizes and not _may_keep_sizes(path, code.co_filename)):
            self._declined.add(place)
            return False
        classes = [one.name for one in path if isinstance(one, ast.ClassDef)]
        self._codes[_key(code)] = _compiled(functions[-1], classes[-1] if classes else "_", code)
        if id(frame.f_globals) not in self._functions:
            self._functions[id(frame.f_globals)] = _functions_of(frame.f_globals, self._module)
        return self._codes[_key(code)] is not None

    def is_caught(self, error: str) -> bool:
        """Return whether the model would go on after an error of the class of this name, if it were raised now."""
        for frame in (frame for frame, described in self._stacks.walk() if described):
            if None not in (position := position_of(frame)):
                path = _nodes_around(self._tree(frame.f_code), position)[::-1]
                own = takewhile(lambda one: not isinstance(one, ast.FunctionDef | ast.Lambda), path)
                if any(catches(outer, inner, error) for inner, outer in pairwise(own)):
                    return True
        return False

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give each function its rewritten code. That behaves as the original does, in other threads too."""
        originals = [(one, one.__code__) for functions in self._functions.values() for one in functions]
        try:
            for function, code in originals:
                function.__code__ = self._patched(code, code)
            yield
        finally:
            for function, code in originals:
                function.__code__ = code

    def _patched(self, code: CodeType, original: CodeType) -> CodeType:
        """Return the code to run in place of some, which also makes the nested functions that it defines."""
        rewritten = None if is_block(code) else self._codes.get(_key(code))
        new = rewritten if rewritten and rewritten.co_freevars == code.co_freevars else code
        constants = tuple(self._patched(one, original) if isinstance(one, CodeType) else one for one in new.co_consts)
        if any(one is not old for one, old in zip(constants, new.co_consts, strict=True)):
            new = new.replace(co_consts=constants)
        if new is not original:
            self._stacks.originals[id(new)] = original
            # Holding the code keeps its id from being reused.
            self._kept.append(new)
            self._rewritten |= {id(new)} if rewritten else set()
        return new

    def _tree(self, code: CodeType) -> ast.Module:
        if code.co_filename not in self._trees:
            try:
                with warnings.catch_warnings(action="ignore"):
                    self._trees[code.co_filename] = ast.parse("\n".join(self._stacks.source_of(code)))
            except SyntaxError:
                self._trees[code.co_filename] = ast.Module([], [])
        return self._trees[code.co_filename]


def _functions_of(namespace: dict[str, Any], root: nn.Module) -> list[FunctionType]:
    """Return the functions that have some globals. A frame tells which code it runs, but not which function."""
    # The collector knows them all, unless the program has frozen it. So the usual places are searched as well.
    pending = [*gc.get_referrers(namespace), *namespace.values()]
    pending += [one for module in root.modules() for one in (*type(module).__mro__, *vars(module).values())]
    found: dict[int, Any] = {}
    while pending:
        if id(value := pending.pop()) in found or not isinstance(value, _HOLDING_FUNCTIONS):
            continue
        found[id(value)] = value
        if isinstance(value, type):
            pending += vars(value).values()
        else:
            pending += (value.__closure__ or ()) if isinstance(value, FunctionType) else gc.get_referents(value)
    return [one for one in found.values() if isinstance(one, FunctionType) and one.__globals__ is namespace]


def _key(code: CodeType) -> Hashable:
    """Return what identifies a function in any compilation of its file. Lambdas can share a line."""
    columns = max(one for one in code.co_positions() if None not in one) if code.co_name == "<lambda>" else None
    return code.co_filename, code.co_firstlineno, code.co_name, columns


def _nodes_around(tree: ast.AST, position: tuple[Any, ...]) -> list[ast.AST]:
    """Return the nodes that contain a range of the source, outermost first."""
    line, end_line, column, end_column = position

    def contains(node: Any) -> bool:
        start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        return bool(start <= (line, column) and (end_line, end_column) <= end)

    for child in ast.iter_child_nodes(tree):
        if not hasattr(child, "lineno"):
            if inside := _nodes_around(child, position):
                return inside
        elif any(map(contains, [child, *getattr(child, "decorator_list", ())])):
            return [child, *_nodes_around(child, position)]
    return []


def _may_keep_sizes(path: Sequence[ast.AST], file: str) -> bool:
    """Return whether the innermost statement has something that can keep sizes dynamic once it is rewritten."""
    statement = next(one for one in reversed(path) if isinstance(one, ast.stmt | ast.Lambda))
    if isinstance(statement, ast.While) and is_users_file(file):
        return True
    if isinstance(statement, ast.For) or (isinstance(statement, ast.If) and keeps_sizes(statement, file)):
        return True
    for node in own_nodes(one for one in ast.iter_child_nodes(statement) if isinstance(one, ast.expr)):
        if isinstance(node, ast.Call) and called_name(node) in builtin_functions.NAMES and node in path:
            return True
        if isinstance(node, ast.ListComp) or (isinstance(node, ast.IfExp) and keeps_sizes(node, file)):
            return True
    return False


def _compiled(node: ast.FunctionDef | ast.Lambda, class_name: str, original: CodeType) -> CodeType | None:
    """Return the rewritten code of a function, or None if it cannot be rewritten."""
    node = copy.deepcopy(node)
    body: Any = (
        node.body if isinstance(node, ast.FunctionDef) else [ast.copy_location(ast.Return(node.body), node.body)]
    )
    # The function object keeps its defaults, so only the parameters' names are needed.
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    for parameter in (one for one in ast.walk(node.args) if isinstance(one, ast.arg)):
        parameter.annotation = None
    function = ast.copy_location(ast.FunctionDef(_TEMPORARY_NAME, node.args, body, []), node)
    # The class gives private names their prefix, and the outer function gives the variables of the closure.
    tree = ast.parse(f"class {class_name}:\n def outer({', '.join(original.co_freevars)}): pass")
    tree.body[0].body[0].body = [function]  # type: ignore[attr-defined]
    try:
        transformer = Transformer(function, original.co_filename, original.co_freevars)
        function.body = transformer.body()
        with warnings.catch_warnings(action="ignore"):
            flags = original.co_flags & __future__.annotations.compiler_flag
            code = compile(ast.fix_missing_locations(tree), original.co_filename, "exec", flags, dont_inherit=True)
    except NotRewritable:
        return None
    while code.co_name != _TEMPORARY_NAME:
        code = next(one for one in code.co_consts if isinstance(one, CodeType))
    return _finished(code, original, transformer.constants) if code.co_freevars == original.co_freevars else None


def _finished(code: CodeType, original: CodeType, constants: dict[str, Any]) -> CodeType:
    """Put the objects in place of their marks, and give the function and its blocks the original's name."""

    def finished(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _finished(constant, original, constants)
        return constants.get(constant, constant) if isinstance(constant, str) else constant

    code = code.replace(co_consts=tuple(map(finished, code.co_consts)))
    is_own = is_block(code) or code.co_name == _TEMPORARY_NAME
    return code.replace(co_name=original.co_name, co_qualname=original.co_qualname) if is_own else code
