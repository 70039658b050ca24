"""The private and experimental names of torch that Tracemark uses.

Any release of torch may move or change them, so this is the place to look after an upgrade. Ruff bans them elsewhere.
If one is missing, importing this module fails, and `support/dependencies.py` says which torch to install.
"""

# Every import here is for other modules to use.
# ruff: noqa: F401
# mypy: implicit-reexport

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any
from unittest import mock

import torch
from torch import _meta_registrations as meta_registrations
from torch import _numpy as torch_numpy
from torch import _prims_common as prims_common
from torch import _refs as references
from torch._C import DisableTorchFunction, DispatchKey, TensorBase
from torch._C import _are_functorch_transforms_active as are_functorch_transforms_active
from torch._C import _AutoDispatchBelowADInplaceOrView as BelowAutograd
from torch._C import _DisableTorchDispatch as no_dispatch
from torch._C import _dispatch_has_kernel_for_dispatch_key as has_kernel_for_dispatch_key
from torch._C import _set_grad_enabled as set_grad_enabled
from torch._C import _SetExcludeDispatchKeyGuard as SetExcludeDispatchKey
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._dynamo.source import ConstantSource, TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler as NonStrictTorchFunctionHandler
from torch._export.non_strict_utils import key_path_to_source, make_sourced_prefixes
from torch._export.serde import schema, serialize
from torch._export.serde.union import _Union as SchemaUnion
from torch._export.utils import _compiling_state_context as compiling_state_context
from torch._export.verifier import TrainingIRVerifier
from torch._functorch import config as functorch_config
from torch._library.custom_ops import CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch._subclasses.fake_tensor import in_kernel_invocation_manager as in_kernel_invocation
from torch.amp.autocast_mode import _enter_autocast as enter_autocast
from torch.amp.autocast_mode import _exit_autocast as exit_autocast
from torch.export import _trace as export_stages
from torch.export._trace import _get_non_persistent_buffers as non_persistent_buffers
from torch.export._trace import _ignore_backend_decomps as ignore_backend_decomps
from torch.export.dynamic_shapes import _DimHint as DimHint
from torch.export.dynamic_shapes import _IntWrapper as IntWrapper
from torch.export.dynamic_shapes import _tree_map_with_path as map_like_dynamic_shapes
from torch.export.pt2_archive._package import PT2ArchiveReader, _load_constants, _load_state_dict
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, make_fx
from torch.fx.experimental.sym_node import METHOD_TO_OPERATOR, SymNode, wrap_node
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    _free_unbacked_symbols_with_path,
    free_unbacked_symbols,
    statically_known_true,
)
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
from torch.utils._pytree import (
    TreeSpec,
    register_pytree_node,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges

sparse_sum = torch._sparse_sum
sym_log2 = torch._sym_log2  # type: ignore[attr-defined]
check: Callable[..., None] = torch._check
assert_async = torch._assert_async
pack_sorted = torch._pack_padded_sequence
pad_tensors = torch._C._nn.pad_sequence

# These are used only in the middle of a trace, where an AttributeError would pass for the model's own.
attrgetter(
    *("axioms", "divisible", "replacements", "var_to_range", "var_to_sources", "backed_var_to_val", "guards"),
    *("num_deferred_runtime_asserts", "pending_fresh_unbacked_symbols", "ignorable_fresh_unbacked_symbols"),
    *("_version_counter", "_prev_cache_key", "_get_key", "_maybe_evaluate_static", "_make_data_dependent_error"),
    *("evaluate_sym_node", "_evaluate_expr", "guard_or_defer_runtime_assert", "constrain_symbol_range"),
)(ShapeEnv())
_PATCHED = (
    export_stages.make_constraints,  # type: ignore[attr-defined]
    fake_tensor.should_allow_numbers_as_tensors,
    prims_common.check_contiguous_sizes_strides,
)

MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
"""The dicts in which a module keeps attributes besides its `__dict__`."""

FAKE_TENSOR_ATTRIBUTES = ("fake_mode", "constant", "real_tensor", "pytype", "dispatch_keys")

MODULE_CALL = torch.nn.Module._call_impl.__code__
"""The code of the frame in which a module, which is its `self`, is called."""

UNKNOWN_RESULT_ERRORS = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)
"""The errors of an operator that cannot run on fake tensors. Each has the operator as `func`."""

