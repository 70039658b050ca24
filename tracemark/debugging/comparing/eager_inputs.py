"""Gives an exported program the subject's inputs and state, and says which of its results are which outputs."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from tracemark.converter.fx.arrays import to_array, to_tensor
from tracemark.converter.fx.interface import user_inputs
from tracemark.debugging.comparing.eager_run import EagerRun, InlinedGraph
from tracemark.debugging.comparing.models import EagerModel
from tracemark.debugging.probing.subject import Subject
from tracemark.errors import UsageError
from tracemark.ir.constants import memory_key
from tracemark.ir.types import dtype_name
from tracemark.runtime.inputs import Array


def refuse_model(reason: str) -> NoReturn:
    raise UsageError(f"the model is not the one that the artifact came from, or was exported in another way: {reason}")


class Wiring:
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
        """Those that the model holds another value of than the subject starts from."""
        targets = {spec.target or spec.arg.name: node for node, spec in specs.items()}
        self._results = list(zip(program.graph_signature.output_specs, graph.results, strict=True))
        # A program that has been made functional returns its writes instead of doing them.
        self._returned = {targets[spec.target]: result for spec, result in self._results if spec.target in targets}
        self._nodes = self._bind_inputs()
        self._bind_states([spec.name for spec in subject.signature.inputs if spec.name not in self._nodes])

    def outputs(self) -> dict[str, Any]:
        """By the subject's name, the node that ends up with each output's value, or the number that it is."""
        specs = self._subject.signature.outputs
        results = [one for spec, one in self._results if spec.kind == OutputKind.USER_OUTPUT and one is not None]
        # The model's own come first, those that are paired with a state among them.
        names, writes = [spec.name for spec in specs[: len(results)]], specs[len(results) :]
        if len(names) != len(results) or not all(spec.updates in self._nodes for spec in writes):
            refuse_model(f"it has {len(results)} outputs, and the artifact {sum(not one.updates for one in specs)}")
        updated = {spec.name: self._nodes[spec.updates] for spec in writes if spec.updates}
        return dict(zip(names, results, strict=True)) | {
            name: self._returned.get(node, node) for name, node in updated.items()
        }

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
        """The weights that a run writes to, in the order in which the converter makes them states."""
        run = EagerRun(self._graph, self.inputs)
        for call, spent in self._graph.with_spent_nodes(()):
            run.run(call)
            run.forget(spent)
        written = [node for node in self.weights if node in run.written or node in self._returned]
        firsts: Mapping[object, Node] = {memory_key(self.inputs[node]): node for node in reversed(written)}
        return [node for node in written if node in firsts.values()]


def _fits(example: torch.Tensor, array: Array) -> bool:
    """Floats may differ in width, since an artifact can be asked to take narrower ones."""
    shape = (*example.shape, 2) if example.is_complex() else example.shape
    is_float = example.is_floating_point() or example.is_complex()
    is_same_kind = "float" in array.dtype.name if is_float else array.dtype.name == dtype_name(example.dtype)
    sizes = zip(shape, array.shape, strict=False)
    return is_same_kind and len(shape) == array.ndim and all(not isinstance(a, int) or a == b for a, b in sizes)
