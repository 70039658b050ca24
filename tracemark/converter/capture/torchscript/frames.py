"""Runs a function under Python frames that stand for lines of TorchScript's source.

Source locations, warnings and errors are all read from the call stack, so they then name those lines by themselves.
"""

import ast
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from tracemark.converter.capture.call_stacks import BLOCK_MARK, STAND_IN_MARK

Place = tuple[str, int, str]
"""A file's path, a line's number and a function's name."""


def call_at(places: Sequence[Place], is_in_block: bool, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function from the last of some places, each of which is called from the one before.

    Inside a block of a branch or a loop, the first place hides that statement's own, as in a rewritten function.
    """
    for depth in reversed(range(len(places))):
        function, args = _stand_in(places[depth], is_in_block and not depth), (function, args)
    return function(*args)


@lru_cache(4096)
def _stand_in(place: Place, is_in_block: bool) -> FunctionType:
    path, line, name = place
    code = _template(is_in_block).replace(co_filename=path, co_firstlineno=line, co_name=name, co_qualname=name)
    return FunctionType(code, {})


@lru_cache
def _template(is_in_block: bool) -> CodeType:
    tree = ast.parse(f"lambda {STAND_IN_MARK}, args, *{BLOCK_MARK if is_in_block else '_'}: {STAND_IN_MARK}(*args)")
    # The graph's source ranges have no reliable columns.
    for node in (one for one in ast.walk(tree) if isinstance(one, ast.stmt | ast.expr | ast.arg)):
        node.col_offset = node.end_col_offset = -1
    return next(one for one in compile(tree, "", "exec").co_consts if isinstance(one, CodeType))
