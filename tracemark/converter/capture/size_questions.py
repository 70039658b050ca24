"""Learns what a model's Python asks about its sizes, and refuses the sizes at which the answer matters.

Tracing assumes that no dynamic size is 0 or 1. It answers a *question* such as `length > 1` from that assumption and
keeps no record, although users do run such sizes. So each is recorded here. At sizes that would change an answer, the
model is traced again with that answer. If that gives another graph, the model and its first graph are both run without
data at those sizes. Where they compute different things, the size is refused.
"""

import ast
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram

from tracemark.converter.capture.dry_run import DryRunner, Sizes
from tracemark.converter.fx.graphs import user_inputs
from tracemark.converter.fx.torch_private import PythonPrinter, free_unbacked_symbols
from tracemark.converter.shapes.conditions import as_size_expression, read_sizes
from tracemark.converter.shapes.input_sizes import TRACING_LOWER_BOUND
from tracemark.debuginfo.locations import SourceLocation
from tracemark.ir import Symbol, dims
from tracemark.signatures import size_expressions

_LONGEST_SEARCH = 4096
_LARGE_FACTORS = (1021, 1024, 31, 32, 2)
"""The factors that make a size large. The first that the export's guards allow is taken."""

_RELATIONS = {"__eq__": "==", "__ne__": "!=", "__lt__": "<", "__le__": "<=", "__gt__": ">", "__ge__": ">="}
_CHOICES = {"__sym_max__": ">=", "__sym_min__": "<="}
"""The methods behind `max` and `min`, each with the relation in which the chosen operand stands to the other."""
_ORDERINGS = ("__lt__", "__le__", "__gt__", "__ge__")
"""The comparisons whose guards are never waived, as that of `n // 2 != 1` is."""
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}

Locate = Callable[[FrameType], SourceLocation | None]
"""A function that gives the model's line if the frame, which compares sizes, does so on the model's behalf."""


@dataclass(frozen=True, slots=True)
class Question:
    """A comparison of sizes that held for the example. The sides are torch's symbolic numbers, or plain ones."""

    left: Any
    relation: str
    right: Any
    location: SourceLocation


