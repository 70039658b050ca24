"""Traces a loop's body once for all its steps, and makes a `scan` or a `while_loop` of it.

What a step passes to the next is *carried*. Which values those are, and which of their sizes vary, is found by tracing
the body again with less assumed, until it gives back nothing more general than it got.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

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
from tracemark.converter.capture.tracing.layouts import Layout, expression_of
from tracemark.converter.capture.tracing.tracer import Tracer
from tracemark.converter.fx.torch_private import statically_known_true, storage_id

_MOST_TRACES = 8


@dataclass(frozen=True, slots=True)
class Step:
    """What one step of a loop did."""

    changes: Mapping[Hashable, tuple[Any, Any]]
    """Under a key of the caller's: a value before the loop, and what the step made of it."""
    again: Any = True
    """Whether another step follows."""
    rows: Sequence[Tensor] = ()
    """The tensors to stack over all steps. In a loop with a test, the caller carries the stack itself."""


Body = Callable[[Mapping[Hashable, Any], Sequence[Tensor]], Step]
"""A function that traces a step. It gets the carried values by key, and a slice of each tensor that is looped over."""


@dataclass(frozen=True, slots=True)
class _Carried:
    """What is known of a carried value in every step."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[Any, ...]
    """Each size's expression, or None if it varies."""
    is_number: bool
    is_not_negative: bool
    initial: Any = field(compare=False)
    sizes: tuple[Any, ...] = field(compare=False)


