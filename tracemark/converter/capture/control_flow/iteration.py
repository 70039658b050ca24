"""Runs the `for` and `while` loops and the list comprehensions of a rewritten function.

A loop runs step by step, as in Python, for as long as its number of steps does not depend on data or dynamic sizes.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from tracemark.converter.capture.control_flow.branches import both, either
from tracemark.converter.capture.control_flow.loops import Loop, Step, VariesInShape
from tracemark.converter.capture.control_flow.regions import UNUSED, Mismatch, number_dtype
from tracemark.converter.capture.control_flow.sequences import Rows, Steps, TensorList, steps_of
from tracemark.converter.capture.control_flow.statements import Block, Exit, Site, if_, negation, then, truth
from tracemark.converter.capture.control_flow.variables import UNBOUND, Calling, Place, PythonState
from tracemark.converter.capture.tracing.layouts import SYMBOLIC, expression_of
from tracemark.converter.capture.tracing.numbers import is_from_data
from tracemark.converter.capture.tracing.tracer import Tracer, current_tracer
from tracemark.converter.fx.torch_private import tree_flatten, tree_unflatten
from tracemark.ir.refusals import error_summary

_MOST_UNROLLED = 16
"""The most steps of a `range` that get a branch each, once the loop may have ended. More become a loop."""
_MOST_BRANCHES = 200
_ENDLESS = 2**62

_POSITION, _RETURNED, _BROKE, _VALUE, _LIST = "position", "returned", "broke", "value", "list"


def for_(site: Site, iterable: Iterable[Any], body: Block, otherwise: Block | None) -> Exit | None:
    """Run a `for` loop. `body` takes an item, and `otherwise` is the `else` clause."""
    tracer = current_tracer()
    is_kept = tracer is not None and site not in tracer.plan.one_sided
    if tracer and (steps := steps_of(iterable)):
        if is_kept:
            return _ended(site, _keep(tracer, site, body, steps=steps), otherwise)
        with tracer.attempt.explaining(site):
            iterable = map(steps.item, range(steps.length))
    exit: Exit | None = None
    for done, item in enumerate(iterable, 1):
        exit = _after_step(then(_between_steps(site), exit, Calling(partial(body, item), (body,))))
        if exit is None:
            continue
        if tracer is None or exit.returned is True or exit.broke is True:
            break
        if is_kept and (steps := _many_more(iterable, done)):
            exit = then(_between_steps(site), exit, Calling(partial(_keep, tracer, site, body, steps), (body,)))
            break
        if (done > _MOST_BRANCHES or isinstance(iterable, count)) and _between_steps(site) not in tracer.plan.one_sided:
            tracer.attempt.give_up(_between_steps(site), tracer.plan.one_sided.get(site, "it has too many steps"))
    return _ended(site, exit, otherwise)


def while_(site: Site, test: Block, body: Block, otherwise: Block | None) -> Exit | None:
    """Run a `while` loop. `test` gives a plain or a symbolic bool."""
    tracer, exit = current_tracer(), None
    while True:
        enter = _goes_on(site, exit, test)
        if tracer and not isinstance(enter, bool):
            if site not in tracer.plan.one_sided:
                tracer.plan.kept_tests |= {enter.node.expr, ~enter.node.expr}
                rest = Calling(partial(_keep, tracer, site, body, test=test, enter=enter), (test, body))
                return _ended(site, then(site, exit, rest), otherwise)
            with tracer.attempt.explaining(site):
                enter = bool(enter)
        if not enter:
            return _ended(site, exit, otherwise)
        exit = _after_step(body())


def comprehension(site: Site, iterable: Iterable[Any], element: Block) -> list[Any]:
    """Run `[element(item) for item in iterable]`."""
    tracer = current_tracer()
    if tracer is None or (steps := steps_of(iterable)) is None:
        return [element(item) for item in iterable]
    if site in tracer.plan.one_sided:
        with tracer.attempt.explaining(site):
            length = int(steps.length)
        return [element(steps.item(position)) for position in range(length)]
    found: list[Tensor] = []
    body = Calling(lambda item: found.append(element(item)), (element,))
    rows = _Iteration(tracer, site, body, steps, None, found)
    rows.run(True)
    return TensorList(rows.stacks)


def _between_steps(site: Site) -> Site:
    """Return the site of the test of whether a loop has ended, which can be kept even if the loop is not."""
    return replace(site, position=(*site.position[:2], None, None))


def _many_more(iterable: Iterable[Any], done: int) -> Steps | None:
    """Return the steps that a loop over numbers has left, if there are too many for a branch each."""
    if isinstance(iterable, count):
        first, second = next(iterable), next(iterable)
        return Steps(_ENDLESS, lambda position: first + position * (second - first))
    if isinstance(iterable, range) and len(rest := iterable[done:]) > _MOST_UNROLLED:
        return Steps(len(rest), lambda position: rest.start + position * rest.step)
    return None


def _goes_on(site: Site, exit: Exit | None, test: Block) -> Any:
    has_ended = False if exit is None else truth(either(exit.returned, exit.broke), keeps_sizes=True)
    return truth(if_(site, has_ended, Calling(lambda: False), test), keeps_sizes=True)


def _after_step(exit: Exit | None) -> Exit | None:
    return None if exit is None or (exit.returned is False and exit.broke is False) else replace(exit, continued=False)


def _ended(site: Site, exit: Exit | None, otherwise: Block | None) -> Exit | None:
    """Return how the block around a loop goes on, after the loop's `else` clause."""
    if exit is None:
        return otherwise() if otherwise else None
    outer = None if exit.returned is False else replace(exit, broke=False)
    if otherwise is None:
        return outer
    return if_(site, truth(either(exit.returned, exit.broke), keeps_sizes=True), Calling(lambda: outer), otherwise)  # type: ignore[no-any-return]


