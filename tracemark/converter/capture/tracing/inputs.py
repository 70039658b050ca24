"""Gives a trace its placeholders: the module's weights, other tensors that it turns out to use, and the arguments."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind
from torch.fx import Node

from tracemark.converter.capture.dynamic_shapes import DynamicAxis
from tracemark.converter.capture.examples import Examples
from tracemark.converter.capture.tracing.assumptions import Assumptions
from tracemark.converter.capture.tracing.fakes import Fakes
from tracemark.converter.capture.tracing.graphs import GraphBuilder
from tracemark.converter.capture.tracing.layouts import Layout
from tracemark.converter.fx.torch_private import (
    ConstantSource,
    DimDynamic,
    FakeTensor,
    argument_sources,
    is_traceable_wrapper_subclass,
    non_persistent_buffers,
    size_source,
    tree_flatten,
    tree_unflatten,
)
from tracemark.errors import UsageError

UNNAMED = "lifted_tensor_"
"""How the name of a constant starts if no attribute holds it."""

_PREFIXES = {InputKind.PARAMETER: "p_", InputKind.BUFFER: "b_", InputKind.CONSTANT_TENSOR: "c_"}
_CONSTANTS = (bool, int, float, str, type(None))


@dataclass(frozen=True, slots=True)
class Lifted:
    """A tensor that is not an argument, and that the program therefore holds under a name."""

    kind: InputKind
    name: str
    tensor: Tensor
    is_persistent: bool = True


class Inputs:
    """The placeholders of one trace, and the builder of the graph that they start."""

    def __init__(self, module: nn.Module, fakes: Fakes, assumptions: Assumptions, variables: dict[str, Any]) -> None:
        self.builder = GraphBuilder(fakes, assumptions, self._lift_constant)
        self.lifted: dict[Node, Lifted] = {}
        self.arguments: list[Node] = []
        self.examples: dict[Node, Any] = {}
        """The example's value of each placeholder."""
        self._module, self._fakes, self._assumptions = module, fakes, assumptions
        self.variables = variables
        """The symbolic size of each `Dim`, and of each dynamic axis that has no name."""
        self._unnamed = (f"{UNNAMED}{number}" for number in count())
        # A sparse weight is lifted only if it is used as it is, and then as a constant.
        named = [*module.named_parameters(), *module.named_buffers(), *_plain_tensors(module)]
        self._attribute_names = {id(tensor): name for name, tensor in reversed(named)}
        self._last: Node | None = None
        for one in _weights(module):
            self._lift(one)

    def fake_arguments(self, examples: Examples) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments to trace with, which have a symbol for each dynamic size."""
        leaves, structure = tree_flatten((examples.args, examples.kwargs))
        sources = argument_sources(self._module, examples.args, examples.kwargs)
        sizes: list[dict[int | None, Any]] = [{} for _ in leaves]
        given = zip(examples.axes, examples.sizes_in(leaves), strict=True)
        # A variable takes its source from an axis that it is, in preference to one that is derived from it.
        for one, size in sorted(given, key=lambda pair: hasattr(pair[0].dim, "root")):
            sizes[one.input][one.axis] = self._size(one, size, size_source(sources[one.input], one.axis))
        fakes = [self._fake(*one) for one in zip(leaves, sizes, sources, strict=True)]
        for leaf, fake, source in zip(leaves, fakes, sources, strict=True):
            name = "_".join(re.findall(r"[^\W_]+", source.name.removeprefix("L"))).lower()
            self.arguments.append(self.builder.placeholder(name, fake))
            self.examples[self.arguments[-1]] = leaf
        return tree_unflatten(fakes, structure)  # type: ignore[no-any-return]

    def _size(self, axis: DynamicAxis, size: int, source: Any) -> Any:
        root = getattr(axis.dim, "root", axis.dim)
        is_derived, name = root is not axis.dim, axis.name or source.name
        if name not in self.variables:
            start = axis.size_at(0)
            example = (size - start) // (axis.size_at(1) - start)
            source = ConstantSource(name) if is_derived else source
            self.variables[name] = self._variable(example, source, is_size=axis.axis is not None)
        variable = self.variables[name]
        if isinstance(symbol := getattr(variable, "node", None) and variable.node.expr, sympy.Symbol):
            known = self._assumptions.var_to_range[symbol]
            lower = known.lower if root.min is None else root.min
            self._assumptions.constrain_symbol_range(symbol, lower, known.upper if root.max is None else root.max)
        return axis.dim.fn(variable) if is_derived else variable

    def _variable(self, example: int, source: Any, is_size: bool) -> Any:
        if not is_size:
            return self._assumptions.create_unspecified_symint_and_symbol(example, source, DimDynamic.DYNAMIC)
        symbol = self._assumptions.create_symbol(example, source, DimDynamic.DYNAMIC)
        return self._assumptions.create_symintnode(symbol, hint=example, source=source)

    def _fake(self, example: Any, sizes: dict[int | None, Any], source: Any) -> Any:
        if isinstance(example, _CONSTANTS):
            return sizes.get(None, example)
        if not isinstance(example, Tensor) or is_traceable_wrapper_subclass(example):
            name = source.name.removeprefix("L")
            raise UsageError(
                f"the example's argument {name} is a {type(example).__name__}, but an input must be a plain tensor, a "
                "number, a string or None, or a tuple, list or dict of those. Register a dataclass with "
                "torch.export.register_dataclass, or wrap the model in a module that builds the object from tensors"
            )
        if example.layout != torch.strided or example.is_nested:
            return self._fakes.mode.from_tensor(example, static_shapes=True)
        shape = tuple(sizes.get(axis, size) for axis, size in enumerate(example.shape))
        layout = Layout(example.dtype, example.device, shape, _strides_like(example, shape), example.storage_offset())
        return self._fakes.make(layout)

    def _lift_constant(self, fake: FakeTensor) -> Node | None:
        if (tensor := self._fakes.originals.get(id(fake))) is None:
            return None
        name = self._attribute_names.get(id(tensor)) or next(self._unnamed)
        return self._lift(Lifted(InputKind.CONSTANT_TENSOR, name, tensor))

    def _lift(self, lifted: Lifted) -> Node:
        root, fake = self.builder.regions[0], self._fakes.twin(lifted.tensor)
        first_name = root.tensors.get(id(fake))
        name = _PREFIXES[lifted.kind] + re.sub(r"\W", "_", lifted.name, flags=re.ASCII).lower()
        with root.graph.inserting_after(self._last) if self._last else root.graph.inserting_before(None):
            node = self._last = self.builder.placeholder(name, fake, root)
        root.tensors[id(fake)] = first_name or node
        self.lifted[node], self.examples[node] = lifted, lifted.tensor
        return node


def argument_names(examples: Examples) -> list[str]:
    """Return a name for each argument of the call. Those that `*args` takes are numbered."""
    names = []
    for name, value in examples.signature.bind_partial(*examples.args).arguments.items():
        is_many = examples.signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}_{index}" for index in range(len(value))] if is_many else [name]
    return [*names, *examples.kwargs]


def _weights(module: nn.Module) -> Iterator[Lifted]:
    for name, parameter in module.named_parameters(remove_duplicate=False):
        yield from (Lifted(InputKind.PARAMETER, *one) for one in _dense_parts(name, parameter))
    unsaved = non_persistent_buffers(module)
    for name, buffer in module.named_buffers(remove_duplicate=False):
        yield from (Lifted(InputKind.BUFFER, *one, name not in unsaved) for one in _dense_parts(name, buffer))


def _dense_parts(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield a tensor, or else the ones inside a subclass such as torchao's, which are what operators end up with."""
    if is_traceable_wrapper_subclass(tensor):
        for attribute in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, attribute), Tensor):
                yield from _dense_parts(f"{name}.{attribute}", inner)
    elif tensor.layout == torch.strided and not tensor.is_quantized and not nn.parameter.is_lazy(tensor):
        yield name, tensor


def _plain_tensors(root: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, module in root.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                full_name = f"{path}.{name}".lstrip(".")
                yield from _dense_parts(full_name, value) if value.layout == torch.strided else [(full_name, value)]


def _strides_like(example: Tensor, shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return strides for a shape that keep the example's order of axes, and its gaps and overlaps."""
    strides: list[Any] = [0] * example.ndim
    span, example_span = 1, 1
    order = reversed(range(example.ndim))
    for axis in order if example.is_contiguous() else sorted(order, key=example.stride):
        stride = example_span if example.is_contiguous() else example.stride(axis)
        strides[axis] = stride and span + (stride - example_span)
        if stride and example.shape[axis] > 1:
            span, example_span = strides[axis] * shape[axis], stride * example.shape[axis]
    return tuple(strides)
