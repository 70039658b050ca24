"""Which tensor of the original graph each tensor of the optimised graph holds, layout and dtype aside.

Most keep their names, and anchor the rest. Where a stretch was renamed, as a run of re-laid out convolutions is, it is
followed forwards from the anchors, one kernel at a time.
"""

from collections.abc import Iterable, Set

from tracemark.debugging.costs import Cost, cost
from tracemark.debugging.mentions import Names
from tracemark.debugging.onnx_graph import Node, OnnxGraph

SHAPE_READERS = ("Shape", "Size")
"""Their results are constants wherever the shapes are."""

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
        """What is not computed from the values of the inputs, and no kernel computes."""
        for kernel in optimized.nodes:
            self._follow(kernel)

    def held_by(self, tensors: Iterable[str]) -> set[str]:
        return {self._held.get(name, name) for name in tensors} & self._tensors

    def _namesake(self, kernel: Node) -> Node | None:
        return self._node_named(kernel.name, kernel) if kernel.name else None

    def _node_named(self, name: str, kernel: Node) -> Node | None:
        stem = self._names.stem(name) or ""
        node = self._nodes.get(stem) or self._original.producers.get(stem) if stem else None
        return node if node and _may_replace(kernel, node) else None

    def _claims(self, kernel: Node) -> list[Node]:
        """The nodes that are certainly this kernel's."""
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
            is_unchanged = (node.name, node.kind) == (kernel.name, kernel.kind)
            return node.outputs[0] if is_unchanged else self._after_epilogue(kernel, node.outputs[0])
        if cost(kernel.kind) == Cost.MOVEMENT:
            return next(iter(self.held_by(kernel.inputs[:1])), None)
        return self._furthest_result(kernel)

    def _after_epilogue(self, kernel: Node, tensor: str) -> str:
        """Moves past the ops that the kernel took in without a change of name, such as a residual sum."""
        given = self.held_by(kernel.inputs)
        left_to_others = {name for reader in self._optimized.readers(*kernel.outputs) for name in reader.inputs}
        at_hand = given | (self.constants - left_to_others)
        while tensor not in self._anchors and len(readers := self._value_readers(tensor)) == 1:
            (node,) = readers
            is_epilogue = cost(node.kind) == Cost.ARITHMETIC or node.kind in _EPILOGUES
            if node in self._claimed or not is_epilogue or not at_hand.issuperset(set(node.inputs) - {tensor}):
                break
            self._claimed.add(node)
            tensor = node.outputs[0]
        return tensor

    def _furthest_result(self, kernel: Node) -> str | None:
        """For a kernel that names nothing: the last result of the free nodes that need only what it reads."""
        known = self.held_by(kernel.inputs) - self.constants
        pending, last = sorted(known), None
        while pending:
            for node in self._value_readers(pending.pop(0)):
                is_free = node not in self._claimed and cost(node.kind) <= cost(kernel.kind)
                if is_free and _all_in(node.inputs, known, self.constants):
                    self._claimed.add(node)
                    known.update(node.outputs)
                    pending.extend(name for name in node.outputs if name not in self._anchors)
                    last = node.outputs[0] if cost(node.kind) > Cost.MOVEMENT or node.kind in _EPILOGUES else last
        return last

    def _value_readers(self, tensor: str) -> list[Node]:
        return [node for node in self._original.readers(tensor) if node.outputs and node.kind not in SHAPE_READERS]


def _may_replace(kernel: Node, node: Node) -> bool:
    """A Cast or a Reorder that ends a stretch takes over the name of its result, but not the work behind it."""
    return bool(node.outputs) and (cost(kernel.kind) > Cost.MOVEMENT or cost(node.kind) == Cost.MOVEMENT)


def _all_in(names: Iterable[str], one: Set[str], other: Set[str]) -> bool:
    return all(name in one or name in other for name in names)