def _keep(
    tracer: Tracer, site: Site, body: Block, steps: Steps | None = None, test: Block | None = None, enter: Any = True
) -> Exit | None:
    """Trace a loop over steps, or one with a test. If its first step is unlike the others, that one is traced apart."""
    iteration = _Iteration(tracer, site, body, steps, test)
    try:
        return iteration.run(enter, reraises=_Unlike)
    except _Unlike as unlike:
        message = "this loop was converted for at least one step, because its first step sets its variables up"
        tracer.require(steps.length > 0 if steps else enter, message)
        if not (steps and _is_input_axis(steps.length)):
            tracer.leave_out(f"a variable is {unlike}, so that it has to take at least one step")
    exit = _after_step(body(steps.item(0)) if steps else body())
    later = _Iteration(tracer, site, body, steps and steps.without_first(), test)
    rest = Calling(lambda: later.run(test() if test else True), (test, body))
    return then(_between_steps(site), exit, rest)


def _is_input_axis(length: Any) -> bool:
    """Return whether a loop has a step for any input that is not empty."""
    return isinstance(length, int) or (expression_of(length).is_Symbol and not is_from_data(length))


class _Unlike(Mismatch):
    """A variable is of another kind after the first step than before it, as when it starts as None."""


class _Again(Exception):
    """The loop has to be traced anew, with what its last step has shown."""


