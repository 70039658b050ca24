"""Runs a TorchScript graph step by step in Python, so that a trace sees its operators, branches and loops."""

import re
from collections import namedtuple
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from tracemark.converter.capture.call_stacks import as_module_call
from tracemark.converter.capture.control_flow import builtin_functions, iteration
from tracemark.converter.capture.control_flow.regions import UNUSED
from tracemark.converter.capture.control_flow.statements import Exit, expect, if_, negation, truth
from tracemark.converter.capture.control_flow.variables import Calling
from tracemark.converter.capture.torchscript.frames import call_at
from tracemark.converter.capture.torchscript.graphs import Block, Step, chooses_numbers, inlined_call, read_graph
from tracemark.converter.capture.torchscript.operators import Sizes, function_for, layer_function
from tracemark.converter.capture.tracing.tracer import current_tracer
from tracemark.converter.fx.torch_private import is_native_object, script_method

_ENDLESS = 2**63 - 1
"""The number of steps that a graph allows a `while` loop."""
_READS_A_NUMBER = ("aten::Int", "aten::IntImplicit", "aten::ScalarImplicit")
_CLASSES: dict[str, Any] = {
    "TensorType": Tensor,
    "IntType": int | torch.SymInt,
    "FloatType": float | torch.SymFloat,
    "BoolType": bool | torch.SymBool,
    "StringType": str,
    "NoneType": type(None),
    "ListType": list,
    "TupleType": tuple,
    "DictType": dict,
}


class Instance(SimpleNamespace):
    """An object of a scripted class."""


class Interpreter:
    """One call of TorchScript from Python, with all the calls that it makes in turn."""

    def __init__(self) -> None:
        self.sizes = Sizes()
        self._blocks: dict[Any, Block] = {}
        self._inlined: dict[Any, Any] = {}
        self._copies: list[tuple[str, Any, Any]] = []

    def call(self, callee: Any, *args: Any) -> Any:
        """Call a scripted function, or a method with its owner as the first argument."""
        return self.run(callee.graph, callee.name, *args)

    def call_inlined(self, node: Any, name: str, *args: Any) -> Any:
        if node not in self._inlined:
            self._inlined[node] = inlined_call(node)
        return self.run(self._inlined[node], name, *args)

    def run(self, graph: Any, name: str, *args: Any) -> Any:
        if graph not in self._blocks:
            self._blocks[graph] = read_graph(graph, name)
        results = _Frame(self).run(self._blocks[graph], args, is_inner=False)
        return results[0] if len(results) == 1 else results

    def attribute(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name) if isinstance(owner, Instance) else owner.getattr(name)
        if isinstance(value, list | dict) and not isinstance(owner, Instance):
            self._copies.append((name, value, value.copy()))
        return value

    def check_attributes(self, container: Any) -> None:
        """Refuse a change to a module's list or dict, of which Python gets only a copy."""
        for name, value, before in self._copies:
            if value is container and _identities(value) != _identities(before):
                _refuse_state(name)