class Loop:
    """A loop over the first axis of some tensors, or one that runs for as long as a test holds."""

    def __init__(self, tracer: Tracer, site: object, body: Body) -> None:
        self._tracer, self._site, self._body = tracer, site, body
        self._carried: dict[Hashable, _Carried] = {}

    def over(self, tensors: Sequence[Tensor]) -> tuple[dict[Hashable, Any], list[Tensor]]:
        """Trace a step for each slice of the tensors. Return the carried values at the end, and the stacked rows."""
        region, arguments, step, results = self._settle(tensors)
        if any(None in one.shape for one in self._carried.values()):
            region.discard()
            raise VariesInShape
        if not all(self._tracer.builder.reaches(size) for row in step.rows for size in row.shape):
            raise Mismatch("a tensor whose shape differs from step to step")
        count = len(self._carried)
        written = self._written(region, arguments[:count], step)
        with tracing_in(self._tracer, region):
            # An ONNX `Loop` needs a result, even if it is there only for the checks inside.
            rows = step.rows if step.rows or results or written else [as_result(True)]
            results += map(as_result, (*written, *rows))
        operands = operands_of(self._tracer, [region], but=written)
        order = [*arguments[:count], *map(self._tracer.builder.node_of, written), *arguments[count:], *operands]
        graph = self._tracer.builder.close(region, "scan_combine_graph", order, results, self._tracer.stacks.meta())
        initial = self._initial(written)
        stacks = [self._make(row.dtype, row.device, (tensors[0].shape[0], *row.shape)) for row in rows]
        finals = self._finals(written)
        call = graph, initial, list(tensors), self._tracer.builder.passed_in(operands)
        self._tracer.record(torch.ops.higher_order.scan, call, {}, (*finals, *stacks))
        for stack, row in zip(stacks, rows, strict=True):
            self._tracer.sharing.may_be(stack, [self._tracer.fakes.twin(row)], self._site)
        return self._after(finals, written, step), stacks[: len(step.rows)]

    def while_(self, enter: Any) -> dict[Hashable, Any]:
        """Trace a step for as long as the one before asks for it, starting if `enter`. Return the carried values."""
        builder, meta = self._tracer.builder, self._tracer.stacks.meta()
        region, arguments, step, results = self._settle(())
        written = self._written(region, arguments, step)
        with tracing_in(self._tracer, region):
            going = builder.placeholder("again", flag := self._make(torch.bool, torch.device("cpu"), ()))
            results = [as_result(step.again), *results, *map(as_result, written)]
        operands = operands_of(self._tracer, [region], but=written)
        order = [going, *arguments, *map(builder.node_of, written), *operands]
        with tracing_in(self._tracer, test := Region(tensors={id(flag): going})):
            answer = as_result(flag)
        graphs = (
            builder.close(test, "while_loop_cond_graph", order, answer, meta),
            builder.close(region, "while_loop_body_graph", order, tuple(results), meta),
        )
        initial = as_result(enter), *self._initial(written)
        ended, finals = self._make(torch.bool, torch.device("cpu"), ()), self._finals(written)
        self._tracer.record(
            torch.ops.higher_order.while_loop, (*graphs, initial, builder.passed_in(operands)), {}, (ended, *finals)
        )
        return self._after(finals, written, step)

    def _settle(self, tensors: Sequence[Tensor]) -> tuple[Region, list[Node], Step, list[Tensor]]:
        tracer = self._tracer
        tracer.attempt.cut_gradients(self._site, tensors)
        for _ in range(_MOST_TRACES):
            region = Region()
            try:
                with tracing_in(tracer, region, without_example=self._site):
                    fakes = [self._general(one) for one in self._carried.values()]
                    fakes += [self._make(one.dtype, one.device, one.shape[1:]) for one in tensors]
                    arguments = [tracer.builder.placeholder("carried", fake) for fake in fakes]
                    tracer.assumptions.pending_fresh_unbacked_symbols.clear()
                    given = self._values(fakes)
                    step = self._body(given, fakes[len(given) :])
                    following = {key: step.changes.get(key, (None, value))[1] for key, value in given.items()}
                    widened = self._widened(step, given, following)
                    if widened == self._carried:
                        return region, arguments, step, [as_result(one) for one in following.values()]
            except Exception:
                region.discard()
                raise
            region.discard()
            self._carried = {key: self._from_outside(one) for key, one in widened.items()}
        raise Mismatch("more general after every step")

    def _widened(self, step: Step, given: Mapping[Hashable, Any], following: Mapping[Hashable, Any]) -> Any:
        widened = {key: _widen(one, given[key], following[key]) for key, one in self._carried.items()}
        for key, (initial, value) in step.changes.items():
            if key not in widened:
                widened[key] = _widen(_exactly(value if initial is UNUSED else initial, initial), initial, value)
        return widened

    def _from_outside(self, carried: _Carried) -> _Carried:
        pairs = zip(carried.shape, carried.sizes, strict=True)
        return replace(carried, shape=tuple(one if self._tracer.builder.reaches(size) else None for one, size in pairs))

    def _general(self, carried: _Carried) -> Tensor:
        """Make a tensor that stands for a carried value after any number of steps."""
        pairs = zip(carried.shape, carried.sizes, strict=True)
        shape = [self._tracer.assumptions.new_size() if known is None else size for known, size in pairs]
        return self._make(carried.dtype, carried.device, shape)

    def _values(self, tensors: Sequence[Tensor]) -> dict[Hashable, Any]:
        """Return the carried values that some tensors hold."""
        values: dict[Hashable, Any] = {}
        for (key, carried), tensor in zip(self._carried.items(), tensors, strict=False):
            values[key] = tensor.item() if carried.is_number else tensor
            if carried.is_not_negative:
                self._tracer.assumptions.bounded_like(values[key], [0, None])
            if isinstance(carried.initial, Tensor):
                self._tracer.sharing.may_be(tensor, [self._tracer.fakes.twin(carried.initial)], self._site)
        return values

    def _written(self, region: Region, arguments: Sequence[Node], step: Step) -> Sequence[Tensor]:
        """Return the tensors from outside that the body writes to. They are carried too."""
        self._tracer.sharing.read(node.meta["val"] for node in region.outer_nodes())
        written = written_from_outside(self._tracer, [region])
        changed = (value for pair in step.changes.values() for value in pair)
        self._tracer.attempt.cut_gradients(self._site, (*written, *changed, *step.rows))
        passed_on = [value for _, value in step.changes.values() if isinstance(value, Tensor)]
        storages = [storage_id(self._tracer.fakes.twin(one)) for one in passed_on]
        is_carried_written = any(storage_id(node.meta["val"]) in region.written for node in arguments)
        storages += [storage_id(self._tracer.fakes.twin(one)) for one in step.rows]
        is_shared = len(set(storages)) < len(storages) or any(map(self._tracer.builder.reaches, passed_on))
        if (is_carried_written and is_shared) or any(storage_id(one) in storages for one in written):
            raise Mismatch("written to in place while another variable may be the same tensor")
        return written

    def _initial(self, written: Sequence[Tensor]) -> list[Tensor]:
        def value(carried: _Carried) -> Any:
            if carried.initial is not UNUSED:
                return carried.initial
            shape = [0 if known is None else size for known, size in zip(carried.shape, carried.sizes, strict=True)]
            return torch.zeros(shape, dtype=carried.dtype, device=carried.device)

        return [as_result(one) for one in (*map(value, self._carried.values()), *written)]

    def _finals(self, written: Sequence[Tensor]) -> list[Tensor]:
        finals = list(map(self._general, self._carried.values()))
        return finals + [self._make(one.dtype, one.device, one.shape) for one in written]

    def _after(self, finals: Sequence[Tensor], written: Sequence[Tensor], step: Step) -> dict[Hashable, Any]:
        for tensor, value in zip(written, finals[len(self._carried) :], strict=True):
            tensor.copy_(value)
        values = self._values(finals)
        for key, (initial, last) in step.changes.items():
            parts = step.rows if initial is UNUSED else ()
            if sources := [self._tracer.fakes.twin(one) for one in (initial, last, *parts) if isinstance(one, Tensor)]:
                self._tracer.sharing.may_be(values[key], sources, self._site)
        return values

    def _make(self, dtype: torch.dtype, device: torch.device, shape: Sequence[Any]) -> Tensor:
        return self._tracer.fakes.make(Layout.contiguous(dtype, device, shape))


class VariesInShape(Exception):
    """A carried tensor changes its shape, which only a `while_loop` allows."""


def _exactly(value: Any, initial: Any) -> _Carried:
    if isinstance(value, Tensor):
        return _Carried(value.dtype, value.device, _expressions(value), False, False, initial, tuple(value.shape))
    if (dtype := number_dtype(value)) is None:
        raise Mismatch(f"another {type(value).__name__} after each step")
    return _Carried(dtype, torch.device("cpu"), (), True, _is_not_negative(value), initial, ())


def _widen(carried: _Carried, given: Any, value: Any) -> _Carried:
    """Return what is still known of a carried value, now that a step has turned `given` into `value`."""
    new = _exactly(value, carried.initial)
    if (new.dtype, new.device, new.is_number, len(new.shape)) != (
        *(carried.dtype, carried.device, carried.is_number),
        len(carried.shape),
    ):
        raise Mismatch.between(given, value)
    before = _expressions(given) if isinstance(given, Tensor) else carried.shape
    shape = tuple(
        known if old == size else None for known, old, size in zip(carried.shape, before, new.shape, strict=True)
    )
    return replace(carried, shape=shape, is_not_negative=carried.is_not_negative and new.is_not_negative)


def _expressions(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(map(expression_of, tensor.shape))


def _is_not_negative(number: Any) -> bool:
    return number_dtype(number) == torch.int64 and statically_known_true(number >= 0)