class _Iteration:
    """One try at tracing a loop, which maps Python's variables and exits to the values that `Loop` carries."""

    def __init__(
        self,
        tracer: Tracer,
        site: Site,
        body: Block,
        steps: Steps | None,
        test: Block | None,
        elements: list[Tensor] | None = None,
    ) -> None:
        self._tracer, self._site, self._body, self._steps, self._test = tracer, site, body, steps, test
        self._state = PythonState(body, test)  # type: ignore[arg-type]
        self._elements = elements
        self._lists = [place for place in map(self._state.variable, site.collected) if place]
        self._counts: list[int] = []
        self._dropped: dict[Place, str] = {}
        self._returned: Any = UNUSED
        self._joined_along: dict[int, int] = {}
        self._outer_symbols = set(tracer.assumptions.var_to_range)
        self._is_endless = steps is not None and steps.length is _ENDLESS
        self._has_test = steps is None or isinstance(steps.length, int)
        self.stacks: list[Rows] = []

    def run(self, enter: Any, reraises: Any = ()) -> Exit | None:
        """Trace the loop, and if it cannot be kept, start the trace again without it."""
        if name := self._state.iterator():
            self._tracer.attempt.give_up(self._site, f"it can advance the iterator {name!r}")
        self._tracer.attempt.suspect(self._site, "later code needs to know how many steps it took")
        try:
            while True:
                with suppress(_Again):
                    return self._try(enter)
        except reraises:
            raise
        except Mismatch as mismatch:
            self._tracer.attempt.give_up(self._site, f"a variable is {mismatch}")
        except Exception as error:
            self._tracer.attempt.blame_unbound(error)
            self._tracer.attempt.give_up(
                self._site, f"its body cannot be traced for all steps at once ({error_summary(error)})"
            )

    def _try(self, enter: Any) -> Exit | None:
        loop = Loop(self._tracer, self._site, self._step)
        if self._steps and not self._has_test:
            try:
                values, stacks = loop.over([torch.arange(self._steps.length)])
            except VariesInShape:
                self._has_test = True
                raise _Again from None
            self.stacks = [Rows.interleaved([stacks.pop(0) for _ in range(rows)]) for rows in self._counts]
        else:
            values = loop.while_(self._steps.length > 0 if self._steps else enter)
            self.stacks = [Rows(values[_LIST, at], self._joined_along.get(at)) for at in range(len(self._counts))]
        self._state.assign(self._variables(values))
        self._tracer.attempt.unbound |= {place.name: (self._site, reason) for place, reason in self._dropped.items()}
        for place, rows in zip(self._lists, self.stacks, strict=False):
            earlier = self._state.before(place)
            grown = earlier if isinstance(earlier, TensorList) else TensorList(earlier)
            grown.append(rows)
            self._state.assign({place: grown})
        exit = Exit(values.get(_RETURNED, False), values.get(_BROKE, False))
        exit = exit.taken() if self._is_endless else exit
        return _after_step(replace(exit, value=_filled(self._returned, _VALUE, values)))

    def _step(self, carried: Mapping[Hashable, Any], slices: Sequence[Tensor]) -> Step:
        changes: dict[Hashable, tuple[Any, Any]] = {}
        lists: list[list[Any]] = [[] for _ in self._lists] if self._elements is None else [self._elements]
        self._state.assign(self._variables(carried) | dict(zip(self._lists, lists, strict=False)))
        try:
            if self._steps:
                position = slices[0].item() if slices else carried.get(_POSITION, 0)
                self._tracer.assumptions.take_for_granted(position >= 0)
                self._tracer.assumptions.take_for_granted(position < self._steps.length)
                exit = _after_step(self._body(self._steps.item(position))) or Exit()
                again = both(negation(either(exit.returned, exit.broke)), True if slices else self._more(position))
                changes |= {} if slices else {_POSITION: (0, position + 1)}
            else:
                exit = _after_step(self._body()) or Exit()
                again = _goes_on(self._site, exit, Calling(self._tested, (self._test,)))
        finally:
            after = self._state.take_changes()
            lists, self._counts = list(map(list.copy, lists)), list(map(len, lists))
            if self._elements:
                self._elements.clear()
        rows = [row for one in lists for row in one]
        if not all(isinstance(row, Tensor) for row in rows) or 0 in self._counts:
            raise Mismatch("a list that does not get a tensor in every step")
        if self._finds_uneven_rows(lists) or (slices and (exit.returned is not False or exit.broke is not False)):
            self._has_test = True
            raise _Again
        for at, appended in enumerate(lists) if self._has_test else ():
            parts = appended if at in self._joined_along else [one.unsqueeze(0) for one in appended]
            earlier = [carried[_LIST, at]] if (_LIST, at) in carried else []
            changes[_LIST, at] = UNUSED, torch.cat([*earlier, *parts], self._joined_along.get(at, 0))
        return Step(changes | self._changes_of_exit(exit) | self._changes(after, carried), again, rows)

    def _finds_uneven_rows(self, lists: Sequence[Sequence[Tensor]]) -> bool:
        """Note the axis in which the tensors of each list differ from step to step, and return whether that is news."""
        known = dict(self._joined_along)
        for at, rows in enumerate(lists):
            sizes = ((axis, size) for row in rows for axis, size in enumerate(row.shape) if is_from_data(size))
            axes = {axis for axis, size in sizes if not expression_of(size).free_symbols <= self._outer_symbols}
            if len(axes | {known.get(at)} - {None}) > 1:
                raise Mismatch("a list of tensors that differ in more than one axis")
            if axes:
                self._joined_along[at] = axes.pop()
        return self._joined_along != known

    def _tested(self) -> Any:
        assert self._test is not None
        holds = self._test()
        self._is_endless = holds is True
        return holds

    def _more(self, position: Any) -> Any:
        assert self._steps is not None
        return position + 1 < self._steps.length

    def _changes_of_exit(self, exit: Exit) -> dict[Hashable, tuple[Any, Any]]:
        flags = {_RETURNED: exit.returned, _BROKE: exit.broke}
        changes: dict[Hashable, Any] = {key: (False, flag) for key, flag in flags.items() if flag is not False}
        self._returned = exit.value
        leaves = enumerate(tree_flatten(exit.value)[0])
        return changes | {(_VALUE, at): (UNUSED, one) for at, one in leaves if isinstance(one, (Tensor, *SYMBOLIC))}

    def _changes(self, after: Mapping[Place, Any], carried: Mapping[Hashable, Any]) -> dict[Hashable, tuple[Any, Any]]:
        changes: dict[Hashable, tuple[Any, Any]] = {}
        # A step may also give a variable the value that it had before the loop.
        places = {key[0]: self._state.before(key[0]) for key in carried if isinstance(key[0], Place)} | dict(after)  # type: ignore[index]
        for place, value in places.items():
            if place in self._lists or place in self._dropped:
                continue
            try:
                pairs = _changed_leaves(self._state.before(place), value, self._state.is_shared)
            except Mismatch as mismatch:
                if place.cell is None or place.name in self._site.needed | self._site.outer:
                    raise _Unlike(*mismatch.args) from None
                self._dropped[place] = f"{place.name!r} is {mismatch}"
                if self._state.before(place) is UNBOUND:
                    continue
                raise _Again from None
            changes |= {
                (place, at): pair for at, pair in enumerate(pairs) if pair[0] is not pair[1] or (place, at) in carried
            }
        return changes

    def _variables(self, carried: Mapping[Hashable, Any]) -> dict[Place, Any]:
        places = {key[0] for key in carried if isinstance(key, tuple) and isinstance(key[0], Place)}
        values = {place: _filled(self._state.before(place), place, carried, self._state.is_shared) for place in places}
        return values | dict.fromkeys(self._dropped, UNBOUND)


