"""Finds the nodes that only work out the blocks of a block mask, on which `flex_attention`'s result does not depend."""

from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from tracemark.converter.fx.schemas import aten, written_parameters
from tracemark.converter.fx.torch_private import OpOverload, tree_leaves

_BLOCK_MASK = 4
"""The position of the block mask among the arguments of `flex_attention`."""


def is_transform_marker(node: Node) -> bool:
    """Return whether a node is one of those that `vmap` and its kin leave around the ops that they transform."""
    return getattr(node.target, "__module__", "") == "torch._functorch.predispatch"


def block_nodes(graphs: Iterable[Graph]) -> set[Node]:
    """Return the nodes that nothing but the blocks needs. torch builds the blocks with `vmap`."""
    return {node for graph in graphs for node in _block_nodes(graph)}


def _block_nodes(graph: Graph) -> set[Node]:
    calls = set(graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention))
    found: set[Node] = set()
    if not calls:
        return found

    def needs(user: Node, node: Node) -> bool:
        if user in calls:
            return node in tree_leaves([one for index, one in enumerate(user.args) if index != _BLOCK_MASK])
        return user not in found and user.target is not aten._assert_tensor_metadata.default

    for node in reversed(graph.nodes):
        is_computed = node.op == "call_function" and bool(node.users)
        if is_computed and not _may_change_others(node) and not any(needs(user, node) for user in node.users):
            found |= {node, *(user for user in node.users if user not in calls)}
    # The markers that open and close a transform have no operands, and matter only if it has other nodes left.
    markers = [node for node in graph.nodes if is_transform_marker(node)]
    if all(node in found or not node.all_input_nodes for node in markers):
        return found.union(markers)
    return set()


def _may_change_others(node: Node) -> bool:
    """Return whether a node writes in place, other than to zeros that were made for it."""
    if not isinstance(node.target, OpOverload):
        # The body of a region can write too.
        return any(one.op == "get_attr" for one in node.all_input_nodes)
    if not written_parameters(node.target):
        return False
    written = node.all_input_nodes[0]
    readers = {user.target for user in written.users if user is not node}
    return not (written.target is aten.new_zeros.default and readers <= {aten.new_ones.default})
