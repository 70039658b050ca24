"""Collects the ONNX nodes of one graph, each with the IR op that it stands for."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, TypeAlias, TypeVar

import torch
from onnx import TensorProto

from tracemark.backends.onnx.sizes import SizeWriter
from tracemark.debuginfo.locations import Origin, Refusal, derived_from
from tracemark.errors import IRError
from tracemark.ir import Dim, Graph, Op, TensorType, Value
from tracemark.ir.constants import Constant, Number, Recipe, Stored, scalar_constant
from tracemark.ir.definition import as_tuple
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import dtype_name
from tracemark.passes.target import Quirk

INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
"""The dtype of packed 4-bit codes. torch has it, but has no kernels for it."""

_ONNX_DTYPES = {
    torch.bool: TensorProto.BOOL,
    torch.uint8: TensorProto.UINT8,
    torch.uint16: TensorProto.UINT16,
    torch.uint32: TensorProto.UINT32,
    torch.uint64: TensorProto.UINT64,
    INT4: TensorProto.INT4,
    torch.int8: TensorProto.INT8,
    torch.int16: TensorProto.INT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.float8_e4m3fn: TensorProto.FLOAT8E4M3FN,
    torch.float8_e5m2: TensorProto.FLOAT8E5M2,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
}

_AXES_INPUT_OPSET = 18
_ONCE_WITH_AXES_ATTRIBUTE = frozenset(
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
)

Emitter: TypeAlias = Callable[..., str | Sequence[str]]
"""A function of the writer, an op, its operands' tensor names and its attributes, giving its results' tensor names."""

_AnyEmitter = TypeVar("_AnyEmitter", bound=Emitter)

EMITTERS: dict[str, Emitter] = {}


def emits(*kinds: str) -> Callable[[_AnyEmitter], _AnyEmitter]:
    """Register the decorated function as the emitter of these kinds of op."""

    def add(emitter: _AnyEmitter) -> _AnyEmitter:
        EMITTERS.update(dict.fromkeys(kinds, emitter))
        return emitter

    return add


def has_onnx_dtype(dtype: torch.dtype) -> bool:
    return dtype in _ONNX_DTYPES


def onnx_dtype(dtype: torch.dtype) -> int:
    if not has_onnx_dtype(dtype):
        raise Unsupported(f"tensors of {dtype_name(dtype)} cannot be written to ONNX")
    return _ONNX_DTYPES[dtype]


@dataclass(slots=True)
class Node:
    name: str
    op_type: str
    domain: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: dict[str, Any]
    origins: tuple[Origin, ...]
    metadata: dict[str, object]


@dataclass(slots=True)
class NodeGraph:
    inputs: list[tuple[str, TensorType]] = field(default_factory=list)
    outputs: list[tuple[str, TensorType]] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    types: dict[str, TensorType] = field(default_factory=dict)


class Namespace:
    """The state that a graph shares with those in it: initializers, and names, which ONNX wants unique throughout."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.tensors: dict[Value, str] = {}
        self.initializers: dict[Constant, str] = {}
        self.domain_versions: dict[str, int] = {}
        self.dropped_positions: dict[Value, tuple[str, int]] = {}
        """For the cache of each sliding window, an input and the index at which it counts what the buffer lacks."""
        self.refusals: list[Refusal] = []
        self.node_numbers = count()
        self._taken = set(reserved)
        self._suffixes = count()
        self._vectors: dict[tuple[int, ...], str] = {}

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            name = f"{wanted}.{next(self._suffixes)}"
        self._taken.add(name)
        return name

    def initializer(self, constant: Constant) -> str:
        if constant not in self.initializers:
            self.initializers[constant] = self.unique(constant.name or f"constant_{len(self.initializers)}")
        return self.initializers[constant]

    def vector(self, numbers: tuple[int, ...]) -> str:
        if numbers not in self._vectors:
            self._vectors[numbers] = self.initializer(Stored(torch.tensor(numbers, dtype=torch.int64, device="cpu")))
        return self._vectors[numbers]

    def numbers_in(self, name: str) -> list[int]:
        """Return the contents of a constant vector, for an operator that takes them as an attribute."""
        for constant, known in self.initializers.items():
            if known == name:
                return constant.tensor().tolist()
        raise Unsupported(f"axes that are computed need opset {_AXES_INPUT_OPSET} or later")