class _Frame:
    """The values of one run of a graph. Each is in a cell, as a variable of a rewritten function is."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        self._cells: dict[str, CellType] = {}

    def run(self, block: Block, args: Sequence[Any] = (), is_inner: bool = True) -> tuple[Any, ...]:
        self._define(block.parameters, args)
        for step in block.steps:
            values, at = self._values(step.inputs), partial(call_at, step.places, is_inner)
            if handler := _HANDLERS.get(step.kind):
                result = at(handler, self, step, *values)
            else:
                result = self._operator(step, values, at)
            is_several = len(step.outputs) != 1 or step.blocks or step.kind.endswith("Unpack")
            self._define(step.outputs, (result if is_several else [result]) if step.outputs else ())
        return self._values(block.results)

    def _define(self, names: Sequence[str], values: Iterable[Any]) -> None:
        self._cells.update(zip(names, map(CellType, values), strict=True))

    def _values(self, names: Sequence[str]) -> tuple[Any, ...]:
        return tuple(self._cells[name].cell_contents for name in names)

    def _operator(self, step: Step, values: Sequence[Any], at: Callable[..., Any]) -> Any:
        sizes = self._interpreter.sizes
        if step.kind in _READS_A_NUMBER and (number := sizes.number(values[0])) is not values[0]:
            return number
        result = at(at(function_for, step.node, step.site, values), *values)
        at(sizes.note_call, step.kind, values, result)
        if values and isinstance(values[0], list | dict):
            at(self._interpreter.check_attributes, values[0])
        return result

    def _as_block(self, step: Step, function: Callable[..., Any], **own: CellType) -> Calling:
        """Return a function with the variables that it can change, for a branch or a loop to keep track of."""
        cells = {name: self._cells[name] for name in sorted(step.mentioned) if name in self._cells}
        cells = {name: cell for name, cell in cells.items() if _can_change(cell)} | own
        code = (lambda: None).__code__.replace(co_freevars=tuple(cells))
        return Calling(function, (FunctionType(code, {}, closure=tuple(cells.values())),))

    def _inner(self, block: Block, *args: Any) -> tuple[Any, ...]:
        """Run a block, and forget its own values afterwards."""
        outer, self._cells = self._cells, dict(self._cells)
        try:
            return self.run(block, args)
        finally:
            self._cells = outer

    def branch(self, step: Step, test: Any) -> Any:
        failures = [one.failure() for one in step.blocks]
        test = truth(test, keeps_sizes=chooses_numbers(step))
        if message := failures[0] or failures[1]:
            test = expect(test, not failures[0], message, torch.jit.Error.__name__)
        if isinstance(test, bool):
            return self._inner(step.blocks[not test])
        return if_(step.site, test, *(self._as_block(step, partial(self._inner, one)) for one in step.blocks))

    def loop(self, step: Step, most_steps: Any, enter: Any, *initial: Any) -> Any:
        (body,) = step.blocks
        # A list that only grows is one variable before, in and after the loop.
        ends = zip(body.parameters[1:], step.inputs[2:], body.results[1:], initial, strict=True)
        cells = {name: self._cells[first] if first == last else CellType(value) for name, first, last, value in ends}
        own = {name: cell for name, cell in cells.items() if not any(cell is one for one in self._cells.values())}
        position, going = CellType(0), CellType(enter)

        def take_step(index: Any) -> Any:
            again, *following = self._inner(body, index, *(cell.cell_contents for cell in cells.values()))
            for cell, value in zip(cells.values(), following, strict=True):
                cell.cell_contents = value
            return again

        def for_step(index: Any) -> Exit:
            return Exit(broke=negation(truth(take_step(index))))

        def while_step() -> None:
            going.cell_contents = take_step(position.cell_contents)
            if body.parameters[0] in body.mentioned:
                position.cell_contents += 1

        if isinstance(most_steps, int) and most_steps == _ENDLESS:
            own |= {body.parameters[0]: position, "the loop's test": going}
            test = self._as_block(step, lambda: truth(going.cell_contents, keeps_sizes=True), **own)
            iteration.while_(step.site, test, self._as_block(step, while_step, **own), None)
        elif enter:
            steps = builtin_functions.symbolic(step.site, range)(most_steps)
            iteration.for_(step.site, steps, self._as_block(step, for_step, **own), None)
        return [cell.cell_contents for cell in cells.values()]

    def constant(self, step: Step) -> Any:
        output = step.node.output()
        value = str(output.type()) if output.type().kind() == "FunctionType" else output.toIValue()
        self._interpreter.sizes.note_constant(value)
        return value

    def attribute(self, step: Step, owner: Any) -> Any:
        return self._interpreter.attribute(owner, step.node.s("name"))

    def assign(self, step: Step, owner: Any, value: Any) -> None:
        name = step.node.s("name")
        if isinstance(owner, Instance):
            return setattr(owner, name, value)
        old = owner.getattr(name)
        # `self.total += x` writes to the tensor, and then assigns the same one.
        if value is not old and not (isinstance(value, int | float | str) and value == old):
            _refuse_state(name)
        return None

    def call_method(self, step: Step, owner: Any, *args: Any) -> Any:
        name = step.node.s("name")
        if isinstance(owner, Instance):
            return self._interpreter.call_inlined(step.node, name, owner, *args)
        if is_native_object(owner):
            return script_method(owner, name)(*args)
        call, tracer = partial(self._interpreter.call, script_method(owner, name), owner, *args), current_tracer()
        return as_module_call(tracer and tracer.stacks.scripted.get(hash(owner)), call)

    def call_function(self, step: Step, name: str, *args: Any) -> Any:
        if function := layer_function(name):
            return function(*args)
        return self._interpreter.call_inlined(step.node, name.rpartition(".")[2], name, *args)

    def call_python(self, step: Step, *args: Any) -> Any:
        values, constants = iter(args), iter(step.node.scalar_args())
        return step.node.pyobj()(*(next(constants if kind == "c" else values) for kind in step.node.cconv()))

    def fork(self, step: Step, *args: Any) -> Any:
        return self._interpreter.run(step.node.g("Subgraph"), "fork", *args)

    def enter(self, step: Step, manager: Any) -> None:
        name = str(step.node.input().type()).rpartition(".")[2]
        if name == "no_grad":
            manager.context = torch.no_grad()
            manager.context.__enter__()
        elif name != "record_function":
            raise NotImplementedError(
                f"it is TorchScript with the statement `with {name}`, which cannot be followed. Put that statement "
                f"around the call from Python, as in `with {name}(): y = self.scripted(x)`"
            )

    def exit(self, step: Step, manager: Any) -> None:
        if context := getattr(manager, "context", None):
            context.__exit__(None, None, None)


def _can_change(cell: CellType) -> bool:
    return isinstance(cell.cell_contents, list | dict | tuple | Instance)


def _identities(container: Any) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))


def _refuse_state(name: str) -> NoReturn:
    raise NotImplementedError(
        f"it is TorchScript that changes the attribute {name!r}, which a converted model would not keep. Make that a "
        f"buffer and write to it, as in `self.{name}.copy_(value)`, or take it as an input and return its new value"
    )


def _raise(frame: _Frame, step: Step, message: str, *_: Any) -> NoReturn:
    raise torch.jit.Error(message)


def _tuple(frame: _Frame, step: Step, *items: Any) -> tuple[Any, ...]:
    kind = step.node.output().type()
    if kind.annotation_str.startswith("Tuple["):
        return items
    return _named_tuple(kind.annotation_str, kind.str())(*items)  # type: ignore[no-any-return]


@cache
def _named_tuple(qualified_name: str, declaration: str) -> Any:
    """Return a class for a declaration such as `NamedTuple(a : Tensor, b : int)`."""
    if qualified_name.endswith(".PackedSequence"):
        return PackedSequence
    fields = declaration.partition("(")[2]
    while (flatter := re.sub(r"\([^()]*\)", "", fields)) != fields:
        fields = flatter
    return namedtuple(qualified_name.rpartition(".")[2], re.findall(r"(\w+) : ", fields))


def _is_instance(value: Any, kind: Any) -> bool:
    if kind.kind() in ("OptionalType", "UnionType"):
        return (value is None and kind.kind() == "OptionalType") or any(
            _is_instance(value, one) for one in kind.containedTypes()
        )
    if not isinstance(value, _CLASSES.get(kind.kind(), object)) or (kind.kind(), type(value)) == ("IntType", bool):
        return False
    return not isinstance(value, list) or all(_is_instance(one, kind.getElementType()) for one in value)


_HANDLERS: dict[str, Callable[..., Any]] = {
    "prim::Constant": _Frame.constant,
    "prim::If": _Frame.branch,
    "prim::Loop": _Frame.loop,
    "prim::GetAttr": _Frame.attribute,
    "prim::SetAttr": _Frame.assign,
    "prim::CallMethod": _Frame.call_method,
    "prim::CallFunction": _Frame.call_function,
    "prim::PythonOp": _Frame.call_python,
    "prim::fork": _Frame.fork,
    "prim::Enter": _Frame.enter,
    "prim::Exit": _Frame.exit,
    "prim::RaiseException": _raise,
    "prim::Uninitialized": lambda frame, step: UNUSED,
    "prim::CreateObject": lambda frame, step: Instance(),
    "prim::TupleConstruct": _tuple,
    "prim::ListConstruct": lambda frame, step, *items: list(items),
    "prim::DictConstruct": lambda frame, step, *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::TupleUnpack": lambda frame, step, items: [UNUSED] * len(step.outputs) if items is UNUSED else items,
    "prim::ListUnpack": lambda frame, step, items: list(items),
    "prim::TupleSlice": lambda frame, step, items: items[step.node.i("beg") : step.node.i("end")],
    "prim::ConstantChunk": lambda frame, step, tensor: tensor.chunk(step.node.i("chunks"), step.node.i("dim")),
    "prim::isinstance": lambda frame, step, value: any(_is_instance(value, one) for one in step.node.tys("types")),
}
"""By a node's kind: a function that takes the frame, the step and the values of its inputs."""
