"""Makes the calls to check a conversion on, with the results that eager PyTorch gives for them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from tracemark.converter.capture.frozen_state import set_up_tensors
from tracemark.converter.capture.meta_weights import program_tensors
from tracemark.converter.capture.module_state import ModuleState, restoring
from tracemark.converter.fx.arrays import to_array, to_tensor
from tracemark.converter.fx.graphs import user_inputs
from tracemark.converter.fx.torch_private import (
    TRACING,
    TorchDispatchMode,
    operator_name,
    schema_of,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)
from tracemark.converter.importer.entry_point import Imported
from tracemark.ir.constants import Constant, holds_data, memory_key

_MOST_SAMPLES = 32

_ORDERING = ("topk", "sort", "argsort", "kthvalue", "median", "nanmedian", "mode", "argmax", "argmin", "max", "min")
_EXACT = ("clone", "_unsafe_view", "cat", "stack")
_UNWRITTEN = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


@dataclass(frozen=True, slots=True)
class Call:
    """One call of an entry point, with the outputs that eager PyTorch gives."""

    entrypoint: str
    inputs: Mapping[str, Any]
    """The inputs by name. A state that is not among them has the value that the calls before left in it."""
    expected: Mapping[str, Any]
    writes: Mapping[str, Tensor] = field(default_factory=dict)
    """What the call leaves in state for another entry point, so that an ONNX file of that one can be run alone."""
    is_repeat: bool = False
    """Whether it has the inputs of the call before."""


@dataclass(frozen=True, slots=True)
class Variation:
    """How to run eager PyTorch for a second opinion."""

    with_grad: bool = False
    """Whether to record gradients, if the export did."""
    noise: AbstractContextManager[Any] = field(default_factory=nullcontext)


Trial: TypeAlias = Sequence[Call]
"""Calls to make in turn, starting from the initial state."""

MakeTrials: TypeAlias = Callable[[Variation], Sequence[Trial]]
"""A function that runs a model in eager PyTorch, and returns the trials."""


@dataclass(frozen=True, slots=True)
class SourceModule:
    """The module behind an entry point, with its attributes as they were when it was exported."""

    module: nn.Module
    attributes: ModuleState
    had_grad: bool

    @staticmethod
    def of(module: nn.Module) -> "SourceModule":
        return SourceModule(module, ModuleState(module), torch.is_grad_enabled())


class EagerEntry:
    """Runs the module behind an entry point as it was when converted, and leaves it as it finds it."""

    def __init__(self, source: SourceModule, imported: Imported, states: Mapping[str, Constant]) -> None:
        self.source, self.name = source, imported.entry.name
        self.program: ExportedProgram = imported.request.program
        self._input_names = imported.entry.input_names[: len(self.example())]
        buffers = {one.state for one in imported.lifted if one.state}
        self._outputs = [one for one in imported.entry.outputs if one.updates not in buffers]
        self._initial = {memory_key(one.tensor): states[one.state].tensor() for one in imported.lifted if one.state}
        self._data = [(one, one.data) for one in source.attributes.tensors.values() if one.layout == torch.strided]
        own = program_tensors(self.program)
        self._initial |= {memory_key(attrgetter(one)(source.module)): own[one] for one in set_up_tensors(self.program)}

    def example(self) -> list[Any]:
        leaves = zip(tree_leaves(self.program.example_inputs), user_inputs(self.program), strict=True)
        return [leaf for leaf, one in leaves if not one.is_baked_in]

    def trial(self, inputs: Sequence[Any], calls: int, variation: Variation) -> Trial:
        """Make the same call several times over. The trial ends early if the module fails after the first."""
        with self.as_converted(), torch.set_grad_enabled(variation.with_grad and self.source.had_grad), variation.noise:
            trial = [self.call(inputs)]
            with suppress(Exception):
                trial.extend(replace(self.call(inputs), is_repeat=True) for _ in range(1, calls))
        return trial

    def call(self, inputs: Sequence[Any]) -> Call:
        # A sample ends in the values of the buffers, which the module holds itself.
        named = dict(zip(self._input_names, inputs, strict=False))
        given = {name: _copied(one, like) for (name, one), like in zip(named.items(), self.example(), strict=True)}
        dynamic = iter(given.values())
        pairs = zip(tree_leaves(self.program.example_inputs), user_inputs(self.program), strict=True)
        leaves = [leaf if one.is_baked_in else next(dynamic) for leaf, one in pairs]
        args, kwargs = tree_unflatten(leaves, self.program.call_spec.in_spec)
        results = iter(leaf for leaf in tree_leaves(self.source.module(*args, **kwargs)) if leaf is not None)
        # The outputs that follow the returned ones are the new values of inputs.
        found = {one.name: next(results, given.get(str(one.updates))) for one in self._outputs}
        return Call(self.name, named, tree_map_only(Tensor, lambda one: one.detach().clone(), found))

    @contextmanager
    def as_converted(self) -> Iterator[None]:
        """Give the module the attributes and tensors that it had when converted, for the length of the block."""
        # cuDNN computes float32 convolutions with 10 bits unless told not to.
        with (
            TRACING,
            restoring(self.source.module),
            _holding(self._data),
            torch.random.fork_rng(devices=[]),
            torch.backends.cudnn.flags(),
        ):
            self.source.attributes.restore()
            # A module may write to any of its tensors, but its parameters are too large to copy on the mere chance.
            tensors = (one for one, _ in self._data)
            exposed = (one for one in tensors if not isinstance(one, nn.Parameter) or memory_key(one) in self._initial)
            present = [(one.data, one.detach().clone()) for one in exposed if holds_data(one)]
            try:
                for tensor, _ in present:
                    _put(self._initial.get(memory_key(tensor), tensor), into=tensor)
                yield
            finally:
                for tensor, value in present:
                    _put(value, into=tensor)


def make_trials(
    entries: Mapping[str, EagerEntry],
    samples: Sequence[tuple[str, Sequence[Tensor]]],
    own_trials: MakeTrials | None,
    variation: Variation,
) -> Sequence[Trial]:
    """Call each entry point twice on its example, unless there are samples, or trials that come with the model."""
    trials = []
    for name, entry in entries.items():
        given = [inputs for sampled, inputs in samples if sampled == name][:_MOST_SAMPLES]
        trials += [entry.trial(inputs, 1, variation) for inputs in given]
        trials += [] if given or own_trials else [entry.trial(entry.example(), 2, variation)]
    if trials or not own_trials:
        return trials
    with next(iter(entries.values())).as_converted():
        return own_trials(variation)


@contextmanager
def _holding(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Lend each tensor the data that it once had, which `module.half()` or `module.cuda()` replaces."""
    moved = [(one, one.data, data) for one, data in pairs if holds_data(one) and memory_key(one) != memory_key(data)]
    try:
        for tensor, _, data in moved:
            tensor.data = data
        yield
    finally:
        for tensor, present, _ in moved:
            tensor.data = present


