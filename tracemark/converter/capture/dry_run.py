"""Runs a module or its exported graph without data, and tells whether two runs compute the same thing.

Each tensor gets a *term*: a number that stands for the operators and arguments that produced it. Tensors with one term
are equal whatever the data is, so comparing two runs proves more than running them on an example would.
"""

import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, Protocol, TypeAlias

import sympy
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.node import map_aggregate

from tracemark.converter.capture.module_state import Attribute, restoring
from tracemark.converter.capture.substitutes import Substituting
from tracemark.converter.capture.torch_patches import as_in_an_export
from tracemark.converter.capture.tracing.fakes import PLAIN_TYPES, Fakes, leave_to_subclass
from tracemark.converter.capture.tracing.layouts import SYMBOLIC
from tracemark.converter.capture.tracing.tracer import truth_of_tensor
from tracemark.converter.fx.graphs import placeholders, user_inputs
from tracemark.converter.fx.schemas import aten, functional_twin, has_out
from tracemark.converter.fx.torch_private import (
    BelowAutograd,
    FakeTensor,
    NonStrictTorchFunctionHandler,
    OpOverload,
    ShapeEnv,
    TorchDispatchMode,
    disable_current_modes,
    schema_of,
    storage_id,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)

Terms = dict[Hashable, int]
"""The number of each term seen so far. Runs that are to be compared share one."""

_LITERALS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
_PLACEMENT = ("device", "layout", "pin_memory")
_MOST_PATHS = 8
"""The most ways through a module's tests of data that are tried."""

Sizes: TypeAlias = Mapping[str, int]
"""Input sizes by the name of torch's symbol. A size that is left out is the example's."""

Outcome: TypeAlias = Hashable | None
"""The terms of all that a call returns and writes, or None if the call fails."""


class Retracer(Protocol):
    def __call__(self, sizes: Sizes | None, may_change: Collection[Attribute] | None = None) -> bool:
        """Trace a module as it is now, and tell whether that gives the graph that it gave before.

        Given some sizes, answer the module's comparisons of sizes as they would be answered there. Given the attributes
        that `may_change`, require that no other does.
        """


