"""Lowers a function that a user wrote with torch, which may do things that the built-in lowerings never do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from types import FrameType
from typing import Any

import sympy
from torch.utils._pytree import tree_leaves

from tracemark import ir
from tracemark.converter.capture.size_questions import Question, recording_questions
from tracemark.converter.capture.source_files import is_machinery, portable_name
from tracemark.converter.importer.lowering import LoweringBuilder
from tracemark.debuginfo.locations import SourceLocation
from tracemark.ir.attributes import symbols_in


@dataclass(frozen=True, slots=True)
class _InOneImport:
    """Traces are cached by function. This one's last only for an import, since it may read variables that change."""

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
    """By name, the sizes at which a test would go the other way if they were 0 or 1, which tracing rules out."""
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


def call_users_function(
    b: LoweringBuilder,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    writable: Sequence[Any] = (),
) -> Any:
    """Lower one call. The model sees what it writes to the `writable` arguments, and to no others."""
    results, least_sizes = b.call(_InOneImport(function, b.context.identity), *args, **kwargs)
    leaves = tree_leaves((args, kwargs))
    for symbol in dict.fromkeys(symbols_in(tuple(one.type if isinstance(one, ir.Value) else one for one in leaves))):
        if symbol.name in least_sizes:
            b.assume(least_sizes[symbol.name], "<=", symbol.dim)
    for value in leaves:
        if isinstance(value, ir.Value) and value not in tree_leaves(writable):
            b.updates.pop(value, None)
    return results