@contextmanager
def recording_questions(
    locate: Locate, answering_for: Sizes | None = None, kept: set[Any] | None = None
) -> Iterator[list[Question]]:
    """Collect the comparisons of sizes, and the `min` and `max` that tracing settles, that the model makes.

    With `answering_for`, each gets the answer that it has at those sizes instead. Those that the program works out for
    itself, in a branch or a guard, are left out. Their expressions are `kept`, to which others may add meanwhile.

    This changes torch for the whole process, so only one thread at a time may be inside.
    """
    questions: list[Question] = []
    asked: list[tuple[Question, Any]] = []
    thread = threading.get_ident()

    def answer(name: str, left: Any, right: Any, result: Any, at: SourceLocation) -> Any:
        made = [Question(*one, at) for one in _comparisons_made(name, left, right, result)]
        asked.extend((one, _expression(result)) for one in made)
        if not made or kept is None or _expression(result) in kept:
            return result
        if answering_for and _is_answered_otherwise(made[0], answering_for):
            return made[0].right if name in _CHOICES else made[0].relation != _RELATIONS[name]
        if not answering_for and name in _ORDERINGS and result.node.shape_env.known_value(result) is None:
            kept.add(_expression(result))
        return result

    def recorded(name: str, original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def method(left: Any, right: Any) -> Any:
            result = original(left, right)
            at = result is not NotImplemented and threading.get_ident() == thread and locate(sys._getframe(1))
            return answer(name, left, right, result, at) if at else result

        return method

    with ExitStack() as stack:
        for kind in (torch.SymInt, torch.SymFloat):
            for name in _RELATIONS | _CHOICES:
                stack.enter_context(mock.patch.object(kind, name, recorded(name, getattr(kind, name))))
        yield questions
    questions += [question for question, expression in asked if expression not in (kept or ())]


def sizes_asked_about(questions: Sequence[Question]) -> list[str]:
    """Return the names of torch's symbols in the questions."""
    sides = (_expression(side) for one in questions for side in (one.left, one.right))
    return sorted({str(symbol) for side in sides for symbol in getattr(side, "free_symbols", ())})


def conditions_from(questions: Sequence[Question], runner: DryRunner) -> dict[str, str]:
    """Return conditions on torch's symbols that rule out the sizes where graph and model differ, with reasons."""
    if not questions:
        return {}
    space = SizeSpace(runner.program)
    answers = Answers(questions, space.symbols)
    conditions: dict[str, str] = {}
    for name, sizes, others_are_large in _cases(space, answers):
        if not _graph_holds(runner, sizes, may_both_fail=not others_are_large):
            changed = answers.changed(sizes)
            condition = _ruling_out(changed, name if sizes[name] == 0 else None, others_are_large)
            conditions[condition] = f"{answers.locations[changed[0]]} asks about that size"
            space.require(condition)
    return conditions


class SizeSpace:
    """Picks input sizes that the converted program would accept, by the names of torch's symbols."""

    def __init__(self, program: ExportedProgram) -> None:
        inputs = user_inputs(program)
        sizes = read_sizes(program, inputs, {one.node: one.path for one in inputs if not one.is_baked_in})
        self.symbols: dict[str, Symbol] = sizes.by_torch_name
        self._example = {name: symbol.example or 0 for name, symbol in self.symbols.items()}
        torch_names = {symbol.name: name for name, symbol in self.symbols.items()}
        trees = [as_size_expression(condition, torch_names) for condition in sizes.conditions]
        self._tests = list(map(size_expressions.formula, trees))
        self._derived: dict[str, Callable[[Sizes], int]] = {}
        for tree in trees:
            self._derive_from(tree)
        self.free = [name for name in self.symbols if name not in self._derived]

    def require(self, condition: str) -> None:
        self._tests.append(size_expressions.formula(size_expressions.parse(condition)))

    def accepts(self, sizes: Sizes) -> bool:
        in_range = all(symbol.lower <= sizes[name] <= symbol.upper for name, symbol in self.symbols.items())
        return in_range and all(_holds(test, sizes) for test in self._tests)

    def extreme(self, size: int | str, but: str | None = None) -> Sizes:
        """Set each size, `but` for one, as near to a number or to "large" as is accepted."""
        sizes: Sizes = self._example
        for name in (one for one in self.free if one != but):
            large = [int(min(self._example[name] * factor, self.symbols[name].upper)) for factor in _LARGE_FACTORS]
            choices = (self._with(sizes, name, one) for one in ([size] if isinstance(size, int) else large))
            sizes = next(filter(self.accepts, choices), sizes)
        return sizes

    def varying(self, name: str, others: int | str) -> Iterator[Sizes]:
        """Vary one size from 0 up to the example's, with the others at an `extreme`."""
        base = self.extreme(others, but=name)
        return (self._with(base, name, size) for size in range(min(self._example[name], _LONGEST_SEARCH)))

    def _with(self, sizes: Sizes, name: str, size: int) -> Sizes:
        changed = {**sizes, name: size}
        for derived, value in self._derived.items():
            changed[derived] = value(changed)
        return changed

    def _derive_from(self, condition: ast.expr) -> None:
        """Express the largest size of an equality, such as `total == past + length`, in terms of the others."""
        if not (isinstance(condition, ast.Compare) and isinstance(condition.ops[0], ast.Eq)):
            return
        symbols = {name: Symbol(name) for name in self.symbols}
        difference = ast.BinOp(condition.left, ast.Sub(), condition.comparators[0])
        if (gap := dims.from_syntax(difference, {name: one.dim for name, one in symbols.items()})) is None:
            return
        candidates = sorted(size_expressions.names_in(condition) - self._derived.keys())
        for name in sorted(candidates, key=lambda name: -self._example[name]):
            for value in (symbols[name].dim - gap, symbols[name].dim + gap):
                if symbols[name] not in dims.symbols(value):
                    self._derived[name] = size_expressions.formula(size_expressions.parse(str(value)))
                    return


class Answers:
    """The questions' answers for the example, as size expressions."""

    def __init__(self, questions: Sequence[Question], sizes: Collection[str]) -> None:
        self.locations: dict[str, SourceLocation] = {}
        distinct = {(_expression(one.left), one.relation, _expression(one.right)): one for one in questions[::-1]}
        for (left, relation, right), question in reversed(distinct.items()):
            with suppress(ValueError, LookupError):
                tree = as_size_expression(f"({_printed(left)}) {relation} ({_printed(right)})")
                for text in _in_terms_of(sizes, tree):
                    self.locations.setdefault(text, question.location)
        self._tests = {text: size_expressions.formula(size_expressions.parse(text)) for text in self.locations}

    def changed(self, sizes: Sizes) -> tuple[str, ...]:
        return tuple(text for text, test in self._tests.items() if not _holds(test, sizes))


def _holds(test: size_expressions.Formula, sizes: Sizes) -> bool:
    try:
        return bool(test(sizes))
    except (ArithmeticError, ValueError):
        return False


def _comparisons_made(method: str, left: Any, right: Any, result: Any) -> list[tuple[Any, str, Any]]:
    if free_unbacked_symbols([one for one in (left, right) if hasattr(one, "node")]):
        return []
    if method in _RELATIONS:
        holds = result.node.hint if isinstance(result, torch.SymBool) else result
        return [(left, _RELATIONS[method] if holds else _OPPOSITES[_RELATIONS[method]], right)]
    chosen = left.node.shape_env.simplify(result.node.expr)
    pairs = (left, right), (right, left)
    return [(one, _CHOICES[method], other) for one, other in pairs if chosen == _expression(one)]


def _is_answered_otherwise(question: Question, sizes: Sizes) -> bool:
    return bool(Answers([question], sizes).changed(sizes))


def _expression(number: Any) -> Any:
    return number.node.expr if hasattr(number, "node") else number


def _cases(space: SizeSpace, answers: "Answers") -> Iterator[tuple[str, Sizes, bool]]:
    """Yield accepted sizes for each way in which the answers can change, with the size that was lowered to get there.

    The other side of a branch may ask about other sizes in turn, so those are tried both large and small.
    """
    seen: set[tuple[str, ...]] = set()
    for others in ("large", 1, 0):
        tried: set[tuple[tuple[str, ...], str | None]] = set()
        for name in space.free:
            for sizes in space.varying(name, others):
                changed = answers.changed(sizes)
                case = changed, name if sizes[name] == 0 else None
                if changed and case not in tried and (others or changed not in seen) and space.accepts(sizes):
                    tried.add(case)
                    seen.add(changed)
                    yield name, sizes, others == "large"


def _ruling_out(changed: Sequence[str], zero: str | None, whatever_the_others: bool) -> str:
    """Write the condition that excludes a case. A size that is 0 makes any product 0, so it is named on its own."""
    if zero and whatever_the_others:
        return f"{zero} != 0"
    return " or ".join([*changed, *([f"{zero} != 0"] if zero else [])])


def _graph_holds(runner: DryRunner, sizes: Sizes, may_both_fail: bool) -> bool:
    """Return whether graph and model agree. At the smallest sizes both may fail, for reasons beside the question."""
    if runner.retracer and runner.retracer(sizes):
        return True
    # Another graph may still compute the same at these sizes, as when it leaves out an empty cache.
    outcome, expected = runner.graph_call(sizes), runner.module_call(sizes)
    if expected is None and (not may_both_fail or runner.module_call({}) is None):
        return False
    return outcome == expected


def _in_terms_of(sizes: Collection[str], answer: ast.expr) -> list[str]:
    """Express an answer in input sizes. A control-flow body has symbols of its own, which may stand for any size."""
    test, names = size_expressions.formula(answer), size_expressions.names_in(answer)
    if names.issubset(sizes):
        return [ast.unparse(answer)]
    is_settled = all(_holds(test, dict.fromkeys(names, size)) for size in (0, 1))
    return [] if is_settled else [f"{name} >= {TRACING_LOWER_BOUND}" for name in sizes]


def _printed(expression: Any) -> str:
    return str(PythonPrinter().doprint(expression) if hasattr(expression, "free_symbols") else expression)
