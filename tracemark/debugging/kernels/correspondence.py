"""Finds which tensor of the original graph each tensor of the optimised graph holds, layout and dtype aside.

Most keep their names, and anchor the rest. Where a stretch was renamed, as a run of re-laid out convolutions is, it is
followed forwards from the anchors, one kernel at a time.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Set

from tracemark.debugging.attribution import Cost, cost
from tracemark.debuginfo.node_names import Names
from tracemark.formats.onnx.graph import Node, OnnxGraph

SHAPE_READERS = ("Shape", "Size")
"""The kinds of node whose results are constants wherever the shapes are."""

_CARRIER = re.compile(r"Cast|Transpose|Reshape|Squeeze|Unsqueeze|(Deq|Q)uantizeLinear|Reorder.*|Memcpy.*")
"""The kernels that ONNX Runtime inserts around others."""
_EPILOGUES = ("QuantizeLinear", "Identity", "Dropout", "Cast")
"""Besides arithmetic, what a kernel may take in after its main op. Other movement joins the kernel that reads it."""


class Correspondence:
    def __init__(self, original: OnnxGraph, optimized: OnnxGraph) -> None:
        self._original, self._optimized = original, optimized
        self._nodes = {node.name: node for node in original.nodes}
        self._tensors = {*original.producers, *(name for node in original.nodes for name in node.inputs)}
        self._names = Names({*self._nodes, *self._tensors})
        self._held = {name: stem for name in optimized.producers if (stem := self._names.stem(name)) in self._tensors}
        self._anchors = set(self._held.values())
        self._namesakes = {kernel: self._namesake(kernel) for kernel in optimized.nodes}
        self._claimed = {node for kernel in optimized.nodes for node in self._claims(kernel)}
        self.constants = self._constants()
        """The tensors that do not depend on the values of the inputs, and that no kernel computes."""
        for kernel in optimized.nodes:
            self._follow(kernel)

    def held_by(self, tensors: Iterable[str]) -> set[str]:
        """Return the original tensors that these tensors of the optimised graph hold."""
        return {self._held.get(name, name) for name in tensors} & self._tensors

    def _namesake(self, kernel: Node) -> Node | None:
        return self._node_named(kernel.name, kernel) if kernel.name else None

    def _node_named(self, name: str, kernel: Node) -> Node | None:
        stem = self._names.stem(name) or ""
        node = self._nodes.get(stem) or self._original.producers.get(stem) if stem else None
        return node if node and _may_replace(kernel, node) else None

    def _claims(self, kernel: Node) -> list[Node]:
        """Return the nodes that are certainly this kernel's."""
        namesake = self._namesakes[kernel]
        writers = self._original.writers(*self.held_by(kernel.outputs))
        return [node for node in writers if _may_replace(kernel, node)] + ([namesake] if namesake else [])

    def _constants(self) -> set[str]:
        constants = set(self._original.initializers)
        for node in self._original.nodes:
            if node not in self._claimed and (node.kind in SHAPE_READERS or constants.issuperset(node.inputs)):
                constants.update(node.outputs)
        return constants

    def _follow(self, kernel: Node) -> None:
        for position, name in enumerate(kernel.outputs):
            if name not in self._held and (held := self._result(kernel, position)):
                self._held[name] = held

    def _result(self, kernel: Node, position: int) -> str | None:
        if node := self._node_named(kernel.outputs[position], kernel) or self._namesakes[kernel]:
            if len(kernel.outputs) > 1 and len(node.outputs) > 1:
                return node.outputs[position] if position < len(node.outputs) else None
            return self._after_epilogue(kernel, node)
        if _CARRIER.fullmatch(kernel.kind):
            return next(iter(self.held_by(kernel.inputs[:1])), None)
        return self._furthest_result(kernel)

    def _after_epilogue(self, kernel: Node, main: Node) -> str:
        """Return the result after the ops that the kernel took in without a change of name, such as a residual sum."""
        readers = self._optimized.readers(*kernel.outputs)
        left_to_others = {name for reader in readers for name in reader.inputs}
        at_hand = self.held_by(kernel.inputs) | (self.constants - left_to_others)
        is_fused = (main.name, main.kind) != (kernel.name, kernel.kind)
        may_branch = not any(map(self._names_nothing, readers))

        def may_join(node: Node) -> bool:
            return node.kind in _EPILOGUES or (is_fused and cost(node.kind) == Cost.ARITHMETIC)

        result, taken = main.outputs[0], {main}
        for node in self._free_nodes({result} - self._anchors, at_hand, may_join):
            if len(self._value_readers(result)) > 1 and not may_branch:
                break
            taken.add(node)
            inner = (name for one in taken - {node} for name in one.outputs[:1])
            if all(taken.issuperset(self._value_readers(name)) for name in inner):
                result = node.outputs[0]
                self._claimed |= taken
        return result

    def _furthest_result(self, kernel: Node) -> str | None:
        """Return the last result of the unclaimed nodes that need only what a kernel with no namesake reads."""
        given = self.held_by(kernel.inputs) - self.constants

        def may_join(node: Node) -> bool:
            return node.kind in _EPILOGUES or Cost.MOVEMENT < cost(node.kind) <= cost(kernel.kind)

        nodes = list(self._free_nodes(given, self.constants, may_join))
        self._claimed.update(nodes)
        return nodes[-1].outputs[0] if nodes else None

    def _free_nodes(self, start: Iterable[str], at_hand: Set[str], may_join: Callable[[Node], bool]) -> Iterator[Node]:
        """Yield the unclaimed nodes that can be computed from the tensors, as far as the next anchors."""
        known = set(start)
        pending = sorted(known)
        while pending:
            for node in self._value_readers(pending.pop(0)):
                is_ready = all(name in known or name in at_hand for name in node.inputs)
                if is_ready and node not in self._claimed and node.outputs[0] not in known and may_join(node):
                    known.update(node.outputs)
                    pending.extend(name for name in node.outputs if name not in self._anchors)
                    yield node

    def _names_nothing(self, kernel: Node) -> bool:
        return not _CARRIER.fullmatch(kernel.kind) and not self._claims(kernel)

    def _value_readers(self, tensor: str) -> list[Node]:
        return [node for node in self._original.readers(tensor) if node.outputs and node.kind not in SHAPE_READERS]


def _may_replace(kernel: Node, node: Node) -> bool:
    # A Cast or a Reorder that ends a stretch takes over the name of its result, but not the work behind it.
    return bool(node.outputs) and (kernel.kind == node.kind or not _CARRIER.fullmatch(kernel.kind))
