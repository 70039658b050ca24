"""Refuses a module that turns a dynamic size into text, and looks something up by it.

While tracing, `f"{height}x{width}"` gives the names of symbols, so the lookup misses at every size and leaves no guard.
The same text in a message or a log is harmless, so the source line decides.
"""

import ast
import linecache
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from unittest import mock

import torch

from tracemark.converter.capture.call_stacks import position_of
from tracemark.converter.capture.source_files import Line, is_users_file, located_error

_KEY_POSITIONS = {"get": 0, "pop": 0, "setdefault": 0, "getattr": 1, "hasattr": 1}
"""The functions that look something up, each with the position of its key among the arguments."""


@contextmanager
def refusing_sizes_as_keys() -> Iterator[None]:
    """Watch an export. This changes torch for the whole process, so only one thread at a time may be inside."""
    original: Callable[[torch.SymInt], str] = torch.SymInt.__repr__
    thread = threading.get_ident()
    found: list[Line] = []

    def as_text(size: torch.SymInt) -> str:
        caller, text = sys._getframe(1), original(size)
        is_users = threading.get_ident() == thread and is_users_file(caller.f_code.co_filename)
        if is_users and not found and not text.isdigit() and _makes_a_key(caller):
            found.append((caller.f_code.co_filename, caller.f_lineno))
        return text

    with mock.patch.object(torch.SymInt, "__repr__", as_text):
        yield
    if found:
        fault = "forward turns a dynamic size into text and looks something up by it, which an export cannot follow"
        raise located_error(f"{fault}. Compare the size itself, or make that axis static", found[0])


def _makes_a_key(frame: FrameType) -> bool:
    """Return whether the frame's present expression is part of a key, or is assigned to a name that is."""
    line, _, column, _ = position_of(frame)
    tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))

    def is_around(node: ast.expr | ast.stmt) -> bool:
        return (node.lineno, node.col_offset) <= (line, column or 0) < (node.end_lineno, node.end_col_offset)

    functions = [one for one in ast.walk(tree) if isinstance(one, ast.FunctionDef | ast.Lambda) and is_around(one)]
    nodes = list(ast.walk(functions[-1])) if functions else []
    targets = (target for one in nodes if isinstance(one, ast.Assign) and is_around(one) for target in one.targets)
    names = {target.id for target in targets if isinstance(target, ast.Name)}
    parts = (part for one in nodes for key in _keys(one) for part in ast.walk(key) if isinstance(part, ast.expr))
    return any(is_around(part) or (isinstance(part, ast.Name) and part.id in names) for part in parts)


def _keys(node: ast.AST) -> list[ast.expr]:
    """Return the operands by which a node looks something up or chooses."""
    match node:
        case ast.Subscript(slice=key) | ast.Match(subject=key):
            return [key]
        case ast.Compare(left, _, others):
            return [left, *others]
        case ast.Call(ast.Attribute(attr=name) | ast.Name(name), arguments) if name in _KEY_POSITIONS:
            return arguments[_KEY_POSITIONS[name] :][:1]
    return []
