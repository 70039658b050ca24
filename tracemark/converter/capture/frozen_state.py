"""Refuses a module whose later calls depend on state that an export freezes.

A graph is the module's first call. It carries what is written into tensors, but Python attributes keep the values that
they had at export. Many modules change attributes harmlessly: they fill a cache, count calls or keep their last result.
So a module that changes any is run without data, several times in a row, once as it is and once with them frozen.
"""

import copy
import pickle
import random
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from types import BuiltinMethodType, FrameType, MethodType, SimpleNamespace
from typing import Any, NoReturn, Self
from unittest import mock

import numpy as np
import torch
from torch.export import ExportedProgram

from tracemark.converter.capture.dry_run import DryRunner, Outcome, Sizes
from tracemark.converter.capture.module_state import Attribute, ModuleState, restoring
from tracemark.converter.capture.size_questions import SizeSpace
from tracemark.converter.capture.source_files import Line, is_machinery, located_error, portable_name
from tracemark.converter.capture.tracing.fakes import Fakes
from tracemark.converter.capture.tracing.layouts import SYMBOLIC
from tracemark.converter.fx.torch_private import FakeTensor, storage_id

SET_UP_KEY = "tracemark.set_up"
"""Under the program's `meta["custom"]`: the tensors that only the module's first call writes to, which are no state."""

_MOST_CALLS = 16
_MOST_SUSPECTS = 8
_STREAMS = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
_ADVICE = "Keep it in a buffer of fixed shape and dtype, which becomes state, or take it as an input and return it"


def check_attributes(runner: DryRunner, seen: Sequence[Attribute]) -> list[str]:
    """Raise if freezing the attributes changes a result. Otherwise give the names of the tensors that are set up once.

    Those are written by the first call alone, and to the same effect as if each call wrote them afresh. `seen` has
    the attributes that changed during the export.
    """
    try:
        agrees, written_once = _agrees_when_frozen(runner, lambda attribute: True)
    except _CannotRun:
        settings = [one for one in seen if _is_set_on_first_use(one)]
        if not seen or _traces_alike(runner, seen, settings) or (settings and _traces_alike(runner, seen)):
            return []
        suspects = [one for one in seen if one not in settings] or settings
        culprits = (one for one in suspects[:_MOST_SUSPECTS] if not _traces_alike(runner, [one], may_change=seen))
        used = next(culprits, suspects[0])
        fault = f"forward changes the attribute {used.path!r}, and later calls may depend on it"
        raise located_error(f"{fault}. {_ADVICE}", _line_of(used, runner)) from None
    if not agrees:
        with restoring(runner.module) as state:
            runner.call_module(runner.new_run(), {}, 0)
            changed = state.changes()
        culprits = (one for one in changed[:_MOST_SUSPECTS] if not _agrees_when_frozen(runner, one.__eq__)[0])
        culprit = next(culprits, changed[0])
        fault = f"forward changes the attribute {culprit.path!r}, and later calls depend on it"
        reason = f"{fault}. An export would freeze it at its present value. {_ADVICE}"
        raise located_error(reason, _line_of(culprit, runner))
    tensors = ((name, one) for name, one in runner.tensors.items() if isinstance(one, torch.Tensor))
    return [name for name, tensor in tensors if storage_id(tensor) in written_once]


def random_states() -> Hashable:
    """Return the states of Python's and NumPy's own random generators, to tell whether either has been used."""
    return random.getstate(), pickle.dumps(np.random.get_state())


def check_streams(runner: DryRunner, drew_random_numbers: bool) -> None:
    """Raise if a result depends on an iterator or on random numbers that are not torch's.

    Their state can be neither seen nor put back. So the module is run with each replaced by a value that fails if used.
    """

    def is_stream(value: Any) -> bool:
        source = value.__self__ if isinstance(value, MethodType | BuiltinMethodType) else value
        is_generator = drew_random_numbers and any(source is one for one in (random, np, np.random))
        return is_generator or isinstance(source, _STREAMS)

    for attribute, value in ModuleState(runner.module).attributes(is_stream):
        unusable = _Unusable()
        with restoring(runner.module):
            stand_in = SimpleNamespace(**vars(np) | {"random": unusable}) if value is np else unusable
            attribute.holder[attribute.key] = stand_in
            fails = not runner.runs()
        if fails and unusable._line and (runner.retracer or runner.runs()):
            fault = f"forward takes a value from {attribute.path!r}, and its result depends on it"
            advice = "Draw random numbers with torch, and keep a count in a buffer"
            raise located_error(f"{fault}. An export would freeze that value. {advice}", unusable._line)


def set_up_tensors(program: ExportedProgram) -> list[str]:
    """Return the names of the tensors that only the module's first call writes to."""
    return list(program.graph_module.meta.get("custom", {}).get(SET_UP_KEY, ()))


def copy_set_up_tensors(program: ExportedProgram) -> None:
    """Give the program its own copies of the set-up tensors, since the module's change at its first real call."""
    copies: dict[int, object] = {}
    for name in set_up_tensors(program):
        tensors: dict[str, Any] = program.state_dict if name in program.state_dict else program.constants
        tensors[name] = copy.deepcopy(tensors[name], copies)


