"""Refuses the writes whose outcome in eager depends on how elements overlap in memory."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch.fx import Node, map_arg

from tracemark.converter.fx import schemas
from tracemark.converter.fx.schemas import aten
from tracemark.converter.fx.torch_private import OpOverload, storage_id, tree_leaves
from tracemark.converter.importer.aliasing import Reference
from tracemark.converter.importer.lowering import LoweringBuilder
from tracemark.converter.shapes.input_sizes import DimReader, example_size
from tracemark.ir import dims
from tracemark.ir.refusals import Unsupported

_SOME_SIZE = 2
"""The stand-in for a size that depends on the data."""

_OVERLAPS_ITSELF = "it writes to a view whose elements share memory, as an expanded tensor's do; clone the view first"


def check_write(
    b: LoweringBuilder, sizes: DimReader, node: Node, environment: Mapping[Node, Any], given: Container[object]
) -> dict[Node, Reference]:
    """Refuse a write that depends on overlap, and return a new reference for each `out=` tensor that the op resizes.

    `given` has the memory that is the caller's.
    """
    op = node.target
    assert isinstance(op, OpOverload)
    bound, resized = schemas.bind(op, node.args, node.kwargs), {}
    written = [one for name in schemas.written_parameters(op) for one in tree_leaves(bound[name]) if one is not None]
    results = tree_leaves(node.meta.get("val"))
    for index, target in enumerate(written):
        reference, example = environment[target], target.meta["val"]
        if schemas.has_out(op) and example_layout(example)[0] != example_layout(results[index])[0]:
            family = reference.memory.family
            if family in given or (family.has_views and not family.is_empty):
                raise Unsupported("it resizes an out= tensor whose memory others see; give it the result's shape")
            resized[target] = Reference(reference.read(b))
            resized[target].memory.family.is_empty = 0 in example_layout(results[index])[0]
            continue
        # These two give every copy of an element the same value.
        if reference.may_repeat and op.overloadpacket not in (aten.fill_, aten.zero_):
            _require_no_overlap(b, sizes, example)
        if any(_is_other_view(operand.meta.get("val"), example) for operand in node.all_input_nodes):
            _check_operands(node, example)
    return resized


def example_layout(tensor: torch.Tensor) -> tuple[list[int], list[int], int]:
    """Return the sizes, the strides and the storage offset that a traced tensor had for the example inputs."""
    return list(map(_example, tensor.shape)), list(map(_example, tensor.stride())), _example(tensor.storage_offset())


def may_overlap_itself(tensor: torch.Tensor) -> bool:
    """Return whether elements may share memory. They cannot if each axis of the example steps over all inside it."""
    sizes, strides, _ = example_layout(tensor)
    reach = 0
    for axis in _nested_axes(tensor):
        if strides[axis] <= reach:
            return True
        reach += strides[axis] * (sizes[axis] - 1)
    return False


def _example(size: Any) -> Any:
    if (known := example_size(size)) is not None:
        return int(known)
    values = size.node.shape_env.backed_var_to_val
    return int(size.node.expr.xreplace({one: values.get(one, _SOME_SIZE) for one in size.node.expr.free_symbols}))


def _nested_axes(tensor: torch.Tensor) -> list[int]:
    """Return the axes that have several elements, from the innermost in memory to the outermost."""
    sizes, strides, _ = example_layout(tensor)
    return [] if 0 in sizes else sorted((axis for axis, size in enumerate(sizes) if size > 1), key=strides.__getitem__)


def _require_no_overlap(b: LoweringBuilder, sizes: DimReader, tensor: torch.Tensor) -> None:
    if may_overlap_itself(tensor):
        raise Unsupported(_OVERLAPS_ITSELF)
    reach: Any = 0
    for axis in _nested_axes(tensor):
        size, stride = sizes.size(tensor.shape[axis]), sizes.size(tensor.stride(axis))
        if size is None or stride is None:
            return
        # The stride of an axis of a dense tensor is 0 when the tensor is empty.
        if not dims.at_most(reach + 1, stride) and not dims.at_most(reach + 1, dims.maximum(stride, 1)):
            b.assume(reach + 1, "<=", dims.maximum(stride, 1))
        reach += stride * (size - 1)


def _shares_storage(one: Any, other: torch.Tensor) -> bool:
    return isinstance(one, torch.Tensor) and storage_id(one) == storage_id(other)


def _is_other_view(one: Any, other: torch.Tensor) -> bool:
    return _shares_storage(one, other) and example_layout(one) != example_layout(other)


def _check_operands(node: Node, written: torch.Tensor) -> None:
    """Try the op to see if eager reads an element that it has just overwritten, or raises. Tracing shows neither."""
    wanted = _storage_after_op(node, written, is_shared=False)
    if wanted is not None and (
        (got := _storage_after_op(node, written, is_shared=True)) is None or not got.equal(wanted)
    ):
        raise Unsupported("it writes to memory that it also reads through another view; clone that operand")


def _storage_after_op(node: Node, written: torch.Tensor, is_shared: bool) -> torch.Tensor | None:
    """Run the op on made-up values, and return the bytes of the written tensor's storage, or None if it raises."""
    count = _example(written.untyped_storage().nbytes()) // written.itemsize
    values = torch.randint(0, 100, (count,), generator=torch.Generator().manual_seed(0), device="cpu")
    memory = values % 2 == 0 if written.dtype == torch.bool else (values + 1).to(written.dtype)

    def made_up(argument: Node) -> Any:
        example = argument.meta["val"]
        if not isinstance(example, torch.Tensor):
            return _example(example) if isinstance(example, torch.SymInt) else 1
        if _shares_storage(example, written):
            own = memory if is_shared or not _is_other_view(example, written) else memory.clone()
            return own.as_strided(*example_layout(example))
        is_index = example.dtype in (torch.int64, torch.int32)
        return torch.full(example_layout(example)[0], int(not is_index), dtype=example.dtype, device="cpu")

    args, kwargs = map_arg((node.args, node.kwargs), made_up)
    try:
        node.target(*args, **kwargs)  # type: ignore[operator]
    except (RuntimeError, IndexError):
        return None
    return memory.view(torch.uint8)
