"""Runs an exported program node by node with eager kernels, on the subject's inputs and state."""

import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node, map_arg

from tracemark.converter.fx import schemas
from tracemark.converter.fx.arrays import to_array, to_tensor
from tracemark.converter.fx.graphs import user_inputs
from tracemark.converter.fx.torch_private import OpOverload, operator_name, tree_leaves
from tracemark.converter.importer.walker import REGION_WRAPPERS
from tracemark.debugging.comparing.models import EagerModel
from tracemark.debugging.probing.subject import Subject
from tracemark.errors import UsageError
from tracemark.ir.constants import memory_key
from tracemark.ir.types import dtype_name
from tracemark.support.arrays import Array

_UNINITIALIZED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")


@dataclass(frozen=True, slots=True)
class Call:
    """A node, with its arguments as they are once the no_grad and autocast wrappers around it are gone."""

    node: Node
    arguments: Any
    operands: tuple[Node, ...]
    autocasts: tuple[tuple[Any, ...], ...]


class InlinedGraph:
    """An exported graph as one list of calls, with its wrappers inlined. Control flow stays whole."""

    def __init__(self, module: GraphModule) -> None:
        self.calls: list[Call] = []
        self.attributes: dict[Node, Any] = {}
        self._autocasts: list[tuple[Any, ...]] = []
        self.placeholders: list[Node] = module.graph.find_nodes(op="placeholder", sort=False)
        self.results: list[Any] = list(self._inline(module, self.placeholders))

    def with_spent_nodes(self, kept: Collection[Node]) -> Iterator[tuple[Call, list[Node]]]:
        """Yield each call, with the results that nothing reads after it."""
        last = {node: call for call in self.calls for node in (call.node, *call.operands)}
        for call in self.calls:
            nodes = (node for node in (call.node, *call.operands) if node.op == "call_function")
            yield call, [node for node in nodes if last[node] is call and node not in kept]

    def _inline(self, module: GraphModule, inputs: list[Any]) -> Any:
        inlined: dict[Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder", sort=False), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                inlined[node], self.attributes[node] = node, operator.attrgetter(str(node.target))(module)
            elif node.op not in ("placeholder", "output"):
                inlined[node] = self._visit(node, map_arg((node.args, node.kwargs), inlined.__getitem__))
        return map_arg(module.graph.output_node().args[0], inlined.__getitem__)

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
    """One run of the graph, call by call, which writes to none of the tensors that it was given."""

    def __init__(self, graph: InlinedGraph, inputs: Mapping[Node, Any]) -> None:
        given = {**graph.attributes, **inputs}
        self._has_writes = any(map(_written_arguments, graph.calls))
        self.values = {node: one.detach() if isinstance(one, torch.Tensor) else one for node, one in given.items()}
        self._borrowed = {_storage_of(one) for one in self.values.values() if isinstance(one, torch.Tensor)}
        self.written: set[Node] = set()
        """The nodes whose memory has been written to."""
        self.drew_random = False
        """Whether the last call drew random numbers."""

    def run(self, call: Call) -> None:
        for tensor in written_tensors(call, self.values):
            self.written.update(self.aliases(tensor))
            self._copy_before_write(tensor)
        self.values[call.node] = self.evaluate(call, self.values)

    def evaluate(self, call: Call, values: Mapping[Node, Any]) -> Any:
        target: Any = call.node.target
        arguments: Any = map_arg(call.arguments, values.__getitem__)
        # Modes are set for one call at a time, as the subject may be using torch in between.
        with ExitStack() as modes:
            modes.enter_context(torch.no_grad())
            for device, dtype, enabled, *_ in call.autocasts:
                modes.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
            before = torch.get_rng_state()
            result = target(*arguments[0], **arguments[1])
            self.drew_random = not torch.equal(before, torch.get_rng_state())
            torch.set_rng_state(before)  # the generator is the caller's
        return result.zero_() if operator_name(target) in _UNINITIALIZED else result

    def forget(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            del self.values[node]

    def aliases(self, tensor: torch.Tensor) -> Iterator[Node]:
        storage = _storage_of(tensor)
        return (node for node, value in self.values.items() if storage in map(_storage_of, tensors_in(value)))

    def replace(self, call: Call, index: int | None, new: torch.Tensor, differs: bool) -> None:
        """Go on from another value for a result, keeping what later writes would do to it."""
        value = self.values[call.node]
        old = value if index is None else value[index]
        operands = {_storage_of(one) for node in call.operands for one in tensors_in(self.values[node])}
        is_view = _storage_of(old) in operands and not written_tensors(call, self.values)
        if not is_view and _storage_of(old) not in self._borrowed and not _overlaps_itself(old):
            old.copy_(new)
        elif differs or not self._has_writes:
            fresh = torch.empty_like(old).copy_(new)
            self.values[call.node] = fresh if index is None else [*value[:index], fresh, *value[index + 1 :]]

    def _copy_before_write(self, tensor: torch.Tensor) -> None:
        """Move every view of the tensor's memory to a copy, if that memory is still the caller's."""
        if (borrowed := _storage_of(tensor)) in self._borrowed and tensor.numel():
            copy = tensor.untyped_storage().clone()
            for view in [one for one in tensors_in(list(self.values.values())) if _storage_of(one) == borrowed]:
                view.set_(copy, view.storage_offset(), view.shape, view.stride())


class Binding:
    """Gives a program the subject's inputs and state, and says which of its results are which outputs."""

    def __init__(self, model: EagerModel, graph: InlinedGraph, subject: Subject) -> None:
        program, lifted = model.program, model.tensors
        self._program, self._graph, self._subject = program, graph, subject
        specs = dict(zip(graph.placeholders, program.graph_signature.input_specs, strict=True))
        self.weights = {node: str(spec.target) for node, spec in specs.items() if spec.target in lifted}
        self.inputs: dict[Node, Any] = {
            node: torch.empty(0) if spec.kind == InputKind.TOKEN else getattr(spec.arg, "value", None)
            for node, spec in specs.items()
        }
        self.inputs |= {node: lifted[name] for node, name in self.weights.items()}
        self.changed_states: list[str] = []
        """The states whose value in the model is not the one that the subject starts from."""
        targets = {spec.target or spec.arg.name: node for node, spec in specs.items()}
        self._results = list(zip(program.graph_signature.output_specs, graph.results, strict=True))
        # A program that has been made functional returns its writes instead of doing them.
        self._returned = {targets[spec.target]: result for spec, result in self._results if spec.target in targets}
        self._nodes = self._bind_inputs()
        self._bind_states([spec.name for spec in subject.signature.inputs if spec.name not in self._nodes])

    def outputs(self) -> dict[str, Any]:
        """Return, by the subject's name for it, the node that ends up with each output, or the number that it is."""
        specs = self._subject.signature.outputs
        results = [one for spec, one in self._results if spec.kind == OutputKind.USER_OUTPUT and one is not None]
        # The model's own come first, those that are paired with a state among them.
        names, writes = [spec.name for spec in specs[: len(results)]], specs[len(results) :]
        if len(names) != len(results) or not all(spec.updates in self._nodes for spec in writes):
            refuse_model(f"it has {len(results)} outputs, and the artifact {sum(not one.updates for one in specs)}")
        updated = {spec.name: self._nodes[spec.updates] for spec in writes if spec.updates}
        states = {name: self._returned.get(node, node) for name, node in updated.items()}
        return dict(zip(names, results, strict=True)) | states

    def _bind_inputs(self) -> dict[str, Node]:
        nodes = [one.node for one in user_inputs(self._program) if not one.is_baked_in]
        specs = self._subject.signature.inputs
        if len(nodes) > len(specs):
            refuse_model(f"it has {len(nodes)} inputs, and the artifact {len(specs)}")
        for node, spec in zip(nodes, specs, strict=False):
            example, array = node.meta["val"], self._subject.inputs[spec.name]
            if isinstance(example, torch.Tensor) and not _fits(example, array):
                refuse_model(f"its input {node.name} is {dtype_name(example.dtype)}{list(example.shape)}, not {spec}")
            self.inputs[node] = to_tensor(array, example) if isinstance(example, torch.Tensor) else array.item()
        return {spec.name: node for node, spec in zip(nodes, specs, strict=False)}

    def _bind_states(self, names: list[str]) -> None:
        by_name = {name: node for node, name in self.weights.items()}
        renamed = [name for name in names if name not in by_name]
        unclaimed = [node for node in self._written() if self.weights[node] not in names] if renamed else []
        for name in names:
            array = self._subject.inputs[name]
            candidates = [by_name[name]] if name in by_name else unclaimed
            node = next((one for one in candidates if _fits(self.inputs[one], array)), None)
            if node is None and any(spec.updates == name for spec in self._subject.signature.outputs):
                refuse_model(f"it has no input or buffer for {name!r}")
            if node is not None:
                candidates.remove(node)
                self._start_from(name, node, array)

    def _start_from(self, name: str, node: Node, array: Array) -> None:
        self._nodes[name], old = node, self.inputs[node]
        new = to_tensor(array, old)
        if to_array(new).tobytes() != to_array(old).tobytes():
            self.changed_states.append(name)
            tied = [other for other in self.weights if memory_key(self.inputs[other]) == memory_key(old)]
            self.inputs |= dict.fromkeys(tied, torch.empty_like(old).copy_(new))

    def _written(self) -> list[Node]:
        """Return the weights that a run writes to, in the order in which the converter makes them states."""
        run = EagerRun(self._graph, self.inputs)
        for call, spent in self._graph.with_spent_nodes(()):
            run.run(call)
            run.forget(spent)
        written = [node for node in self.weights if node in run.written or node in self._returned]
        firsts: Mapping[object, Node] = {memory_key(self.inputs[node]): node for node in reversed(written)}
        return [node for node in written if node in firsts.values()]


def refuse_model(reason: str) -> NoReturn:
    raise UsageError(f"the model is not the one that the artifact came from, or was exported in another way: {reason}")


def written_tensors(call: Call, values: Mapping[Node, Any]) -> list[torch.Tensor]:
    return tensors_in(map_arg(_written_arguments(call), values.__getitem__))


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _written_arguments(call: Call) -> list[Any]:
    if not isinstance(op := call.node.target, OpOverload):
        return []
    bound, names = schemas.bind(op, *call.arguments), list(schemas.written_parameters(op))
    # The schemas of the batch and instance norms do not declare these writes.
    if "running_mean" in bound and bound.get("training", bound.get("use_input_stats")):
        names += ["running_mean", "running_var"]
    return [bound[name] for name in names]


def _storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _fits(example: torch.Tensor, array: Array) -> bool:
    """Return whether an array suits an input. Floats may differ in width, as an artifact can take narrower ones."""
    shape = (*example.shape, 2) if example.is_complex() else example.shape
    is_float = example.is_floating_point() or example.is_complex()
    is_same_kind = "float" in array.dtype.name if is_float else array.dtype.name == dtype_name(example.dtype)
    sizes = zip(shape, array.shape, strict=False)
    return is_same_kind and len(shape) == array.ndim and all(not isinstance(a, int) or a == b for a, b in sizes)
