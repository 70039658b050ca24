"""Reads a TorchScript graph into *steps*, and works out what its branches and loops need.

A graph assigns each value once, under a name of its own. A *block* is the whole graph, a side of a branch or the body
of a loop.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from tracemark.converter.capture.control_flow.statements import Site
from tracemark.converter.capture.source_files import is_machinery, portable_name
from tracemark.converter.capture.torchscript.frames import Place
from tracemark.converter.fx.torch_private import inline_script_calls

_SCRIPTED = re.compile(r'^(Serialized )?  File "(.+)", line (\d+)', re.MULTILINE)
_TRACED = re.compile(r"^(\S.*)\((\d+)\): (\S+)$", re.MULTILINE)
_CALLS = ("prim::CallMethod", "prim::CallFunction")
_WITHOUT_RANGE = ("prim::SetAttr", "prim::NumToTensor")
"""Nodes that have no line of their own, and so take that of their value."""
_NUMBERS = ("IntType", "FloatType")


@dataclass(frozen=True, slots=True)
class Step:
    """A node of a graph, with the names of its values and the lines that made it, outermost first."""

    node: Any
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    blocks: tuple["Block", ...]
    places: tuple[Place, ...]
    site: Site

    @property
    def mentioned(self) -> frozenset[str]:
        """The values that its blocks read."""
        return frozenset().union(*(block.mentioned for block in self.blocks))


@dataclass(frozen=True, slots=True)
class Block:
    parameters: tuple[str, ...]
    steps: tuple[Step, ...]
    results: tuple[str, ...]
    mentioned: frozenset[str]

    def failure(self) -> str | None:
        """Return the message of the error that the block always raises, if it does."""
        messages = (_worded(one.node.inputsAt(0)) for one in self.steps if one.kind == "prim::RaiseException")
        return next((one.removesuffix(": ") or "the model raises an error" for one in messages), None)

    def only_computes_numbers(self) -> bool:
        outputs = (output for step in self.steps for output in step.node.outputs())
        return all(one.type().kind() in (*_NUMBERS, "BoolType") for one in outputs)


def read_graph(graph: Any, function: str) -> Block:
    """Read the graph of the function with that name. The steps are valid for as long as the graph lives."""
    return _Reader(function).block(graph)


def inlined_call(node: Any) -> Any:
    """Return the graph of what a node calls, which takes the node's inputs. Python cannot reach that in another way."""
    graph: Any = torch.Graph()
    operands = [graph.addInput().setType(one.type()) for one in node.inputs()]
    if node.kind() == "prim::CallFunction":
        operands[0] = graph.insertNode(graph.createClone(node.inputsAt(0).node(), lambda value: value)).output()
    remaining = iter(operands)
    call = graph.insertNode(graph.createClone(node, lambda value: next(remaining)))
    graph.registerOutput(call.output())
    inline_script_calls(graph)
    return graph


def chooses_numbers(branch: Step) -> bool:
    """Return whether both sides of a branch are arithmetic, so that a test of sizes can keep them cheaply."""
    kinds = [one.type().kind() for one in branch.node.outputs()]
    return bool(kinds) and set(kinds) <= set(_NUMBERS) and all(one.only_computes_numbers() for one in branch.blocks)


class _Reader:
    def __init__(self, function: str) -> None:
        self._function, self._numbers = function, count()
        self._private: set[str] = set()
        """The lists that the graph has made, and so far has only appended to."""

    def block(self, block: Any) -> Block:
        steps = tuple(map(self._step, block.nodes()))
        results = tuple(map(_name, block.outputs()))
        mentioned = frozenset(results).union(*({*step.inputs, *step.mentioned} for step in steps))
        return Block(tuple(one.debugName() for one in block.inputs()), steps, results, mentioned)

    def _step(self, node: Any) -> Step:
        kind, inputs, earlier = node.kind(), tuple(map(_name, node.inputs())), set(self._private)
        outputs = tuple(one.debugName() for one in node.outputs())
        blocks = tuple(map(self.block, node.blocks()))
        handed_on = inputs[1:] if _grows_list(node) else inputs
        needed, collected = frozenset[str](), set()
        if kind == "prim::Loop":
            carried = list(zip(blocks[0].parameters[1:], inputs[2:], blocks[0].results[1:], strict=True))
            handed_on = tuple(name for _, *ends in carried if ends[0] != ends[1] for name in ends)
            needed = frozenset(blocks[0].parameters)
            collected = earlier & self._private & blocks[0].mentioned - set(handed_on)
        elif kind == "prim::If":
            handed_on = blocks[0].results + blocks[1].results
        self._private -= set(handed_on)
        if kind == "prim::ListConstruct":
            self._private |= set(outputs)
        places = tuple(_places(node, self._function))
        path, line, _ = places[-1] if places else ("", 0, "")
        site = Site(path, (line, next(self._numbers), None, None), needed=needed, collected=tuple(sorted(collected)))
        return Step(node, kind, inputs, outputs, blocks, places, site)


def _grows_list(node: Any) -> bool:
    return node.kind() in ("aten::append", "aten::add_") and node.inputsAt(0).type().kind() == "ListType"


def _name(value: Any) -> str:
    """Return a value's name. A list keeps its first one when it grows, or when it passes through a loop."""
    return str(_origin(value).debugName())


def _origin(value: Any, inside: Sequence[Any] = ()) -> Any:
    node = value.node()
    if value.type().kind() != "ListType" or any(value is one for one in inside):
        return value
    if _grows_list(node):
        return _origin(node.inputsAt(0), inside)
    is_parameter = node.kind() == "prim::Param"
    loop = node.owningBlock().owningNode() if is_parameter else node
    if loop is None or loop.kind() != "prim::Loop":
        return value
    (body,), position = loop.blocks(), value.offset() + (not is_parameter)
    parameter, result = list(body.inputs())[position], list(body.outputs())[position]
    is_kept = _origin(result, (*inside, parameter)) is parameter
    return _origin(loop.inputsAt(position + 1), inside) if is_kept else value


def _places(node: Any, function: str) -> Iterator[Place]:
    while node.kind() in _WITHOUT_RANGE:
        node = list(node.inputs())[-1].node()
    text = "" if node.kind() == "prim::Constant" else node.sourceRange()
    if (scripted := _SCRIPTED.search(text)) and scripted.start() == 0:
        # A line of the archive's own code is better than none, but not worth a frame for a mere call.
        places = [] if scripted[1] and node.kind() in _CALLS else [(scripted[2], int(scripted[3]), function)]
    else:
        stack = [(path, int(line), name) for path, line, name in _TRACED.findall(text.partition("\nSerialized ")[0])]
        end = next((at for at, one in enumerate(stack) if portable_name(one[0]) == "torch/jit/_trace.py"), len(stack))
        inner, outer = (
            [one for one in part if not is_machinery(portable_name(one[0]))] for part in (stack[:end], stack[end:])
        )
        places = inner or outer[:1]
    for path, line, name in reversed(places):
        # The path comes from an archive, and must not lead a message to quote whatever file it likes.
        yield path if path.endswith(".py") or path.startswith("<") else f"<{portable_name(path)}>", line, name


def _worded(text: Any) -> str:
    """Return a string as far as the graph spells it out, with dots for the rest."""
    node = text.node()
    match node.kind():
        case "prim::Constant":
            return str(text.toIValue())
        case "aten::add":
            return "".join(map(_worded, node.inputs()))
        case "aten::format":
            return _worded(node.inputsAt(0)).replace("{}", "...")
    return "..."
