"""Decides the ops that may go either way so that the fewest casts are needed, which is a minimum cut."""

from collections.abc import Collection

import networkx

from tracemark.ir import Graph, Op, Value
from tracemark.ir.graph import User

_WIDE, _NARROW = "wide", "narrow"

_COUNTED_OPERANDS = {"cast": 0, "attention": 3, "rotary_embedding": 1}
"""A cast takes any dtype, and so does attention for its mask. All rotations share the casts of their small tables."""


def cheaper_narrow(graph: Graph, free: Collection[Op], narrow: Collection[Op], narrow_ends: bool) -> set[Op]:
    """The `free` ops that should join the `narrow` ones. A tie goes to the wide side, as a residual stream wants."""

    def side(member: User | None) -> object:
        if member is None or member is graph.end:
            return _NARROW if narrow_ends else _WIDE
        return member if member in free else _NARROW if member in narrow else _WIDE

    network: networkx.DiGraph[object] = networkx.DiGraph()
    network.add_nodes_from((_WIDE, _NARROW))
    for value in (*graph.arguments, *(result for op in graph.walk() for result in op.results)):
        members = dict.fromkeys(map(side, (value.op, *filter(lambda user: _cares(user, value), value.users))))
        if value.dtype.is_floating_point and not value.constant and members.keys() - {_WIDE, _NARROW}:
            # One cast serves all of a value's readers, so the value is cut once if its members disagree at all.
            network.add_edge((value, "in"), (value, "out"), capacity=1)
            network.add_edges_from((member, (value, "in")) for member in members)
            network.add_edges_from(((value, "out"), member) for member in members)
    flow = networkx.algorithms.flow.boykov_kolmogorov
    _, (_, narrowed) = networkx.minimum_cut(network, _WIDE, _NARROW, flow_func=flow)
    return {member for member in narrowed if isinstance(member, Op)}


def _cares(user: User, value: Value) -> bool:
    if isinstance(user, Op) and user.kind in _COUNTED_OPERANDS:
        return value in user.operands[: _COUNTED_OPERANDS[user.kind]]
    return True
