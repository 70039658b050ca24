"""Works out the results of operators on *fake tensors*, which have a dtype, sizes and strides but no data.

With symbolic sizes, torch takes milliseconds for one operator. Most models repeat a block, so each answer is remembered
under the operator and the layouts of its arguments. Whatever torch assumed for the first call stays assumed, so a later
one needs no guards of its own.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tracemark.converter.capture.tracing.layouts import SYMBOLIC, Layout
from tracemark.converter.capture.tracing.older_torch import corrected_call
from tracemark.converter.capture.tracing.shape_rules import NEW_TENSORS, VIEWS
from tracemark.converter.fx.schemas import changes_view_in_place, has_out, is_composite
from tracemark.converter.fx.torch_private import (
    DispatchKey,
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    SetExcludeDispatchKey,
    ShapeEnv,
    TorchDispatchMode,
    in_kernel_invocation,
    new_fake_mode,
    no_dispatch,
    no_python_dispatcher,
    schema_of,
    storage_id,
)

PLAIN_TYPES = (FakeTensor, Tensor, torch.nn.Parameter)

_META = torch.device("meta")
_MEASUREMENTS = ("nonzero_memo", "item_memo", "unique_memo", "unique_consecutive_memo")


_Rebuild = Callable[[Sequence[FakeTensor]], Any]
"""A function that gives the results of a remembered call, from the tensors among another call's arguments."""


class _Unusual(Exception):
    """The call cannot be remembered."""


class Fakes:
    """Makes the fake tensors of one trace, and runs operators on them."""

    def __init__(self, shape_env: ShapeEnv) -> None:
        self.mode: FakeTensorMode = new_fake_mode(shape_env)
        self.remembered: dict[Hashable, _Rebuild] = {}
        self.originals: dict[int, Tensor] = {}
        """The real tensor behind each twin, by the twin's id."""
        self._shape_env = shape_env
        self._twins: dict[int, FakeTensor] = {}
        self._twin_of_storage: dict[int, FakeTensor] = {}
        self._with_known_values: list[FakeTensor] = []
        self._measured: set[int] = set()

    def make(self, layout: Layout, sharing: Tensor | None = None) -> FakeTensor:
        """Make a tensor in new memory, or in that of another."""
        with no_dispatch(), no_python_dispatcher(), self._shape_env.suppress_guards():
            if sharing is None and isinstance(layout.offset, int) and not layout.offset:
                meta = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=_META)
            else:
                meta = torch.empty(0, dtype=layout.dtype, device=_META)
                storage = (meta if sharing is None else sharing).untyped_storage()
                meta.set_(storage, layout.offset, layout.shape, layout.strides)
            return FakeTensor(self.mode, meta, layout.device)

    def twin(self, tensor: Tensor) -> FakeTensor:
        """Return the fake tensor that stands for a real one, such as a weight. A fake one stands for itself."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self._twins:
            if _is_plain(tensor):
                twin = self.make(Layout.of(tensor), self._twin_of_storage.get(storage_id(tensor)))
                self._twin_of_storage.setdefault(storage_id(tensor), twin)
            else:
                twin = self.mode.from_tensor(tensor, static_shapes=True)
            self._twins[id(tensor)], self.originals[id(twin)] = twin, tensor
        return self._twins[id(tensor)]

    def snapshot(self, value: Any) -> Any:
        """Return the value as it is now, which a later `unsqueeze_` or `resize_` will not change."""
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.snapshot, value))
        if not isinstance(value, FakeTensor) or value.layout != torch.strided:
            return value
        with no_dispatch(), no_python_dispatcher():
            copy = Tensor._make_subclass(
                FakeTensor, value, False, dispatch_device=True, device_for_backend_keys=value.fake_device
            )
        vars(copy).update(vars(value), constant=None)
        return copy

    def run(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return the results of an operator whose tensor arguments are fake."""
        tensors: list[FakeTensor] = []
        try:
            key = op, _key((args, *kwargs.items()), tensors), torch.get_default_dtype()
        except _Unusual:
            return self._compute(op, args, kwargs, tensors)
        if rebuild := self.remembered.get(key):
            return rebuild(tensors)
        rule = NEW_TENSORS.get(op) or VIEWS.get(op)
        if rule and (layout := rule(*args, **kwargs)):
            results = self.make(layout, args[0] if op in VIEWS else None)
        else:
            results = self._compute(op, args, kwargs, tensors)
        if _depends_only_on_layouts(op) and not self._shape_env.pending_fresh_unbacked_symbols:
            try:
                self.remembered[key] = self._rebuilder(results, tensors, set())
            except _Unusual:
                return results
        return results

    def forget_values(self) -> None:
        """Forget the values of small literal tensors, which torch follows. Only straight-line code may rely on them."""
        while self._with_known_values:
            self._with_known_values.pop().constant = None

    def forget_measurements(self, written: int | None = None) -> None:
        """Make torch give new symbols to sizes such as a mask's count, if one was taken of the `written` storage."""
        if written is None or written in self._measured:
            self.mode.epoch += 1
            self._measured.clear()

    def _compute(self, op: OpOverload, args: Any, kwargs: Any, tensors: Sequence[FakeTensor]) -> Any:
        with decomposing_as_eager(op):
            results = corrected_call(op, *args, **kwargs)
        if self._shape_env.pending_fresh_unbacked_symbols:
            self._measured.update(storage_id(one) for one in tensors if one.layout == torch.strided)
        returned = results if isinstance(results, list | tuple) else [results]
        self._with_known_values += [one for one in returned if getattr(one, "constant", None) is not None]
        return results

    def _rebuilder(self, result: Any, tensors: Sequence[FakeTensor], new_storages: set[int]) -> _Rebuild:
        if isinstance(result, list | tuple):
            parts = [self._rebuilder(one, tensors, new_storages) for one in result]
            kind = list if isinstance(result, list) else tuple
            return lambda given: kind(part(given) for part in parts)
        if result is None:
            return lambda given: None
        # A number may have been read from one tensor's data, and says nothing of another's.
        if not isinstance(result, FakeTensor) or not _is_plain(result) or result.constant is not None:
            raise _Unusual
        layout, storage = Layout.of(result), storage_id(result)
        bases = [index for index, one in enumerate(tensors) if storage_id(one) == storage]
        if len(bases) > 1 or storage in new_storages or not _sizes_follow_from(layout, tensors):
            raise _Unusual
        if not bases:
            new_storages.add(storage)
            return partial(self._copy_of, self.snapshot(result))
        if result is tensors[bases[0]]:
            return lambda given: given[bases[0]]
        if result.dtype != tensors[bases[0]].dtype:
            raise _Unusual
        return lambda given: self._view_of(given[bases[0]], layout)

    def _copy_of(self, tensor: FakeTensor, given: object) -> FakeTensor:
        # Unlike `make`, this and `_view_of` do no arithmetic on the sizes.
        with no_python_dispatcher(), in_kernel_invocation(self.mode):
            copy = tensor._lazy_clone()
        return FakeTensor(self.mode, copy, tensor.fake_device)

    def _view_of(self, base: FakeTensor, layout: Layout) -> FakeTensor:
        with no_python_dispatcher(), in_kernel_invocation(self.mode), self._shape_env.suppress_guards():
            view = base.as_strided(layout.shape, layout.strides, layout.offset)
        return FakeTensor(self.mode, view, layout.device)