def _changed_leaves(before: Any, after: Any, is_shared: Callable[[Any], bool]) -> list[tuple[Any, Any]]:
    """Pair the leaves of two values, which may differ only in tensors and numbers."""
    if before is UNBOUND or after is UNBOUND:
        raise Mismatch("assigned only inside the loop")
    (olds, structure), (news, other) = (tree_flatten(one, is_shared) for one in (before, after))
    if structure != other:
        raise Mismatch.between(before, after)
    pairs = []
    for old, new in zip(olds, news, strict=True):
        is_same = old is new or (type(old) is type(new) and isinstance(old, str | int | float) and old == new)
        if not is_same and _kind(old) != _kind(new):
            raise Mismatch.between(old, new)
        pairs.append((old, old if is_same else new))
    return pairs


def _kind(value: Any) -> Any:
    return (value.dtype, value.ndim) if isinstance(value, Tensor) else number_dtype(value) or object()


def _filled(tree: Any, owner: Hashable, carried: Mapping[Hashable, Any], is_shared: Any = None) -> Any:
    """Return a tree in which each leaf that is carried has its present value."""
    leaves, structure = tree_flatten(tree, is_shared)
    return tree_unflatten([carried.get((owner, at), leaf) for at, leaf in enumerate(leaves)], structure)