def _agrees_when_frozen(runner: DryRunner, is_frozen: Callable[[Attribute], bool]) -> tuple[bool, set[int]]:
    """Return whether calls have the same outcomes with those attributes frozen, and the storages written once."""
    expected, written_once = _calls_in_turn(runner, is_frozen)

    def outcomes(calls: Sequence[Sizes], frozen: bool) -> list[Outcome]:
        run, found = runner.new_run(), []
        with restoring(runner.module) as state:
            for number, sizes in enumerate(calls):
                found.append(runner.call_module(run, sizes, number))
                if frozen:
                    state.restore(only=is_frozen)
                    run.forget_writes(written_once)
        return found

    agrees = outcomes([{}] * len(expected), frozen=True) == expected
    if agrees and expected and (large := SizeSpace(runner.program).extreme("large")):
        # The first call may leave its sizes behind. If the module then takes no others, it has no result to match.
        own = outcomes([{}, large], frozen=False)
        agrees = None in own or own == outcomes([{}, large], frozen=True)
    return agrees, written_once


def _calls_in_turn(runner: DryRunner, is_frozen: Callable[[Attribute], bool]) -> tuple[list[Outcome], set[int]]:
    """Call the module repeatedly, and return the outcomes and the storages that only the first call writes to.

    A counter may matter only on its thousandth call. So once an attribute has changed in a call after the first, it is
    replaced by a value that may be updated but not used.
    """
    run, unusable = runner.new_run(), _Unusable()
    replaced: set[Attribute] = set()
    with restoring(runner.module) as state:
        outcomes = [runner.call_module(run, {}, 0)]
        if outcomes[0] is None:
            raise _CannotRun
        if not state.changes():
            return [], set()
        written_first, run.written = run.written, set()
        for number in range(1, _MOST_CALLS):
            before = ModuleState(runner.module)
            outcomes.append(runner.call_module(run, {}, number))
            changing = {one for one in before.changes(run.term) if is_frozen(one) and not one.is_weight}
            if changing <= replaced:
                break
            for attribute in changing:
                attribute.holder[attribute.key] = unusable
            replaced |= changing
    return outcomes, written_first - run.written


def _is_set_on_first_use(attribute: Attribute) -> bool:
    """Return whether the traced call gave a constant to an attribute that was missing, None or False."""
    before = attribute.holder.get(attribute.key)
    is_traced = ModuleState(attribute.value).holds((FakeTensor, *SYMBOLIC))
    return (before is None or before is False) and not is_traced


def _traces_alike(
    runner: DryRunner,
    changed: Sequence[Attribute],
    settings: Sequence[Attribute] = (),
    may_change: Sequence[Attribute] = (),
) -> bool:
    """Return whether later calls give the graph of the first, which `changed` some attributes.

    The `settings` among those have to stay as it left them. The others may be updated but not looked at.
    """
    with restoring(runner.module):
        for one in changed:
            one.holder[one.key] = one.value if one in settings else _Unusable()
        unsettled = [*may_change, *(one for one in changed if one not in settings)]
        return runner.retracer is not None and runner.retracer(None, unsettled)


class _CannotRun(Exception):
    """The module cannot be run without data, as when it branches on a tensor."""


class _Unusable:
    """A value that may be updated but not looked at: arithmetic and method calls give itself, and the rest fails."""

    _line: Line | None = None
    """The first line that updated it."""

    def _updated(self, *args: Any, **kwargs: Any) -> Self:
        caller = sys._getframe(1)
        self._line = self._line or (caller.f_code.co_filename, caller.f_lineno)
        return self

    def _used(self, *args: Any) -> NoReturn:
        raise TypeError("its value is not known")

    def __getattr__(self, name: str) -> Self:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __mod__ = _updated
    __call__ = __next__ = __setitem__ = _updated
    __bool__ = __eq__ = __ne__ = __hash__ = __str__ = _used


def _line_of(attribute: Attribute, runner: DryRunner) -> Line | None:
    """Find the line that changes the attribute, by stepping through a call."""
    found: list[Line] = []
    running: list[Line] = []
    is_skipped = cache(lambda path: is_machinery(portable_name(path)))

    def step(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "call" and is_skipped(frame.f_code.co_filename):
            return None
        if running and has_changed():
            found.append(running[-1])
            return sys.settrace(None)
        if event != "call":
            running.pop()
        if event != "return":
            running.append((frame.f_code.co_filename, frame.f_lineno))
        return step

    def run_unwatched(*args: Any, run: Any = Fakes.run) -> Any:
        # Most of a trace is spent on shapes, which takes many times as long while it is watched.
        watcher = sys.gettrace()
        sys.settrace(None)
        try:
            return run(*args)
        finally:
            sys.settrace(watcher)

    with restoring(runner.module) as state, mock.patch.object(Fakes, "run", run_unwatched):
        debugger, has_changed = sys.gettrace(), state.watch(attribute)
        sys.settrace(step)
        try:
            runner.runs()
        finally:
            sys.settrace(debugger)
    return next(iter(found), None)
