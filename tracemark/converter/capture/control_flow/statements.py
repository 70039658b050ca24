"""Runs the `if`, `assert`, `and`, `or` and `not` of a rewritten function.

Each does what Python would if its test has a plain value. A *block* is a function that runs some of the statements of
the original, with the same variables. It returns None, or an `Exit` if it reached `return`, `break` or `continue`.
"""

import dis
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from tracemark.converter.capture.control_flow.branches import Branch, Joined, NeedsCond, either
from tracemark.converter.capture.control_flow.regions import UNUSED, Mismatch
from tracemark.converter.capture.control_flow.variables import UNBOUND, Calling, Place, PythonState
from tracemark.converter.capture.source_files import is_machinery, is_users_file, portable_name
from tracemark.converter.capture.tracing.example_values import NoExampleValue
from tracemark.converter.capture.tracing.numbers import is_from_data
from tracemark.converter.capture.tracing.plan import CAUGHT
from tracemark.converter.capture.tracing.tracer import Tracer, current_tracer, truth_of_tensor
from tracemark.ir.refusals import error_summary

Block = Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Site:
    """A statement or an expression of a rewritten function."""

    path: str
    position: tuple[int, int, int | None, int | None]
    outer: frozenset[str] = frozenset()
    """The variables that outlast a `return`: an enclosing function's, and those that a `finally` clause uses."""
    needed: frozenset[str] = frozenset()
    """For a loop: the variables that a step, or the code after the loop, seems to read before assigning them."""
    collected: tuple[str, ...] = ()
    """For a loop: the lists that its body only appends to, and that nothing else holds."""


@dataclass(frozen=True, slots=True)
class Exit:
    """How a block ended. A flag is a symbolic bool if that depends on the data."""

    returned: Any = False
    broke: Any = False
    continued: Any = False
    value: Any = UNUSED

    @property
    def flags(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self) if one.name != "value"}

    def taken(self) -> "Exit":
        """Return this exit as it is on the paths that do leave."""
        possible = [name for name, flag in self.flags.items() if flag is not False]
        return replace(self, **{possible[0]: True}) if len(possible) == 1 else self


def truth(value: Any, keeps_sizes: bool = False) -> Any:
    """Return `bool(value)`, or a symbolic bool if that depends on the data. With `keeps_sizes`, also if on sizes."""
    if (tracer := current_tracer()) is None:
        return bool(value)
    if isinstance(value, Tensor):
        value = truth_of_tensor(value)
    elif isinstance(value, torch.SymInt | torch.SymFloat):
        value = value != 0
    if isinstance(value, torch.SymBool) and (keeps_sizes or is_from_data(value)):
        known = tracer.assumptions.known_value(value)
        return value if known is None else known
    return bool(value)


def negation(test: Any) -> Any:
    return not test if isinstance(test, bool) else torch.sym_not(test)


def is_(first: Any, second: Any) -> Any:
    """Return `first is second`, where a symbolic bool stands for a plain one."""
    if isinstance(first, torch.SymBool) and isinstance(second, bool):
        return first if second else torch.sym_not(first)
    if (tracer := current_tracer()) and isinstance(first, Tensor) and isinstance(second, Tensor):
        tracer.sharing.compare(tracer.fakes.twin(first), tracer.fakes.twin(second))
    return first is second


def expect(test: Any, wanted: bool, message: str, error: str) -> bool:
    """Return the value of a test that raises the named error unless it is as `wanted`, which a run then checks."""
    if isinstance(test, bool) or (tracer := current_tracer()) is None:
        return bool(test)
    return tracer.expect(test if wanted else torch.sym_not(test), message, error) == wanted


def if_(site: Site, test: Any, on_true: Block | None, on_false: Block | None) -> Any:
    """Run an `if` statement or a conditional expression, and return the block's result."""
    tracer = current_tracer()
    if isinstance(test, bool) or tracer is None:
        return _run(on_true if test else on_false)
    if site in tracer.plan.one_sided:
        with tracer.attempt.explaining(site):
            is_taken = bool(test)
        return _run(on_true if is_taken else on_false)
    return _both_sides(tracer, site, test, (on_true, on_false))


def and_(site: Site, left: Any, right: Block, keeps_sizes: bool) -> Any:
    return if_(
        site, truth(left, keeps_sizes), right, Calling(lambda: False if isinstance(left, torch.SymBool) else left)
    )


def or_(site: Site, left: Any, right: Block, keeps_sizes: bool) -> Any:
    return if_(
        site, truth(left, keeps_sizes), Calling(lambda: True if isinstance(left, torch.SymBool) else left), right
    )


def then(site: Site, exit: Exit | None, rest: Block) -> Exit | None:
    """Run the rest of a block on the paths that have not left it."""
    if exit is None:
        return rest()  # type: ignore[no-any-return]
    left = False
    for flag in exit.flags.values():
        left = either(left, flag)
    return if_(site, truth(left, keeps_sizes=True), Calling(exit.taken), rest)  # type: ignore[no-any-return]


