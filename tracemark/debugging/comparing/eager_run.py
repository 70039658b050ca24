"""Runs an exported program node by node with eager kernels, writing to none of the tensors that it was given."""

import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves

from tracemark.converter.fx import schemas
from tracemark.converter.importer.walker import REGION_WRAPPERS

_UNINITIALIZED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")


@dataclass(frozen=True, slots=True)
class Call:
    """A node, with its arguments as they are once the no_grad and autocast wrappers around it are gone."""

    node: Node
    arguments: Any
    operands: tuple[Node, ...]
    autocasts: tuple[tuple[Any, ...], ...]


class InlinedGraph:
    """One list of calls. Control flow stays whole."""

    def __init__(self, module: GraphModule) -> None:
        self.calls: list[Call] = []
        self.attributes: dict[Node, Any] = {}
        self._autocasts: list[tuple[Any, ...]] = []
        self.placeholders: list[Node] = module.graph.find_nodes(op="placeholder", sort=False)
        self.results: list[Any] = list(self._inline(module, self.placeholders))

    def with_spent_nodes(self, kept: Collection[Node]) -> Iterator[tuple[Call, list[Node]]]:
        """Each call, with the results that nothing reads after it."""
        last = {node: call for call in self.calls for node in (call.node, *call.operands)}
        for call in self.calls:
            nodes = (node for node in (call.node, *call.operands) if node.op == "call_function")
            yield call, [node for node in nodes if last[node] is call and node not in kept]

    def _inline(self, module: GraphModule, inputs: list[Any]) -> Any:
        meanings: dict[Node, Any] = dict(
            zip(module.graph.find_nodes(op="placeholder", sort=False), inputs, strict=True)
        )
        for node in module.graph.nodes:
            if node.op == "get_attr":
                meanings[node], self.attributes[node] = node, operator.attrgetter(str(node.target))(module)
            elif node.op not in ("placeholder", "output"):
                meanings[node] = self._visit(node, map_arg((node.args, node.kwargs), meanings.__getitem__))
        return map_arg(module.graph.output_node().args[0], meanings.__getitem__)

    def _visit(self, node: Node, arguments: Any) -> Any:
        args, name = arguments[0], getattr(node.target, "__name__", "")
        if node.target is operator.getitem and not isinstance(args[0], Node):
            return args[0][args[1]]
        if name == "_enter_autocast":
            return self._autocasts.append(tuple(args))
        if name == "_exit_autocast":
            del self._autocasts[-1]
            return None
        if name in REGION_WRAPPERS:
            (body, *operands), depth = args[REGION_WRAPPERS[name] :], len(self._autocasts)
            self._autocasts += [tuple(args[: REGION_WRAPPERS[name]])] if name == "wrap_with_autocast" else []
            results = self._inline(self.attributes[body], operands)
            del self._autocasts[depth:]
            return results
        operands = []
        map_arg(arguments, operands.append)
        self.calls.append(Call(node, arguments, tuple(dict.fromkeys(operands)), tuple(self._autocasts)))
        return node


class EagerRun:
    """Torch's modes are set for one call at a time, as the subject may be using torch in between."""

    def __init__(self, graph: InlinedGraph, inputs: Mapping[Node, Any]) -> None:
        given = {**graph.attributes, **inputs}
        self._has_writes = any(map(_written_arguments, graph.calls))
        self.values = {node: one.detach() if isinstance(one, torch.Tensor) else one for node, one in given.items()}
        self._borrowed = {storage_of(one) for one in self.values.values() if isinstance(one, torch.Tensor)}
        self.written: set[Node] = set()
        """The nodes whose memory has been written to."""
        self.drew_random = False
        """Whether the last call did."""

    def run(self, call: Call) -> Any:
        for tensor in written_tensors(call, self.values):
            self.written.update(self.aliases(tensor))
            self._own(tensor)
        self.values[call.node] = self.evaluate(call, self.values)
        return self.values[call.node]

    def evaluate(self, call: Call, values: Mapping[Node, Any]) -> Any:
        target: Any = call.node.target
        arguments: Any = map_arg(call.arguments, values.__getitem__)
        with ExitStack() as modes:
            modes.enter_context(torch.no_grad())
            for device, dtype, enabled, *_ in call.autocasts:
                modes.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
            before = torch.get_rng_state()
            result = target(*arguments[0], **arguments[1])
            self.drew_random = not torch.equal(before, torch.get_rng_state())
            torch.set_rng_state(before)  # the generator is the caller's
        return result.zero_() if getattr(target, "_opname", "") in _UNINITIALIZED else result

    def forget(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            del self.values[node]

    def aliases(self, tensor: torch.Tensor) -> Iterator[Node]:
        storage = storage_of(tensor)
        return (node for node, value in self.values.items() if storage in map(storage_of, tensors_in(value)))

    def replace(self, call: Call, index: int | None, new: torch.Tensor, differs: bool) -> None:
        """Go on from another value for a result, keeping what later writes would do to it."""
        value = self.values[call.node]
        old = value if index is None else value[index]
        operands = {storage_of(one) for node in call.operands for one in tensors_in(self.values[node])}
        is_view = storage_of(old) in operands and not written_tensors(call, self.values)
        if not is_view and storage_of(old) not in self._borrowed and not _overlaps_itself(old):
            old.copy_(new)
        elif differs or not self._has_writes:
            fresh = torch.empty_like(old).copy_(new)
            self.values[call.node] = fresh if index is None else [*value[:index], fresh, *value[index + 1 :]]

    def _own(self, tensor: torch.Tensor) -> None:
        """Before the first write to memory that is the caller's, move every view of it to a copy."""
        if (borrowed := storage_of(tensor)) in self._borrowed and tensor.numel():
            copy = tensor.untyped_storage().clone()
            for view in [one for one in tensors_in(list(self.values.values())) if storage_of(one) == borrowed]:
                view.set_(copy, view.storage_offset(), view.shape, view.stride())


def written_tensors(call: Call, values: Mapping[Node, Any]) -> list[torch.Tensor]:
    return tensors_in(map_arg(_written_arguments(call), values.__getitem__))


def _written_arguments(call: Call) -> list[Any]:
    if not isinstance(op := call.node.target, OpOverload):
        return []
    bound, names = schemas.bind(op, *call.arguments), list(schemas.written_parameters(op))
    # The schemas of the batch and instance norms do not own up to these.
    if "running_mean" in bound and bound.get("training", bound.get("use_input_stats")):
        names += ["running_mean", "running_var"]
    return [bound[name] for name in names]


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