class DryRun(TorchDispatchMode):
    """Follows each operator on fake tensors. The model's own tensors are neither read nor written.

    What a storage holds is one term, and a tensor is a view of that. So views and in-place writes need no rules.

    If the module tests its data, the answer is the one that is `checked` for that term, or else the next of the
    `guesses`, which is extended with False. Without any, the run fails.
    """

    supports_higher_order_operators = True

    def __init__(self, terms: Terms, checked: dict[int, bool] | None = None, guesses: list[bool] | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._terms, self._checked, self._guesses = terms, {} if checked is None else checked, guesses
        self._guessed = count()
        self._truths: dict[sympy.Basic, tuple[int, bool]] = {}
        self._shape_env = ShapeEnv()
        self._fakes = Fakes(self._shape_env)
        self._contents: dict[int, int] = {}
        self._copied_from: dict[int, int] = {}
        self._real_storages: dict[int, int] = {}
        self._kept: list[Any] = []
        self._draws = count()
        self.numbers_read: list[int] = []
        """The term of each number that was read out of a tensor."""
        self.written: set[int] = set()
        """The `storage_id` of each real tensor that the run would have written to."""

    @contextmanager
    def running(self) -> Iterator[None]:
        """Show a model inside the block what it sees while it is exported, but with sizes that are plain numbers."""
        with (
            warnings.catch_warnings(action="ignore"),
            as_in_an_export(),
            # Below autograd, operators such as `linear` arrive whole, and real tensors keep their version.
            BelowAutograd(),
            Substituting(),
            NonStrictTorchFunctionHandler(),
            self._fakes.mode,
            self,
        ):
            yield

    def input(self, name: Hashable, example: Tensor, shape: Sequence[int]) -> Tensor:
        """Make a tensor of that shape, with the example's dtype and order of axes. Inputs of one name are equal."""
        order = sorted(range(example.ndim), key=example.stride, reverse=True)
        tensor = torch.empty_permuted(shape, order, dtype=example.dtype, device=example.device)
        self._contents[storage_id(tensor)] = self._number("input", name)
        return tensor

    def term(self, value: Any) -> Hashable:
        """Return a key that two values share if they are equal whatever the data is."""
        if isinstance(value, list | tuple):
            return tuple(map(self.term, value))
        if not isinstance(value, Tensor):
            # The spelling tells 1 from 1.0.
            return repr(value)
        if _is_empty(value):
            return self._number("empty", value.dtype, repr(value.shape))
        steps = [(size, step) for size, step in zip(value.shape, value.stride(), strict=True) if repr(size) != "1"]
        view = repr((value.shape, steps, value.storage_offset(), value.dtype, value.is_conj(), value.is_neg()))
        term = self._number(self._held_by(value), view)
        return self._copied_from.get(term, term)

    def forget_writes(self, storages: set[int]) -> None:
        """Give these real tensors their first values again."""
        for storage in storages:
            self._contents.pop(storage, None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        if func is torch.ops.higher_order.cond:
            return self._cond(*args)
        if not isinstance(func, OpOverload):
            raise NotImplementedError(f"{func} cannot be followed")
        if any(kind not in PLAIN_TYPES for kind in types):
            return leave_to_subclass(self, func, args, kwargs)
        if func in _LITERALS:
            return self._literal(func, args[0])
        if func is aten.is_nonzero.default and self._guesses is not None:
            return self._answer(args[0], self._guesses)
        if func is aten._assert_scalar.default and isinstance(args[0], torch.SymBool):
            self._checked.update(filter(None, [self._truths.get(args[0].node.expr)]))
        args, kwargs = map_aggregate((args, kwargs), self._twin)
        options = tuple((name, self.term(one)) for name, one in kwargs.items() if name not in _PLACEMENT)
        draw = next(self._draws) if torch.Tag.nondeterministic_seeded in func.tags else None
        _check_cast(func, args, kwargs)
        operands = self.term(args)
        call, results = self._number(func, operands, options, draw), self._fakes.run(func, args, kwargs)
        self._shape_env.pending_fresh_unbacked_symbols.clear()
        if func is aten.cat.default and (only := _only_part(args[0], results)) is not None:
            return self._copy(only)
        if func is aten.clone.default and results.stride() == args[0].stride():
            return self._copy(args[0])
        self._hold(call, results)
        for index, tensor in enumerate(_written_by(func, args, kwargs)):
            self._contents[self._storage(tensor)] = self._number(call, "written", index)
            self._fakes.forget_measurements(storage_id(tensor))
            self.written.update({self._storage(tensor)} & set(self._real_storages.values()))
        if func is aten.copy_.default and isinstance(args[1], Tensor) and _alike(args[0], args[1]):
            self._copied_from[self.term(args[0])] = operands[1]  # type: ignore[index]
        return self._fakes.originals.get(id(results), results)

    def _answer(self, test: Tensor, guesses: list[bool]) -> bool:
        with self:
            truth = truth_of_tensor(test)
        if isinstance(truth, bool):
            return truth
        if (answer := self._checked.get(self.numbers_read[-1])) is not None:
            return answer
        if (position := next(self._guessed)) == len(guesses):
            guesses.append(False)
        if position >= _MOST_PATHS:
            raise NotImplementedError("the module tests its data too often")
        return guesses[position]

    def _hold(self, call: int, results: Any) -> None:
        """Record what each new storage among the results holds."""
        # A storage that was freed could lend its id to another.
        self._kept.append(results)
        for index, result in enumerate(tree_leaves(results)):
            if isinstance(result, SYMBOLIC):
                self.numbers_read.append(call)
                if isinstance(result, torch.SymBool):
                    self._truths |= {result.node.expr: (call, True), sympy.Not(result.node.expr): (call, False)}
            elif isinstance(result, Tensor) and storage_id(result) not in self._real_storages:
                self._contents.setdefault(storage_id(result), self._number(call, index))

    def _cond(self, predicate: Any, *rest: Any) -> Any:
        *branches, operands = rest
        with self:
            if isinstance(predicate, bool | int):
                return branches[not predicate](*operands)
            sides = [branch(*operands) for branch in branches]
        results = tree_map_only(Tensor, torch.empty_like, sides[0])
        self._hold(self._number("cond", self.term([predicate, *map(tree_leaves, sides)])), results)
        return results

    def _literal(self, lift: Callable[[Tensor], Tensor], literal: Tensor) -> Tensor:
        with disable_current_modes():
            term = self._number("literal", literal.dtype, repr(literal.tolist()))
        self._hold(term, result := lift(literal))
        return result

    def _copy(self, source: Tensor) -> Tensor:
        """Make a tensor with the source's term and a storage of its own."""
        storage = source.new_empty(source.untyped_storage().nbytes() // source.element_size())
        self._kept.append(storage)
        self._contents[storage_id(storage)] = self._held_by(source)
        return storage.as_strided(source.shape, source.stride(), source.storage_offset())

    def _twin(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or isinstance(value, FakeTensor):
            return value
        twin = self._fakes.twin(value)
        self._real_storages[storage_id(twin)] = storage_id(value)
        return twin

    def _held_by(self, tensor: Tensor) -> int:
        storage = self._storage(tensor)
        return self._contents[storage] if storage in self._contents else self._number("weight", storage)

    def _storage(self, tensor: Tensor) -> int:
        return self._real_storages.get(storage_id(tensor), storage_id(tensor))

    def _number(self, *parts: Hashable) -> int:
        return self._terms.setdefault(parts, len(self._terms))


class DryRunner:
    """Calls a module or its exported graph in dry runs. Two calls with equal outcomes compute the same thing."""

    def __init__(self, module: nn.Module, program: ExportedProgram, retracer: Retracer | None = None) -> None:
        self.module, self.program, self.retracer = module, program, retracer
        self.tensors: dict[str, Any] = {**program.constants, **program.state_dict}
        self._terms: Terms = {}
        self._checked: dict[int, bool] = {}
        self._buffer_names = [name for name, _ in module.named_buffers(remove_duplicate=False)]

    def new_run(self) -> DryRun:
        return DryRun(self._terms)

    def module_call(self, sizes: Sizes) -> Outcome:
        """Return the outcome of the module's first call, and leave the module as it was.

        A test of data goes the way that an earlier `graph_call` checked for. Any other must make no difference.
        """
        outcomes: list[Outcome] = []
        paths: list[list[bool]] = [[]]
        for guesses in paths:
            given = len(guesses)
            with restoring(self.module):
                outcomes.append(self.call_module(DryRun(self._terms, self._checked, guesses), sizes, 0))
            paths += [[*guesses[:position], True] for position in range(given, len(guesses))]
            if outcomes[-1] is None or outcomes[-1] != outcomes[0] or len(paths) > _MOST_PATHS:
                return None
        return outcomes[0]

    def runs(self) -> bool:
        """Return whether the module, with the attributes that it has now, still gets through a call on its example."""
        return self.retracer(None) if self.retracer else self.module_call({}) is not None

    def graph_call(self, sizes: Sizes) -> Outcome:
        self._checked.clear()
        return self._call(self._run_graph, DryRun(self._terms, self._checked), sizes, 0)

    def call_module(self, run: DryRun, sizes: Sizes, number: int) -> Outcome:
        """Make one of a series of calls, whose `number` gives it its own inputs. Attributes stay as it sets them."""
        return self._call(self._run_module, run, sizes, number)

    def _call(self, function: Callable[[list[Any]], Any], run: DryRun, sizes: Sizes, number: int) -> Outcome:
        try:
            with run.running():
                inputs = self._inputs(run, sizes, number)
                results = tree_leaves(function(inputs))
                buffers = dict(self.module.named_buffers(remove_duplicate=False))
                # A module can assign a buffer where its graph writes into it.
                others = (one for name, one in self.tensors.items() if name not in self._buffer_names)
                kept = [*map(buffers.get, self._buffer_names), *others]
                return run.term([results, inputs, kept]), tuple(run.numbers_read)
        except Exception:
            return None

    def _run_module(self, inputs: list[Any]) -> Any:
        args, kwargs = tree_unflatten(inputs, self.program.call_spec.in_spec)
        return self.module(*args, **kwargs)

    def _run_graph(self, inputs: list[Any]) -> list[Any]:
        given, specs = iter(inputs), placeholders(self.program).values()
        operands = [next(given) if one.kind == InputKind.USER_INPUT else self.tensors[str(one.target)] for one in specs]
        results = zip(self.program.graph_module(*operands), self.program.graph_signature.output_specs, strict=True)
        return [result for result, spec in results if spec.kind == OutputKind.USER_OUTPUT]

    def _inputs(self, run: DryRun, sizes: Sizes, number: int) -> list[Any]:
        def size(one: Any) -> Any:
            if not isinstance(one, torch.SymInt):
                return one
            examples, expression = one.node.shape_env.backed_var_to_val, one.node.expr
            return int(expression.subs({key: sizes.get(key.name, examples[key]) for key in expression.free_symbols}))

        inputs = []
        for one, example in zip(user_inputs(self.program), tree_leaves(self.program.example_inputs), strict=True):
            traced = one.node.meta.get("val")
            if isinstance(traced, torch.Tensor):
                inputs.append(run.input((number, one.path), example, list(map(size, traced.shape))))
            else:
                inputs.append(size(traced) if isinstance(traced, torch.SymInt) else example)
        return inputs


def _written_by(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if not schema_of(op).is_mutable or torch.Tag.inplace_view in op.tags:
        return []
    given = dict(zip((one.name for one in schema_of(op).arguments), args, strict=False)) | kwargs
    written = [given.get(one.name) for one in schema_of(op).arguments if one.alias_info and one.alias_info.is_write]
    # An empty view's term says nothing of its storage, whose contents a write to it would otherwise lose.
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Tensor) and not _is_empty(leaf)]


def _check_cast(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Fail as eager does if an in-place op cannot cast its result. Fake tensors let that pass."""
    is_in_place = torch.Tag.pointwise in op.tags and schema_of(op).is_mutable and not has_out(op)
    if is_in_place and (twin := functional_twin(op)) and not torch.can_cast(twin(*args, **kwargs).dtype, args[0].dtype):
        raise TypeError(f"{op} cannot cast its result")


def _only_part(parts: Sequence[Tensor], whole: Tensor) -> Tensor | None:
    """Return the tensor that a concatenation only copies, as when a cache is empty."""
    return next((part for part in parts if _alike(part, whole)), None)


def _is_empty(tensor: Tensor) -> bool:
    return any(size == 0 for size in tensor.shape if isinstance(size, int))


def _alike(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and repr(a.shape) == repr(b.shape)
