"""Checks what a program's results owe to the layout of its tensors in memory, of which the IR knows nothing.

Whether `reshape` copies, and what `as_strided` reads, follow the strides that the export saw. Where that shows in a
result, the sizes and the inputs that would give other strides are refused.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.fx import Node

from tracemark.converter.capture.torch_patches import FOUND_CONTIGUOUS_KEY
from tracemark.converter.fx.schemas import aten, changes_shape_in_place
from tracemark.converter.fx.torch_private import tree_leaves
from tracemark.converter.importer.aliasing import Family, Reference, may_copy
from tracemark.converter.importer.lowering import LoweringBuilder
from tracemark.converter.importer.overlaps import example_layout, may_overlap_itself
from tracemark.converter.shapes.input_sizes import DimReader
from tracemark.debuginfo.locations import Origin, Refusal
from tracemark.ir import Dim, dims
from tracemark.ir.refusals import Unsupported
from tracemark.signatures.signature import Condition
from tracemark.signatures.size_expressions import contiguity_of

_READ_STRIDES = {
    *(aten.as_strided, aten.as_strided_, aten.as_strided_copy, aten.as_strided_scatter, aten.sym_stride),
    *(aten.resize, aten.resize_, aten.resize_as, aten.resize_as_),
}
_CHOOSE_THEIR_LAYOUT = {
    *(aten.contiguous, aten.linear, aten.matmul, aten.mm, aten.bmm, aten.embedding, aten.layer_norm, aten.sym_size),
    *(aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty),
}


class Layouts:
    """Follows the walk of one program to find where layouts show. `given` has what each placeholder stands for."""

    def __init__(self, b: LoweringBuilder, sizes: DimReader, given: Mapping[Node, Any]) -> None:
        self._b, self._sizes = b, sizes
        self._given = {node: one for node, one in given.items() if isinstance(one, Reference)}
        self._inputs = {node: name for node, one in self._given.items() if (name := one.read(b).name)}
        self._weights = {one for node, one in self._given.items() if node not in self._inputs}
        self._possible_copies: list[tuple[Node, Origin, Reference]] = []
        self._found_contiguous: list[tuple[Node, Family, int]] = []
        self._traced_to_inputs: set[Node] = set()
        for node, reference in self._given.items():
            self._note_if_found_contiguous(node, reference)

    def note(self, node: Node, result: Any) -> None:
        """Take note of a node that has just been lowered."""
        if _operator(node) in _READ_STRIDES:
            self._require_contiguous_inputs(node.all_input_nodes[0])
        if isinstance(result, Reference):
            if changes_shape_in_place(node.target) and result.base in self._weights:
                raise Unsupported(
                    "it reshapes a weight or a buffer in place, which state cannot do; take a view instead"
                )
            self._note_if_found_contiguous(node, result)
            if may_copy(node):
                self._possible_copies.append((node, self._b.origins[-1], result))

    def _note_if_found_contiguous(self, node: Node, reference: Reference) -> None:
        if FOUND_CONTIGUOUS_KEY in (node.meta.get("custom") or ()):
            self._found_contiguous.append((node, reference.memory.family, reference.memory.family.writes))

    def settle(self, results: Any) -> list[Refusal]:
        """Record the conditions that the whole program turns out to need, and return the refusals."""
        for reference in (*self._given.values(), *tree_leaves(results)):
            if isinstance(reference, Reference):
                reference.memory.use()
        b, enclosing, refusals = self._b, self._b.origins, []
        for origin, node, copy in self._places_where_layout_shows():
            b.origins = (origin,)
            try:
                self._require_contiguous_inputs(node)
                if copy:
                    self._require_copying(copy)
            except Unsupported as error:
                refusals.append(Refusal(origin, str(error)))
        b.origins = enclosing
        for node, reference in self._given.items():
            if reference.was_written and may_overlap_itself(node.meta["val"]):
                reason = "it writes to a tensor from outside whose elements share memory, as an expanded one's do"
                refusals.append(Refusal(reference.memory.family.writer[-1], f"{reason}; clone that tensor beforehand"))
        return refusals

    def _places_where_layout_shows(self) -> Iterator[tuple[Origin, Node, Node | None]]:
        """Yield each place where a layout shows, the tensor whose layout it is, and any node that copied it."""
        for node, origin, reference in self._possible_copies:
            if reference.memory.sharing_shows:
                yield origin, node.all_input_nodes[0], None if reference.is_view() else node
        for node, family, earlier_writes in self._found_contiguous:
            if family.writes > earlier_writes:
                yield family.writer[-1], node, None

    def _require_contiguous_inputs(self, tensor: Node) -> None:
        # Most operators lay their result out like their operands, so any input behind the tensor may decide.
        pending = [tensor]
        while pending:
            if (node := pending.pop()) in self._traced_to_inputs or _operator(node) in _CHOOSE_THEIR_LAYOUT:
                continue
            self._traced_to_inputs.add(node)
            is_in_subgraph = node.op == "placeholder" and node not in self._given and _is_tensor(node)
            pending += self._inputs if is_in_subgraph else node.all_input_nodes
            if node in self._inputs and node.meta["val"].ndim:
                self._require_contiguous(self._inputs[node], node.meta["val"])

    def _require_contiguous(self, name: str, example: torch.Tensor) -> None:
        if not torch.empty_strided(*example_layout(example)[:2], device="meta").is_contiguous():
            raise Unsupported(
                f"its result depends on how the input {name!r} lies in memory; give a contiguous example for that input"
            )
        expression = contiguity_of(name)
        self._b.context.conditions[expression] = Condition(expression, f"{self._b.origins[-1]} relies on it")

    def _require_copying(self, node: Node) -> None:
        """Require sizes at which the node copies, as for the example. An axis of 1 or a gapless slice gives a view."""
        operand = node.all_input_nodes[0].meta["val"]
        shape, strides, new_shape = map(self._dims, (operand.shape, operand.stride(), node.meta["val"].shape))
        differences: list[tuple[Dim, Dim]]
        if _operator(node) is aten.to or node.kwargs.get("memory_format") not in (None, torch.contiguous_format):
            differences = [(size, 1) for size in shape if size != 1]
        elif _operator(node) in (aten.contiguous, aten.ravel):
            # An innermost axis of stride 1 stands for the rule that the elements have no gaps between them.
            differences = _cheapest_obstacle([*shape, 2], [*strides, 1], None)
        else:
            differences = _cheapest_obstacle(shape, strides, new_shape)
        self._b.context.layout_sizes.update(symbol.name for size in (*shape, *strides) for symbol in dims.symbols(size))
        for left, right in differences:
            self._b.assume(left, "!=", right)

    def _dims(self, sizes: Sequence[int | torch.SymInt]) -> list[Dim]:
        known = [dim for size in sizes if (dim := self._sizes.size(size)) is not None]
        if len(known) < len(sizes):
            raise Unsupported("whether it copies depends on the data, and a write shows that; clone its result")
        return known


def _cheapest_obstacle(shape: list[Dim], strides: list[Dim], new_shape: list[Dim] | None) -> list[tuple[Dim, Dim]]:
    """Return the fewest pairs of sizes whose differing keeps two neighbouring axes from being viewed as one."""
    ends, new_ends = (list(accumulate(one or (), operator.mul)) for one in (shape, new_shape))
    obstacles = []
    for outer, inner in pairwise(axis for axis, size in enumerate(shape) if dims.example(size) != 1):
        span = 1 if new_shape is None and inner == len(shape) - 1 else strides[inner] * shape[inner]
        pairs = [(shape[outer], 1), (shape[inner], 1), (strides[outer], span), *((ends[outer], e) for e in new_ends)]
        if all(dims.example(left) != dims.example(right) for left, right in pairs):
            # A product is 0 only if the tensor is empty, and then no write shows.
            obstacles.append([(a, b) for a, b in pairs if not dims.differ(a, b) and len(dims.terms_of(a - b)) > 1])
    return min(obstacles, key=len, default=[])


def _operator(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)
