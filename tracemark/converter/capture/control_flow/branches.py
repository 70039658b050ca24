"""Traces both sides of a test, and joins what they leave into the results of one `cond`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import sympy
import torch
from torch import Tensor

from tracemark.converter.capture.control_flow.regions import (
    UNUSED,
    Mismatch,
    as_result,
    number_dtype,
    operands_of,
    tracing_in,
    written_from_outside,
)
from tracemark.converter.capture.tracing.graphs import Region
from tracemark.converter.capture.tracing.layouts import SYMBOLIC, Layout, expression_of
from tracemark.converter.capture.tracing.numbers import indicator, is_from_data, settled
from tracemark.converter.capture.tracing.tracer import Tracer
from tracemark.converter.fx.torch_private import tree_flatten, tree_unflatten

_DEEPEST = 24
"""The most regions that nest. Protobuf reads no deeper ONNX file."""

Joined = Callable[[], Any]
"""A function that gives a value after the branch, once that is finished."""


class NeedsCond(Exception):
    """A test of sizes does more than choose between numbers."""


class Branch:
    """A test whose sides are traced with `side`. Then each pair of values is given to `join`, before `finish`.

    A test of sizes that only chooses between numbers needs no `cond`. Its results are arithmetic on the sizes.
    """

    def __init__(self, tracer: Tracer, site: object, test: Any, only_chooses_numbers: bool = False) -> None:
        self._tracer, self._site, self._test = tracer, site, test
        self._only_chooses_numbers = only_chooses_numbers
        self._regions = Region(), Region()
        self._pairs: list[tuple[Any, Any]] = []
        self._results: list[Tensor] = []
        self._joined: dict[tuple[int, int], tuple[Joined, Any, Any]] = {}
        self._stand_ins: dict[Any, Any] = {}
        tracer.attempt.cut_gradients(site, ())
        if len(tracer.builder.regions) > _DEEPEST:
            tracer.attempt.give_up(site, f"it is inside more than {_DEEPEST} other branches, as in a recursion")

    @contextmanager
    def side(self, is_taken: bool) -> Iterator[None]:
        tracer, test = self._tracer, self._test
        is_on_sizes = isinstance(test, torch.SymBool) and not is_from_data(test)
        is_on_sizes = is_on_sizes and not self._only_chooses_numbers
        with tracing_in(tracer, self._regions[not is_taken], self._site if is_on_sizes else None):
            # The example's sizes would mislead torch on one side, and what either assumes must not bind the other.
            for symbol in sorted(test.node.expr.free_symbols, key=str) if is_on_sizes else ():
                size = tracer.builder.operand(tracer.assumptions.number(symbol), tracer.stacks.meta())
                stand_in = tracer.assumptions.stand_in_for(symbol)
                tracer.builder.region.numbers[stand_in], self._stand_ins[stand_in] = size, symbol
            if is_from_data(test) and not tracer.builder.is_a_bool_from_data(test):
                tracer.assumptions.take_for_granted(test if is_taken else torch.sym_not(test))
            yield

    def discard(self) -> None:
        for region in self._regions:
            region.discard()

    def join(self, first: Any, second: Any, is_shared: Callable[[Any], bool] = lambda value: False) -> Joined:
        """Join two values, which may be containers. One that `is_shared` with other code cannot be rebuilt."""
        if first is second:
            return lambda: first
        if (key := (id(first), id(second))) not in self._joined:
            # Holding the values keeps their ids from being reused.
            self._joined[key] = cache(self._join_trees(first, second, is_shared)), first, second
        return self._joined[key][0]

    def finish(self) -> None:
        tracer, regions = self._tracer, self._regions
        if not self._pairs and not any(len(region.graph.nodes) for region in regions):
            return
        if self._only_chooses_numbers:
            raise NeedsCond
        # An ONNX `If` needs a result, even if it is there only for the checks inside.
        pairs = self._pairs or [(True, False)]
        results = self._sides_results(pairs)
        written = written_from_outside(tracer, regions)
        tracer.attempt.cut_gradients(self._site, (*written, *(one for pair in pairs for one in pair)))
        for side, more in zip(results, self._sides_results([(one, one) for one in written]), strict=True):
            side += more
        operands, meta = operands_of(tracer, regions), tracer.stacks.meta()
        bodies = [
            tracer.builder.close(region, name, operands, tuple(side), meta)
            for region, name, side in zip(regions, ("true_graph", "false_graph"), results, strict=True)
        ]
        self._results = [self._covering(*pair) for pair in zip(*results, strict=True)]
        tracer.record(
            torch.ops.higher_order.cond,
            (self._test, *bodies, tracer.builder.passed_in(operands)),
            {},
            tuple(self._results),
        )
        for tensor, value in zip(written, self._results[len(pairs) :], strict=True):
            tensor.copy_(value)
        for pair, result in zip(pairs, self._results, strict=False):
            if sources := [tracer.fakes.twin(one) for one in pair if isinstance(one, Tensor)]:
                tracer.sharing.may_be(result, sources, self._site)

    def _join_trees(self, first: Any, second: Any, is_shared: Callable[[Any], bool]) -> Joined:
        if first is UNUSED or second is UNUSED:
            leaves, structure = tree_flatten(second if first is UNUSED else first, is_shared)
            pairs = [(UNUSED, leaf) if first is UNUSED else (leaf, UNUSED) for leaf in leaves]
        else:
            (leaves, structure), (others, other_structure) = (tree_flatten(one, is_shared) for one in (first, second))
            if structure != other_structure:
                raise Mismatch.between(first, second)
            pairs = list(zip(leaves, others, strict=True))
        if structure.is_leaf():
            return self._join_leaves(settled(first), settled(second))
        parts = [self.join(*pair, is_shared) for pair in pairs]
        return lambda: tree_unflatten([part() for part in parts], structure)

    def _join_leaves(self, first: Any, second: Any) -> Joined:
        if first is UNUSED or second is UNUSED:
            value = second if first is UNUSED else first
            return (lambda: value) if self._tracer.builder.reaches(value) else self._pass_out(first, second)
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            if (first.dtype, first.ndim, first.device) == (second.dtype, second.ndim, second.device):
                return self._pass_out(first, second)
        elif _are_equal(first, second):
            return lambda: first
        elif (dtype := number_dtype(first)) and dtype == number_dtype(second):
            return self._join_numbers(first, second)
        raise Mismatch.between(first, second)

    def _join_numbers(self, first: Any, second: Any) -> Joined:
        test, is_truth = self._test, number_dtype(first) == torch.bool
        if is_truth and isinstance(test, torch.SymBool) and all(map(self._tracer.builder.reaches, (first, second))):
            return lambda: either(both(test, first), both(torch.sym_not(test), second))
        self._tracer.attempt.suspect(self._site, "a Python number that it sets is used where only a constant can be")
        if not self._only_chooses_numbers:
            return self._pass_out(first, second)
        if (is_first := indicator(test)) is None:
            raise NeedsCond
        return lambda: first * is_first + second * (1 - is_first)

    def _pass_out(self, first: Any, second: Any) -> Joined:
        index = len(self._pairs)
        self._pairs.append((first, second))
        if isinstance(first, Tensor) or isinstance(second, Tensor):
            return lambda: self._results[index]
        return lambda: self._tracer.assumptions.bounded_like(self._results[index].item(), [first, second])

    def _sides_results(self, pairs: list[tuple[Any, Any]]) -> list[list[Tensor]]:
        sides = []
        for index, region in enumerate(self._regions):
            with tracing_in(self._tracer, region):
                values = [self._stand_in(pair[1 - index]) if pair[index] is UNUSED else pair[index] for pair in pairs]
                sides.append(list(map(as_result, values)))
        return sides

    def _stand_in(self, other: Any) -> Any:
        if not isinstance(other, Tensor):
            return other.node.pytype()
        shape = [size if self._tracer.builder.reaches(size) else 0 for size in other.shape]
        return torch.zeros(shape, dtype=other.dtype, device=other.device)

    def _covering(self, first: Tensor, second: Tensor) -> Tensor:
        """Make a tensor that has a new symbol for each size on which two differ."""
        shape = []
        for pair in zip(first.shape, second.shape, strict=True):
            size, other = (sympy.sympify(expression_of(one)).xreplace(self._stand_ins) for one in pair)
            if size != other:
                self._tracer.attempt.suspect(self._site, "later code needs to know which side's shape it has")
            known = self._tracer.assumptions
            shape.append(settled(known.number(size)) if size == other else known.new_size())
        return self._tracer.fakes.make(Layout.contiguous(first.dtype, first.device, shape))


def both(first: Any, second: Any) -> Any:
    """Return `first and second` for plain or symbolic bools."""
    if isinstance(first, bool) or isinstance(second, bool):
        plain, other = (first, second) if isinstance(first, bool) else (second, first)
        return plain and other
    return first & second


def either(first: Any, second: Any) -> Any:
    """Return `first or second` for plain or symbolic bools."""
    if isinstance(first, bool) or isinstance(second, bool):
        plain, other = (first, second) if isinstance(first, bool) else (second, first)
        return plain or other
    return first | second


def _are_equal(first: Any, second: Any) -> bool:
    first, second = settled(first), settled(second)
    if type(first) is not type(second):
        return False
    if isinstance(first, SYMBOLIC):
        return bool(first.node.expr == second.node.expr)
    return isinstance(first, str | int | float | torch.dtype | torch.device) and repr(first) == repr(second)
