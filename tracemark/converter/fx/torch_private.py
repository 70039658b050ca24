"""The private and experimental names of torch that Tracemark uses.

Any release of torch may move or change them, so this is the place to look after an upgrade. Ruff bans them elsewhere.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import _prims_common as prims_common
from torch._C import DisableTorchFunction, DispatchKey, TensorBase
from torch._C import _AutoDispatchBelowADInplaceOrView as BelowAutograd
from torch._C import _dispatch_has_kernel_for_dispatch_key as has_kernel_for_dispatch_key
from torch._C import _set_grad_enabled as set_grad_enabled
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._export.non_strict_utils import _flatten_dynamic_shapes as flatten_dynamic_shapes
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler as NonStrictTorchFunctionHandler
from torch._export.serde import schema, serialize
from torch._export.serde.union import _Union as SchemaUnion
from torch._export.utils import _compiling_state_context as compiling_state_context
from torch._library.custom_ops import CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch.export._trace import _ignore_backend_decomps as ignore_backend_decomps
from torch.export.dynamic_shapes import _IntWrapper as IntWrapper
from torch.export.pt2_archive import _package as pt2_package
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "TRACING",
    "BelowAutograd",
    "ConstantSource",
    "CustomOpDef",
    "DimDynamic",
    "DisableTorchFunction",
    "DispatchKey",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "InstructionTranslator",
    "IntWrapper",
    "NonStrictTorchFunctionHandler",
    "OpOverload",
    "OpOverloadPacket",
    "PythonPrinter",
    "SchemaUnion",
    "ShapeEnv",
    "TensorBase",
    "TorchDispatchMode",
    "TreeSpec",
    "compiling_state_context",
    "decomposition_table",
    "disable_current_modes",
    "enable_python_dispatcher",
    "fake_tensor",
    "flatten_dynamic_shapes",
    "free_unbacked_symbols",
    "get_proxy_mode",
    "get_proxy_slot",
    "has_kernel_for_dispatch_key",
    "ignore_backend_decomps",
    "is_fake",
    "make_fx",
    "prims_common",
    "pt2_package",
    "schema",
    "serialize",
    "set_grad_enabled",
    "sym_log2",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

sym_log2 = torch._sym_log2  # type: ignore[attr-defined]

TRACING = threading.RLock()
"""While torch traces, it changes `nn.Module`, built-in functions and its own flags for the whole process.

So this is held to trace, and also to run a user's module, whose calls would land in another thread's trace.
"""


def operator_name(target: object) -> str:
    """Return "add" for `aten.add.Tensor`, or "" if the target is not an operator."""
    return getattr(target, "_opname", "")


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def can_decompose(op: OpOverload) -> bool:
    return bool(op._can_decompose())


def set_python_kernel(op: OpOverload, key: DispatchKey, kernel: Callable[..., Any]) -> None:
    op.py_kernels[key] = kernel
    op._dispatch_cache.clear()


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that is equal for tensors which share a storage, even if they hold no data."""
    return int(tensor.untyped_storage()._cdata)


def guards_of(program: torch.export.ExportedProgram) -> list[str]:
    """Return the conditions that the export recorded on its inputs, as Python expressions."""
    return program._guards_code