TRACING = threading.RLock()
"""The lock that is held to trace, and to run a user's module, whose calls would land in another thread's trace.

While torch traces, it changes `nn.Module`, built-in functions and its own flags for the whole process.
"""


@contextmanager
def seeming_to_export_onnx() -> Iterator[None]:
    """Make `torch.onnx.is_in_onnx_export()` true, by which a model chooses the code that it has for exporters."""
    with TRACING, mock.patch("torch.onnx._internal.exporter._flags._is_onnx_exporting", True):
        yield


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


def is_transforming() -> bool:
    """Return whether a transform of `torch.func`, or forward-mode differentiation, is following each operator."""
    return are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def new_fake_mode(shape_env: ShapeEnv) -> FakeTensorMode:
    """Make a mode for fake tensors as an export does, but without torch's own cache, which costs more than it saves."""
    with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True, export=True)
    mode.cache_enabled = False
    return mode


def argument_sources(module: torch.nn.Module, args: Any, kwargs: Any) -> list[Any]:
    """Return the source by which a guard refers to each flattened argument, such as `L['x'][0]`."""
    prefixes = make_sourced_prefixes(module, args, kwargs)
    return [key_path_to_source(path, prefixes) for path, _ in tree_flatten_with_path((args, kwargs))[0]]


def size_source(argument: Any, axis: int | None) -> Any:
    return argument if axis is None else TensorPropertySource(argument, TensorProperty.SIZE, axis)


def is_on_inputs(shape_env: ShapeEnv, guard: Any) -> bool:
    """Return whether a guard can be written in terms of the arguments, so that a program lists it."""
    sources = (
        one for symbol in guard.free_symbols for one in shape_env.var_to_sources.get(symbol, [ConstantSource("")])
    )
    return not any(isinstance(one, ConstantSource) for one in sources)


def unbacked_bindings(shape_env: ShapeEnv, results: Any) -> dict[Any, Any]:
    """Return where an operator's results have each symbol that it has just made for a number from the data."""
    pending = set(shape_env.pending_fresh_unbacked_symbols)
    shape_env.pending_fresh_unbacked_symbols.clear()
    shape_env.ignorable_fresh_unbacked_symbols.clear()
    return _free_unbacked_symbols_with_path(results, (), shape_env=shape_env, pending=pending) if pending else {}


def guards_of(program: torch.export.ExportedProgram) -> list[str]:
    """Return the conditions that the export recorded on its inputs, as Python expressions."""
    return program._guards_code


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def script_object(module: torch.jit.ScriptModule) -> Any:
    """Return the C++ object behind a TorchScript module."""
    return module._c


def script_class_name(module: torch.jit.ScriptModule) -> str:
    """Return the full name of the Python class that a TorchScript module was made from."""
    parts = script_object(module).qualified_name.split(".")[1:]
    return ".".join(part for part in parts if not part.startswith("___torch_mangle"))


def script_tensors(module: torch.jit.ScriptModule) -> list[torch.Tensor]:
    """Return the tensors that a TorchScript module and those inside it hold, whether they are registered or not."""
    attributes = torch._C._jit_debug_module_iterators(script_object(module))["named_attributes_r"]  # type: ignore[attr-defined]
    return [value for _, value in attributes if isinstance(value, torch.Tensor)]


def is_native_object(value: Any) -> bool:
    """Return whether a `torch.ScriptObject`, such as packed weights, is of a class that is written in C++."""
    return bool(value._type().qualified_name().startswith("__torch__.torch.classes."))


def script_method(owner: Any, name: str) -> Any:
    return owner._get_method(name)


def inline_script_calls(graph: torch.Graph) -> None:
    torch._C._jit_pass_inline(graph)


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def node_indices_by_line(module: torch.fx.GraphModule) -> dict[int, Any]:
    """Map each line of the generated `forward`, counted from its first, to the index of the node that it runs."""
    return module._lineno_map or {}


def parse_saved_graph(text: bytes) -> Any:
    return serialize._bytes_to_dataclass(schema.ExportedProgram, text)


def read_saved_tensors(reader: PT2ArchiveReader, model: str) -> tuple[Any, Any]:
    """Return the state dict and the constants of a model in a .pt2 archive."""
    return _load_state_dict(reader, model), _load_constants(reader, model)
