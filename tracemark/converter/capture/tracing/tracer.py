"""The tracer, which sees each operator that a model calls and adds it to a graph.

It sits below autograd, where an operator such as `linear` arrives whole. The module keeps its own weights, which are
neither read nor written: each operator gets their fake twins.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from tracemark.converter.capture.call_stacks import WITHOUT_AUTOCAST_KEY, CallStacks
from tracemark.converter.capture.source_files import Line
from tracemark.converter.capture.tracing.assumptions import Assumptions
from tracemark.converter.capture.tracing.autocast import Autocast, is_eligible
from tracemark.converter.capture.tracing.example_values import ExampleValues, NoExampleValue, inputs_behind
from tracemark.converter.capture.tracing.fakes import PLAIN_TYPES, Fakes, leave_to_subclass
from tracemark.converter.capture.tracing.graphs import Meta
from tracemark.converter.capture.tracing.inputs import Inputs
from tracemark.converter.capture.tracing.layouts import SYMBOLIC
from tracemark.converter.capture.tracing.numbers import as_scalar, following_arithmetic
from tracemark.converter.capture.tracing.plan import CAUGHT, Attempt, Plan, Retrace
from tracemark.converter.capture.tracing.sharing import Sharing
from tracemark.converter.fx import schemas
from tracemark.converter.fx.schemas import aten
from tracemark.converter.fx.torch_private import (
    FakeTensor,
    GuardOnDataDependentSymNode,
    HigherOrderOperator,
    OpOverload,
    TorchDispatchMode,
    schema_of,
    statically_known_true,
    storage_id,
    tree_leaves,
    unbacked_bindings,
)
from tracemark.converter.shapes.input_sizes import TRACING_LOWER_BOUND

_DEVICE = torch.ops.prim.device.default
_LOOPS_OVER_AN_AXIS = (aten.unbind.int, aten.split.Tensor)
_ONE_SIDED = (
    "the model was converted only for what this expression gave on the example, and here it gives another value"
)

_active = threading.local()


@dataclass(frozen=True, slots=True)
class Guard:
    """Something that a trace assumed of its input sizes."""

    expression: sympy.Basic
    lines: list[Line]
    reason: str
    """Why the line could not be kept for all sizes, if that was tried."""
    fixed: set[sympy.Symbol]
    """The sizes that had become constants once it was assumed."""
    is_torchs_own: bool = False
    """Whether torch assumed it to work out an operator's result, so that the model's Python did not see it."""


class _Asked(GuardOnDataDependentSymNode):
    """An operator needs a value that depends on the data."""


def current_tracer() -> "Tracer | None":
    """Return the tracer that is running in this thread, if any."""
    return getattr(_active, "tracer", None)


class Tracer(TorchDispatchMode):
    """One attempt to trace a module. If it follows an `earlier` one, it has that one's sizes and knows its shapes."""

    def __init__(self, module: nn.Module, stacks: CallStacks, plan: Plan, earlier: "Tracer | None" = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.stacks, self.plan, self.attempt = stacks, plan, Attempt(plan)
        # A later trace is only compared with the first, and so needs no locations.
        self._meta: Callable[[], Meta] = dict if earlier else stacks.meta
        self.assumptions: Assumptions = earlier.assumptions if earlier else Assumptions()
        self.fakes: Fakes = earlier.fakes if earlier else Fakes(self.assumptions)
        self.inputs: Inputs = Inputs(module, self.fakes, self.assumptions, earlier.inputs.variables if earlier else {})
        self.builder = self.inputs.builder
        self.examples = ExampleValues(self.builder, self.inputs.examples)
        self.sharing = Sharing(self.inputs.examples, self.attempt.give_up)
        self.guards: list[Guard] = []
        self.left_out: dict[tuple[Line, ...], str] = {}
        """For each place where only the example's case was kept: the reason, if there is more to say."""
        self.without_example: object = None
        """The innermost site that is being traced for more than the example, such as a loop's."""
        self._autocast = Autocast()
        self._just_made: object = None
        self._op: OpOverload | None = None
        self._operands: Any = ()
        self._has_guessed = False
        self._assertions: list[sympy.Basic] = []
        self._abbreviations: dict[sympy.Basic, Any] = {}
        self._answers: dict[sympy.Basic, sympy.Basic] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Spare each operator torch's wrapper that turns compiling off, which it is already."""
        return False

    @contextmanager
    def running(self) -> Iterator[None]:
        _active.tracer, self.assumptions.listener = self, self
        try:
            with following_arithmetic(self.assumptions, self._locate, self._abbreviate), self.fakes.mode, self:
                yield
        finally:
            _active.tracer = self.assumptions.listener = None

    def begin_call(self) -> None:
        """Note that the model calls a torch function, whose operators follow."""
        self._autocast.observe()
        self._just_made = None

    def leave_out(self, reason: str) -> None:
        """Note that the present line is converted only as it ran on the example."""
        self.left_out.setdefault(tuple(self.stacks.lines()), reason)

    def require(self, truth: Any, message: str, meta: Meta | None = None) -> None:
        """Have a run fail unless a symbolic or plain bool is true, and rely on it from here on."""
        self.builder.check(truth, message, meta or self.stacks.meta())
        self.assumptions.take_for_granted(truth)

    def expect(self, truth: torch.SymBool, message: str, error: str) -> bool:
        """Return whether a test holds whose failure raises the named error. Unless that is caught, it is required."""
        if self.plan.is_caught(error):
            with self.attempt.because(CAUGHT):
                return bool(truth)
        self.require(truth, message)
        return True

    def example_of(self, number: Any) -> Any:
        """Return the value that a symbolic number has for the example."""
        node = self.builder.operand(number, self.stacks.meta())
        return self.examples.of(node) if isinstance(node, torch.fx.Node) else node

    def record(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any) -> None:
        """Add a call to the graph, with the checks that its results need."""
        meta, bindings = self._meta(), unbacked_bindings(self.assumptions, results)
        if self._autocast.is_turned_off:
            meta["custom"] = {**meta.get("custom", {}), WITHOUT_AUTOCAST_KEY: True}
        self._check_assertions(meta)
        node = self.builder.call(target, args, kwargs, results, meta)
        if bindings:
            node.meta["unbacked_bindings"] = bindings
        self._check_assertions(meta)
        # Any others are about sizes that exist only inside torch's own rule for the operator.
        self._assertions.clear()

    def note_use(self, values: Any) -> None:
        if self.sharing.is_uncertain:
            self.sharing.read(one for one in tree_leaves(values) if isinstance(one, FakeTensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE:
            return args[0].fake_device
        kwargs = kwargs or {}
        if self.attempt.is_abandoned:
            raise Retrace
        if any(kind not in PLAIN_TYPES for kind in types):
            return leave_to_subclass(self, func, args, kwargs)
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if func is aten.is_nonzero.default:
            with self:
                return bool(truth_of_tensor(args[0]))
        if func is aten.lift_fresh.default:
            results = self.fakes.run(func, args, kwargs)
            self.record(aten.lift_fresh_copy.default, args, kwargs, results)
            return results
        if func is aten.detach.default and args[0] is self._just_made:
            # A function such as `zeros` detaches its result only because the tracer holds it too.
            return args[0]
        args, kwargs = map_aggregate((args, kwargs), self._fake)
        if dtype := self._autocast.dtype_inside(func, args, kwargs):
            args, kwargs = map_aggregate((args, kwargs), lambda one: self._cast(one, dtype))
        self.note_use((args, kwargs))
        self._note_writes(func, args, kwargs)
        results = self._run(func, args, dict(kwargs))
        is_query = schema_of(func).returns and isinstance(results, (*SYMBOLIC, bool, int, float, complex, torch.dtype))
        if not is_query or self.assumptions.pending_fresh_unbacked_symbols:
            self.record(func, args, kwargs, results)
        self._just_made = None if args and isinstance(args[0], Tensor) else results
        # An operator such as `to` may give back the very weight that it got.
        return self.fakes.originals.get(id(results), results)

    @property
    def is_in_operator(self) -> bool:
        return self._op is not None

    def guarded(self, guard: sympy.Basic) -> None:
        if self._op is None or self._op in _LOOPS_OVER_AN_AXIS:
            self._try_rewriting(is_about_sizes=True)
        fixed = {one for one in self.assumptions.replacements if self.assumptions.replace(one).is_number}
        self.guards.append(Guard(guard, self.stacks.lines(), self.attempt.reason, fixed, self._op is not None))

    def asserted(self, condition: sympy.Basic) -> None:
        self._assertions.append(condition)
        if self._op is None:
            self._check_assertions(self.stacks.meta())

    def answer(self, question: sympy.Basic) -> sympy.Basic:
        if self._op is not None:
            self._has_guessed = True
            if (answer := self._answers.get(question, _for_large_sizes(question, self._operands))) is not None:
                return answer
            raise _Asked(question, f"{self._op} needs a value that depends on the data")
        self._try_rewriting(is_about_sizes=False)
        return self._answer_as_example(question)

    def _answer_as_example(self, question: sympy.Basic) -> sympy.Basic:
        """Return the example's value of an expression, and have any run fail in which it has another."""
        if self.without_example and not isinstance(self.without_example, HigherOrderOperator):
            self.attempt.give_up(self.without_example, f"{self.stacks.location()} needs a Python value that can differ")
        if not self.builder.can_compute(question):
            raise NoExampleValue("the operator cannot work out its result's shape")
        number, meta = self.builder.computed(question), self.stacks.meta()
        node = self.builder.operand(number, meta)
        on_inputs, on_data = inputs_behind(node, set(self.inputs.arguments))
        if on_data and isinstance(number, torch.SymFloat):
            raise NoExampleValue("a float that differs for nearly every input is used where only a constant can be")
        value = self.examples.of(node)
        is_truth = isinstance(number, torch.SymBool)
        self.require((number if value else torch.sym_not(number)) if is_truth else number == value, _ONE_SIDED, meta)
        # torch's own layers look at masks that the model has built from sizes, and always find the same.
        if on_data or (on_inputs and not self.stacks.is_in_torch()):
            self.leave_out(self.attempt.reason)
        return sympy.sympify(value)

    def _try_rewriting(self, is_about_sizes: bool) -> None:
        if (frame := self.stacks.model_frame()) and self.plan.rewrite(frame, is_about_sizes):
            self.attempt.retrace()

    def _locate(self) -> Meta | None:
        return self._meta() if self._op is None and current_tracer() is self else None

    def _abbreviate(self, number: Any) -> Any:
        """Return a symbol for a number, which is from then on treated like one that is read from data."""
        symbol: Any = self._abbreviations.get(expression := number.node.expr)
        if symbol is None or not self.builder.reaches(symbol):
            symbol = self._abbreviations[expression] = as_scalar(number, torch.int64).item()
            self.assumptions.note_example(symbol, number)
        return symbol

    def _fake(self, value: Any) -> Any:
        if isinstance(value, torch.ScriptObject):
            raise NotImplementedError("it passes a C++ object to an operator. Pass the tensors inside it instead")
        if isinstance(value, FakeTensor) and value.fake_mode is not self.fakes.mode:
            self.builder.node_of(value)
        return self.fakes.twin(value) if isinstance(value, Tensor) else value

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        if not is_eligible(value) or value.dtype == dtype:
            return value
        return self.__torch_dispatch__(aten.to.dtype, (), (value, dtype))

    def _run(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        self._answers.clear()
        while True:
            self._op, self._operands = op, (args, kwargs)
            try:
                return self.fakes.run(op, args, kwargs)
            except _Asked as asked:
                self._op = None
                if op in _LOOPS_OVER_AN_AXIS:
                    self._try_rewriting(is_about_sizes=True)
                self.assumptions.pending_fresh_unbacked_symbols.clear()
                self._answers[asked.cond] = self._answer_as_example(asked.cond)
            finally:
                self._op = None
                if self._has_guessed:
                    # The model's own Python must not be given these answers.
                    self.assumptions.forget_answers()
                    self._has_guessed = False

    def _note_writes(self, op: OpOverload, args: Any, kwargs: Any) -> None:
        if schemas.changes_shape_in_place(op) and self.builder.node_of(args[0]).graph is not self.builder.region.graph:
            raise NotImplementedError(
                "it reshapes, in place, a tensor from outside its branch or loop. Take a view instead"
            )
        if names := schemas.written_parameters(op):
            bound = schemas.bind(op, args, kwargs)
            for tensor in filter(torch.is_tensor, tree_leaves([bound[name] for name in names])):
                self.builder.region.written.add(storage := storage_id(tensor))
                self.fakes.forget_measurements(storage)
                self.sharing.write(storage)

    def _check_assertions(self, meta: Meta) -> None:
        for condition in [one for one in self._assertions if self.builder.can_compute(one)]:
            self._assertions.remove(condition)
            message = f"a number that is read from the data does not meet this line's condition {condition}"
            self.builder.check(self.builder.computed(condition), message, meta)


def _for_large_sizes(question: sympy.Basic, operands: Any) -> sympy.Basic | None:
    """Return the answer to an operator's question if it is the same whenever its operands' sizes are 2 or more.

    torch asks such questions to choose strides, and takes as much of every input size. Lowerings do not rely on it.
    """
    numbers = (one for leaf in tree_leaves(operands) for one in (leaf.shape if isinstance(leaf, Tensor) else [leaf]))
    sizes = {one.node.expr for one in numbers if isinstance(one, torch.SymInt) and statically_known_true(one >= 0)}
    large = {size: TRACING_LOWER_BOUND + sympy.Dummy(integer=True, nonnegative=True) for size in sizes}
    answer = question.xreplace({size: value for size, value in large.items() if size.free_symbols})
    return answer if answer in (sympy.true, sympy.false) else None


def truth_of_tensor(tensor: Tensor) -> Any:
    """Return `bool(tensor)` as a symbolic bool, or as a plain one if the tensor is a literal."""
    torch._check(tensor.numel() == 1, lambda: "Boolean value of Tensor with more or less than one value is ambiguous")
    return (tensor if tensor.dtype == torch.bool else tensor != 0).reshape(()).item()
