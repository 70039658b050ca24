"""Makes an export see what `forward` assigns to buffers, parameters and `.data`.

torch follows assignments to the root module's own buffers only, and drops the others without a word.
"""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from tracemark.converter.capture.source_files import Line, is_machinery, located_error, portable_name
from tracemark.converter.fx.torch_private import (
    TensorBase,
    own_buffers,
    own_parameters,
    storage_id,
    tree_leaves,
    tree_map_only,
)
from tracemark.converter.shapes.input_sizes import example_size
from tracemark.ir.types import dtype_name

_DATA = vars(TensorBase)["data"]


@contextmanager
def tracing_assignments(root: nn.Module) -> Iterator[None]:
    """Turn each assignment to a buffer into a write to it, and raise on those that state cannot follow.

    This changes torch for the whole process, so only one thread at a time may be inside.
    """
    assignments = _Assignments(root)
    with (
        mock.patch.object(Tensor, "data", property(assignments.read_data, assignments.assign_data)),
        register_module_buffer_registration_hook(assignments.assign_buffer),
        register_module_parameter_registration_hook(assignments.assign_parameter),
        root.register_forward_hook(assignments.write_back),
    ):
        yield


class _Assignments:
    def __init__(self, root: nn.Module) -> None:
        self._root, self._thread = root, threading.get_ident()
        self._prefixes = {module: f"{path}." * bool(path) for path, module in root.named_modules()}
        self._replaced: dict[tuple[nn.Module, str], Tensor] = {}

    def read_data(self, tensor: Tensor) -> Any:
        # Tracing loses track of what `.data` gives, and follows `detach`, which gives the same.
        return tensor.detach() if self._model_line(sys._getframe(1)) else _DATA.__get__(tensor)

    def assign_data(self, tensor: Tensor, value: Tensor) -> None:
        if not (line := self._model_line(sys._getframe(1))):
            _DATA.__set__(tensor, value)
        elif storage_id(value) != storage_id(tensor) or _layout(value) != _layout(tensor):
            weights = (*self._root.named_parameters(), *self._root.named_buffers())
            what = next((repr(f"{name}.data") for name, one in weights if one is tensor), "the `.data` of a tensor")
            raise located_error(f"forward assigns {what}, which an export does not see. Write to it with copy_", line)

    def assign_buffer(self, module: nn.Module, name: str, value: Tensor | None) -> None:
        old = own_buffers(module).get(name)
        if threading.get_ident() != self._thread or module not in self._prefixes or old is None:
            return
        if _described(value) != _described(old):
            fault = f"the buffer {self._prefixes[module] + name!r}, of {_described(old)}, with {_described(value)}"
            advice = "State keeps its dtype and shape, so register the buffer with those that it will have"
            raise located_error(f"forward replaces {fault}. {advice}", self._assigning_line())
        self._replaced.setdefault((module, name), old)

    def assign_parameter(self, module: nn.Module, name: str, value: Tensor) -> None:
        """Refuse a replaced parameter, unless it is tied to another, which does the same in every call."""
        is_traced = (
            threading.get_ident() == self._thread
            and module in self._prefixes
            and own_parameters(module).get(name) is not None
        )
        if is_traced and not any(value is one for one in self._root.parameters()):
            fault = f"forward replaces the parameter {self._prefixes[module] + name!r}, which an export does not see"
            raise located_error(f"{fault}. Write to it with copy_", self._assigning_line())

    def write_back(self, root: nn.Module, inputs: Any, outputs: Any) -> Any:
        """As `forward` returns, copy each new value into the tensor that it replaced."""
        if threading.get_ident() != self._thread:
            return None
        writes = {key: old for key, old in self._replaced.items() if own_buffers(key[0])[key[1]] is not old}
        overwritten = set(map(storage_id, writes.values()))

        def preserved(tensor: Tensor) -> Tensor:
            return tensor.clone() if storage_id(tensor) in overwritten else tensor

        if any(isinstance(one, Tensor) and storage_id(one) in overwritten for one in tree_leaves(outputs)):
            outputs = tree_map_only(Tensor, preserved, outputs)
        values = [preserved(module.get_buffer(name)) for module, name in writes]
        for ((module, name), old), value in zip(writes.items(), values, strict=True):
            old.copy_(value)
            setattr(module, name, old)
        return outputs

    def _assigning_line(self) -> Line | None:
        lines = (self._model_line(frame) for frame, _ in traceback.walk_stack(sys._getframe()))
        return next(filter(None, lines), None)

    def _model_line(self, frame: FrameType) -> Line | None:
        path = frame.f_code.co_filename
        is_model = threading.get_ident() == self._thread and not is_machinery(portable_name(path))
        return (path, frame.f_lineno) if is_model else None


def _described(tensor: Tensor | None) -> str:
    return "None" if tensor is None else f"{dtype_name(tensor.dtype)}{list(map(example_size, tensor.shape))}"


def _layout(tensor: Tensor) -> str:
    return repr((tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()))
