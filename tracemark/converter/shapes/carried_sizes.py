"""Finds the input sizes that a graph only carries along, as a ResNet does its batch.

Such a graph is right at any value of the size. It relies neither on the size's range nor on inputs agreeing about it,
so an ONNX file needs no node to check either.
"""

import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tracemark.converter.fx.schemas import aten, bind
from tracemark.converter.fx.torch_private import OpOverload, operator_name, schema_of, tree_leaves

ASKED_KEY = "tracemark.sizes_asked_about"
"""Under the program's `meta["custom"]`: the symbols that the model's Python compared. Only our own export knows."""

_AXIS_PARAMETERS = ("dim", "dims", "dim0", "dim1", "dim2", "dimension")
_RESHAPES = ("view", "reshape", "expand")
_RELY_ON_NOTHING = (operator.getitem, aten.sym_size.int, aten._assert_tensor_metadata.default)
_READS_WHOLE_SHAPE = ("_like", "_as", "squeeze", "squeeze_", "broadcast_tensors")


def carried_sizes(program: ExportedProgram) -> set[str]:
    """Return the names of torch's symbols for the sizes that the program only carries along."""
    asked = program.graph_module.meta.get("custom", {}).get(ASKED_KEY)
    inputs = program.graph.find_nodes(op="placeholder")
    carried = set() if asked is None else _symbols([node.meta.get("val") for node in inputs]).difference(asked)
    sources = {node: {node} for node in inputs if _symbols(node.meta.get("val"))}
    for node in program.graph.nodes:
        if not carried:
            break
        if node.op == "call_function":
            operands = [sources[one] for one in node.all_input_nodes if one in sources]
            if operands:
                sources[node] = set().union(*operands)
                carried -= _relied_on(node, joins_inputs=any(one != sources[node] for one in operands))
    return carried


def _relied_on(node: Node, joins_inputs: bool) -> set[str]:
    """Return the symbols whose values matter to a node, which `joins_inputs` if its operands have different sources."""
    op, values = node.target, [one.meta.get("val") for one in node.all_input_nodes]
    if op in _RELY_ON_NOTHING:
        return set()
    name = operator_name(op)
    if not isinstance(op, OpOverload) or (name.endswith(_READS_WHOLE_SHAPE) and name != "unsqueeze"):
        return _symbols(values)
    if joins_inputs and (torch.Tag.pointwise not in op.tags or schema_of(op).is_mutable):
        return _symbols(values)
    result = node.meta.get("val")
    sizes = [size for one in tree_leaves(result) if isinstance(one, torch.Tensor) for size in one.shape]
    derived = [size for size in sizes if isinstance(size, torch.SymInt) and not size.node.expr.is_Symbol]
    numbers = [] if name in _RESHAPES else [one for one in values if not isinstance(one, torch.Tensor)]
    return (_symbols(values) - _symbols(result)) | _symbols([derived, numbers, _named_axes(node, op)])


def _named_axes(node: Node, op: OpOverload) -> list[Any]:
    """Return the sizes of the axes along which the op works."""
    arguments = bind(op, node.args, node.kwargs)
    axes = [axis for name in _AXIS_PARAMETERS for axis in tree_leaves(arguments.get(name)) if isinstance(axis, int)]
    tensor = node.all_input_nodes[0].meta.get("val")
    if not isinstance(tensor, torch.Tensor) or operator_name(op) in ("unsqueeze", "permute", "transpose"):
        return []
    return [tensor.shape[axis] for axis in axes if -tensor.ndim <= axis < tensor.ndim]


def _symbols(values: Any) -> set[str]:
    leaves = tree_leaves(values)
    numbers = (one for leaf in leaves for one in (leaf.shape if isinstance(leaf, torch.Tensor) else [leaf]))
    return {symbol.name for one in numbers if hasattr(one, "node") for symbol in one.node.expr.free_symbols}