def _copied(value: Any, like: Any) -> Any:
    if not isinstance(like, Tensor):
        return type(like)(value)
    copy = value.detach().clone() if value is like else to_tensor(to_array(value), like)
    return copy.requires_grad_().clone() if like.requires_grad and torch.is_grad_enabled() else copy


def _put(value: Tensor, into: Tensor) -> None:
    """Copy a value into a tensor if they differ. One that cannot be written to, such as an expanded one, never does."""
    if value is not into and to_array(value).tobytes() != to_array(into).tobytes():
        with torch.inference_mode(into.is_inference()):
            into.copy_(value)


class RoundingNoise(TorchDispatchMode):
    """Disturbs each operator's results as another way of rounding might, and breaks ties at random.

    How far that moves a model's outputs is how far two right implementations of it can differ.
    """

    def __init__(self, size: float, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._size, self._generator = size, torch.Generator().manual_seed(seed)
        self.supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(func)
        if not name or name in _EXACT or func.is_view or schema_of(func).is_mutable:
            return func(*args, **(kwargs or {}))
        if name in _ORDERING:
            args = (self._disturbed(args[0], least=1e-30), *args[1:])
        elif name.startswith(("linalg_", "_linalg_")):
            args = tree_map_only(Tensor, self._disturbed, args)
        results = func(*args, **(kwargs or {}))
        if name in _UNWRITTEN:
            return results.copy_(self._noise(results) * 100)
        return tree_map_only(Tensor, self._rounded_otherwise, results)

    def _rounded_otherwise(self, result: Tensor) -> Tensor:
        # Whole numbers, such as a mask's, are exact however they are computed.
        return result if _is_whole(result) else torch.empty_like(result).copy_(self._disturbed(result))

    def _disturbed(self, tensor: Tensor, least: float = 0.0) -> Tensor:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        noise, size = self._noise(tensor), max(self._size, torch.finfo(tensor.dtype).eps)
        return (tensor * (1 + size * noise) + least * noise).to(tensor.dtype)

    def _noise(self, like: Tensor) -> Tensor:
        return (torch.rand(like.shape, generator=self._generator) * 2 - 1).to(like.device)


def _is_whole(tensor: Tensor) -> bool:
    if tensor.is_nested or not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    return not tensor.is_complex() and bool((tensor == tensor.round()).all() and tensor.abs().lt(2**20).all())