def result(exit: Exit) -> Any:
    """Return the function's result, from the exit of its outermost block."""
    return exit.value


def _run(block: Block | None) -> Any:
    return block() if block else None


def _both_sides(tracer: Tracer, site: Site, test: Any, blocks: tuple[Block | None, Block | None]) -> Any:
    state = PythonState(*blocks)  # type: ignore[arg-type]
    if name := state.iterator():
        tracer.attempt.give_up(site, f"it can advance the iterator {name!r}")
    branch = Branch(
        tracer, site, test, only_chooses_numbers=not is_from_data(test) and site not in tracer.plan.need_cond
    )
    tracer.plan.kept_tests |= {test.node.expr, ~test.node.expr}
    results, changes = [], []
    for is_taken, block in zip((True, False), blocks, strict=True):
        try:
            with branch.side(is_taken):
                results.append(_run(block))
        except Exception as error:
            state.take_changes()
            branch.discard()
            _refuse_side(tracer, site, test, is_taken, error)
            return _run(blocks[is_taken])
        changes.append(state.take_changes())
    subject = "its result"
    try:
        joined, values = _join_results(branch, state, *results), {}
        for place in changes[0] | changes[1]:
            subject = repr(place.name)
            sides = [one.get(place, state.before(place)) for one in changes]
            values[place] = _join_place(tracer, site, branch, state, place, sides, results)
        subject = "a tensor"
        branch.finish()
    except NeedsCond:
        _retrace_with_cond(tracer, site)
    except Mismatch as mismatch:
        tracer.attempt.give_up(site, f"{subject} is {mismatch}")
    state.assign({place: value() for place, value in values.items()})
    return joined()


def _retrace_with_cond(tracer: Tracer, site: Site) -> NoReturn:
    # A library's tests of sizes mostly pick shortcuts, and a branch for each would keep its layers from being fused.
    if not is_users_file(site.path):
        tracer.attempt.give_up(site, "")
    tracer.plan.need_cond.add(site)
    tracer.attempt.retrace()


def _refuse_side(tracer: Tracer, site: Site, test: Any, side: bool, error: Exception) -> None:
    """Have a run fail if it takes a side that raised an error while it was traced."""
    tracer.attempt.blame_unbound(error)
    if not is_from_data(test):
        if site not in tracer.plan.need_cond:
            _retrace_with_cond(tracer, site)
        tracer.attempt.give_up(site, f"one of its sides raises {error_summary(error)}")
    message = str(error) or type(error).__name__
    if not _is_deliberate(error):
        try:
            is_needed = tracer.example_of(test) == side
        except NoExampleValue:
            is_needed = True
        if is_needed:
            raise error
        tracer.leave_out(f"its other side cannot be traced ({error_summary(error)})")
        message = "this side of the test was not converted, because it could not be traced"
    elif any(tracer.plan.is_caught(kind.__name__) for kind in type(error).__mro__):
        tracer.attempt.give_up(site, CAUGHT)
    tracer.require(torch.sym_not(test) if side else test, message)


def _is_deliberate(error: Exception) -> bool:
    """Return whether the model's own code raised the error, as it would in eager."""
    place = error.__traceback__
    while place and place.tb_next:
        place = place.tb_next
    if place is None or error.__context__ is not None:
        return False
    code = place.tb_frame.f_code
    is_models = code.co_name == "_assert" or not is_machinery(portable_name(code.co_filename))
    return is_models and dis.opname[code.co_code[place.tb_lasti]] == "RAISE_VARARGS"


def _join_results(branch: Branch, state: PythonState, first: Any, second: Any) -> Joined:
    if not isinstance(first, Exit) and not isinstance(second, Exit):
        return branch.join(first, second, state.is_shared)
    first, second = first or Exit(), second or Exit()
    parts = [branch.join(getattr(first, one.name), getattr(second, one.name), state.is_shared) for one in fields(Exit)]
    return lambda: Exit(*(part() for part in parts))


def _join_place(
    tracer: Tracer, site: Site, branch: Branch, state: PythonState, place: Place, sides: list[Any], results: list[Any]
) -> Joined:
    if place.cell is None:
        return branch.join(sides[0], sides[1], state.is_shared)
    if place.name not in site.outer:
        has_returned = [isinstance(one, Exit) and one.returned is True for one in results]
        if all(has_returned):
            return lambda: UNBOUND
        sides = [UNUSED if is_over else value for value, is_over in zip(sides, has_returned, strict=True)]
    try:
        if any(value is UNBOUND for value in sides):
            raise Mismatch("assigned on only some of its paths")
        return branch.join(sides[0], sides[1], state.is_shared)
    except Mismatch as mismatch:
        if place.name in site.outer:
            raise
        # Most such variables are not used again.
        tracer.attempt.unbound[place.name] = site, f"{place.name!r} is {mismatch}"
        return lambda: UNBOUND