def leave_to_subclass(mode: TorchDispatchMode, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Have a tensor subclass handle an operator. In eager, it sees only the parts of a composite one."""
    if not is_composite(op):
        return NotImplemented
    with mode:
        return op.decompose(*args, **kwargs)


@contextmanager
def decomposing_as_eager(op: OpOverload) -> Iterator[None]:
    # Autograd's kernels are the ones that take a composite apart, and only they give eager's strides and views.
    if not is_composite(op):
        yield
        return
    with SetExcludeDispatchKey(DispatchKey.AutogradFunctionality, False), torch.no_grad():
        yield


@cache
def _depends_only_on_layouts(op: OpOverload) -> bool:
    reads_data = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.intersection(op.tags)
    is_plain_index = op is torch.ops.aten.index.Tensor
    changes_layout = changes_view_in_place(op) or has_out(op)
    return bool(schema_of(op).returns) and not changes_layout and (is_plain_index or not reads_data)


def _sizes_follow_from(layout: Layout, tensors: Sequence[FakeTensor]) -> bool:
    """Return whether a result has no size that torch measured earlier, from the data of a mask among the arguments."""
    is_from_data = any(isinstance(size, torch.SymInt) and size.node.hint is None for size in layout.shape)
    return not is_from_data or all(getattr(one, name) is None for one in tensors for name in _MEASUREMENTS)


def _is_plain(tensor: Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not is_special


def _key(value: Any, tensors: list[FakeTensor]) -> Any:
    """Return what an operator's results can depend on, and collect the tensors in the value."""
    if isinstance(value, FakeTensor):
        tensors.append(value)
        # Of literals, only an empty one gives nothing for a result to depend on.
        if (value.constant is not None and value.numel()) or not _is_plain(value):
            raise _Unusual
        numbers: Any = (*value.shape, *value.stride(), value.storage_offset())
        return value.dtype, value.fake_device, *[one if type(one) is int else one.node.expr for one in numbers]
    if isinstance(value, list | tuple):
        return tuple([_key(one, tensors) for one in value])
    if isinstance(value, SYMBOLIC):
        return type(value), value.node.expr
    if not isinstance(value, Hashable) or isinstance(value, torch.ScriptObject):
        raise _Unusual
    # The type tells 1 from 1.0.
    return type(value), value