class NodeWriter:
    """The object through which emitters add nodes to one graph. Tensors are passed around by name."""

    def __init__(
        self, namespace: Namespace, opset: int, quirks: frozenset[Quirk], outer: "NodeWriter | None" = None
    ) -> None:
        self.namespace = namespace
        self.opset = opset
        self.quirks = quirks
        self.graph = NodeGraph()
        self._returnable: set[str] = set()  # what this graph's own nodes make, and it does not return yet
        self._shared: dict[object, str] = {}
        self.is_nested = outer is not None
        self.sizes: SizeWriter = SizeWriter(self._size_node, namespace.vector, outer.sizes if outer else None)
        self.origins: tuple[Origin, ...] = outer.origins if outer else ()
        self.metadata: Mapping[str, object] = outer.metadata if outer else {}

    def nodes(self, op_type: str, *inputs: str, outputs: int, domain: str = "", **attributes: Any) -> list[str]:
        """Add a node with several outputs. An attribute that is None is left out, and so is an input that is ""."""
        if self.opset < _AXES_INPUT_OPSET and op_type in _ONCE_WITH_AXES_ATTRIBUTE and len(inputs) == 2 and not domain:
            inputs, attributes["axes"] = inputs[:1], self.namespace.numbers_in(inputs[-1])
        name = f"{op_type}_{next(self.namespace.node_numbers)}"
        names = [self.namespace.unique(name.lower() + (f"_{index}" if index else "")) for index in range(outputs)]
        given = {key: value for key, value in attributes.items() if value is not None}
        self.graph.nodes.append(Node(name, op_type, domain, inputs, names, given, self.origins, dict(self.metadata)))
        self._returnable.update(names)
        return names

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.nodes(op_type, *inputs, outputs=1, **attributes)[0]

    def shared(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Add a node of arithmetic on sizes, or reuse an equal one that another op has added."""
        key = op_type, inputs, tuple(attributes.items())
        if key not in self._shared:
            self._shared[key] = self._size_node(op_type, *inputs, **attributes)
        return self._shared[key]

    def _size_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = self.node(op_type, *inputs, **attributes)
        self.graph.nodes[-1].origins = tuple(map(derived_from, self.origins))
        return name

    def ints(self, dims: Iterable[Dim]) -> str:
        """Return a 1-D int64 tensor of these sizes."""
        return self.sizes.vector(tuple(dims))

    def scalar(self, value: Dim | Number, dtype: torch.dtype = torch.int64) -> str:
        if isinstance(value, Number):
            return self.namespace.initializer(scalar_constant(value, dtype))
        return self.sizes.scalar(value) if dtype == torch.int64 else self.cast(self.sizes.scalar(value), dtype)

    def constant(self, tensor: torch.Tensor) -> str:
        return self.namespace.initializer(Stored(tensor)) if tensor.numel() else self.empty(TensorType.of(tensor))

    def empty(self, type: TensorType) -> str:
        """Return a tensor that has no elements. OpenVINO would read an empty initializer as a scalar."""
        zeros = self.node("ConstantOfShape", self.ints(type.shape))
        return zeros if type.dtype == torch.float32 else self.cast(zeros, type.dtype)

    def cast(self, name: str, dtype: torch.dtype) -> str:
        return self.node("Cast", name, to=onnx_dtype(dtype))

    def name_of(self, value: Value) -> str:
        if value.constant and value not in self.namespace.tensors:
            return self.namespace.initializer(value.constant)
        return self.namespace.tensors[value]

    def add_input(self, type: TensorType, name: str = "") -> str:
        name = name or self.namespace.unique(f"argument_{next(self.namespace.node_numbers)}")
        self.graph.inputs.append((name, type))
        return name

    def add_optional_input(self, type: TensorType, default: int, meaning: str) -> str:
        """Add an input to the main graph that is filled with `default` unless a call gives it."""
        # As a recipe of its own it is never merged with a constant that happens to be equal.
        filled = Recipe(type, meaning, partial(torch.full, type.shape, default, dtype=type.dtype, device="cpu"), ())
        return self.add_input(type, self.namespace.initializer(filled))

    def add_output(self, name: str, type: TensorType) -> None:
        """Add an output to a nested graph, in which each output must come from a node of its own."""
        if name not in self._returnable:
            name = self.node("Identity", name)
        self._returnable.remove(name)
        self.graph.outputs.append((name, type))

    def nested(self) -> "NodeWriter":
        return NodeWriter(self.namespace, self.opset, self.quirks, self)

    def either(
        self,
        condition: str,
        type: TensorType,
        taken: Callable[["NodeWriter"], str],
        otherwise: Callable[["NodeWriter"], str],
    ) -> str:
        """Add an If that gives one tensor. Each function writes its branch with the writer that it is given."""
        first, second = self.nested(), self.nested()
        first.add_output(taken(first), type)
        second.add_output(otherwise(second), type)
        return self.node("If", condition, then_branch=first.graph, else_branch=second.graph)

    def write(self, graph: Graph, arguments: Sequence[str]) -> list[str]:
        """Emit an IR graph's ops, and return the tensor names of its results."""
        enclosing = self.origins, self.metadata
        for argument, name in zip(graph.arguments, arguments, strict=True):
            self.namespace.tensors[argument] = name
            self.sizes.offer(name, argument.shape)
        for op in graph:
            if op.kind != "constant":
                self._write_op(op)
            elif 0 in op.result.shape:
                self.origins, self.metadata = op.origins, {"passes": op.passes}
                name = self.empty(op.result.type)
                self.namespace.tensors[op.result], self.graph.types[name] = name, op.result.type
        self.origins, self.metadata = enclosing
        return [self.name_of(result) for result in graph.results]

    def _write_op(self, op: Op) -> None:
        if op.kind not in EMITTERS:
            raise IRError(f"there is no ONNX form of {op}")
        self.origins, self.metadata = op.origins, {"passes": op.passes, **dict(op.notes)}
        attributes = {name: value for name, value in op.attributes.items() if name != "binds"}
        try:
            for value in (*op.operands, *op.results):
                onnx_dtype(value.dtype)
            names = as_tuple(EMITTERS[op.kind](self, op, *map(self.name_of, op.operands), **attributes))
        except Unsupported as error:
            self.namespace.refusals.append(Refusal(op.origins[-1], str(error)))
            names = ("",) * len(op.results)
        for result, name in zip(op.results, names, strict=True):
            self.namespace.tensors[result] = name
            self.graph.types[name] = result.type
            if op.binds:
                self.sizes.offer(name, result.shape)
