"""Makes eager PyTorch the reference of a comparison, allowing for ties and for the effect of rounding."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from operator import getitem
from typing import Any

import torch
from torch.fx import Node, map_arg

from tracemark.converter.fx import schemas
from tracemark.converter.fx.arrays import to_array, to_tensor
from tracemark.converter.fx.torch_private import OpOverload, operator_name
from tracemark.converter.importer.origins import OriginReader
from tracemark.debugging.comparing import eager_run, pairing
from tracemark.debugging.comparing.eager_run import Call, EagerRun, refuse_model, tensors_in, written_tensors
from tracemark.debugging.comparing.models import EagerModel, module_outputs
from tracemark.debugging.comparing.reference import Expectation, Run, StoredValue, output_label
from tracemark.debugging.probing.subject import Subject
from tracemark.errors import ExecutionError
from tracemark.ir.constants import holds_data
from tracemark.support.arrays import Array

_PICKING = ("topk", "sort", "argsort", "kthvalue", "mode", "median", "nanmedian")
_STEPPED = ("floor", "ceil", "round", "trunc", "frac", "sign", "sgn", "heaviside", "floor_divide", "remainder", "fmod")
_NOISE_SAMPLES = 3


@dataclass(frozen=True, slots=True)
class _Cone:
    """The FX nodes that went into a value since the last checked values."""

    nodes: Mapping[Node, None] = field(default_factory=dict)
    stored: Mapping[Node, torch.Tensor] = field(default_factory=dict)
    is_random: bool = False

    def __or__(self, other: "_Cone") -> "_Cone":
        return _Cone({**self.nodes, **other.nodes}, {**self.stored, **other.stored}, self.is_random or other.is_random)


class EagerReference:
    def __init__(self, model: EagerModel) -> None:
        self._model = model
        self._graph = eager_run.InlinedGraph(model.program.graph_module)
        self._origin = OriginReader(model.program.graph_module)
        self._cones: dict[Node, _Cone] = {}
        self._last_writers: dict[Node, Node] = {}
        self.arguments = model.arguments
        self.states: Mapping[str, Array] = {
            name: to_array(one) for name, one in model.tensors.items() if holds_data(one)
        }
        self.notes: list[str] = []

    def pair_with(self, subject: Subject) -> set[str]:
        self._binding = eager_run.Binding(self._model, self._graph, subject)
        self._outputs = self._binding.outputs()
        self._runs = {run: EagerRun(self._graph, self._binding.inputs) for run in Run}
        reads = {call.node.name: {one.name for one in call.operands} for call in self._graph.calls}
        pairs = pairing.without_namesakes(self._pair(subject), subject.operations, reads)
        emitted = pairing.emitted_fx_nodes(subject.operations)
        self._emitted = {name for name, ours in pairs.items() if ours in emitted}
        labels = pairing.renamed_labels(pairing.labels_of(subject.operations), pairs)
        # A lowering is free to give anything for one of several results that nothing reads.
        picks = (call.arguments[0] for call in self._graph.calls if call.node.target is getitem and call.node.users)
        read = {f"{node.name}:{index}" for node, index in picks}
        self._labels = {name: label for name, label in labels.items() if ":" not in name or name in read}
        if not self._labels and not pairing.labels_of(subject.operations):
            self.notes.append("the artifact does not say which values its ops hold, so only its outputs were compared")
        if changed := self._binding.changed_states:
            self.notes.append(f"the model holds another value of {', '.join(changed)}; both began from the artifact's")
        return set(self._labels.values())

    def expectations(self) -> Iterator[Expectation]:
        kept = {one for one in self._outputs.values() if isinstance(one, Node)}
        for call, spent in self._graph.with_spent_nodes(kept):
            yield from self._step(call)
            for run in self._runs.values():
                run.forget(spent)
            for node in spent:
                self._cones.pop(node, None)
        for name, result in self._outputs.items():
            yield self._output(name, result)

    def source_outputs(self) -> Mapping[str, Array]:
        if self._model.module is None or self._binding.changed_states:
            return {}
        inputs = self._binding.inputs
        written = {id(inputs[node]) for node in self._binding.weights if node in self._runs[Run.OWN].written}
        try:
            return dict(zip(self._outputs, module_outputs(self._model, inputs, written), strict=False))
        except ExecutionError as error:
            self.notes.append(str(error))
            return {}

    def _pair(self, subject: Subject) -> dict[str, str]:
        """Return the subject's name for each FX node of the model."""
        counts = Counter(call.node.name for call in self._graph.calls)
        theirs = {call.node.name: self._origin(call.node) for call in self._graph.calls}
        ours = {name: one for name, one in pairing.origins_by_fx_node(subject.operations).items() if counts[name] < 2}
        keys = {name: pairing.module_key(one) for name, one in theirs.items()}
        known = set(keys.values())
        if strangers := [origin for origin in ours.values() if pairing.module_key(origin) not in known]:
            refuse_model(f"it has nothing like the artifact's op at {strangers[0]}")
        by_name = {name: name for name, count in counts.items() if count == 1}
        if all(name in theirs and pairing.same_place(one, theirs[name]) for name, one in ours.items()):
            return by_name
        places = set(map(pairing.line_key, theirs.values()))
        if moved := [one for one in ours.values() if pairing.line_key(one) not in places]:
            self.notes.append(f"the model's source is not as it was converted, first at {moved[0]}")
            if all(pairing.module_key(one) == keys.get(name) for name, one in ours.items()):
                return by_name
        self.notes.append("the artifact is from another export of the model, so ops were paired by origin")
        return pairing.pair_by_origin(ours, theirs)

    def _step(self, call: Call) -> Iterator[Expectation]:
        local, node = self._runs[Run.LOCAL], call.node
        try:
            for run in self._runs.values():
                run.run(call)
        except Exception as error:
            raise ExecutionError(f"eager PyTorch fails at {self._origin(node)}: {error}") from error
        value, cone = local.values[node], self._cone_of(call)
        results: dict[Any, Any] = dict(enumerate(value)) if isinstance(value, list | tuple) else {None: value}
        names = {index: node.name if index is None else f"{node.name}:{index}" for index in results}
        checked = [index for index, name in names.items() if name in self._labels and tensors_in(results[index])]
        for index in checked:
            yield self._expectation(call, index, self._labels[names[index]], cone)
        if not checked and tensors_in(value):
            self._cones[node] = cone
        for alias in (alias for tensor in written_tensors(call, local.values) for alias in local.aliases(tensor)):
            self._last_writers[alias] = node
            if not checked:
                self._cones[alias] = self._cones.get(alias, _Cone()) | cone

    def _cone_of(self, call: Call) -> _Cone:
        local, name = self._runs[Run.LOCAL], call.node.name
        cone = _Cone(is_random=local.drew_random)
        for operand in call.operands:
            cone |= self._cones.get(operand, _Cone({operand: None} if operand in self._binding.weights else {}))
            is_weight = operand in self._binding.weights and operand not in self._last_writers
            is_folded = operand.op != "placeholder" and operand in self._cones and operand.name not in self._emitted
            is_stored = (is_weight or is_folded) and name in self._emitted
            if is_stored and isinstance(value := local.values[operand], torch.Tensor):
                cone |= _Cone(stored={operand: value})
        return cone | _Cone({call.node: None})

    def _expectation(self, call: Call, index: int | None, label: str, cone: _Cone) -> Expectation:
        values = {key: run.values[call.node] for key, run in self._runs.items()}
        tensors = {key: value if index is None else value[index] for key, value in values.items()}
        local = tensors[Run.LOCAL]

        def noise(run: Run, epsilon: float) -> Array | None:
            found = _rounding_noise(call, self._runs[run], index, epsilon)
            return None if found is None else to_array(found)

        return self._described(
            label,
            call.node,
            tensors,
            cone,
            adopt=lambda run, array, differs: self._runs[run].replace(call, index, to_tensor(array, local), differs),
            is_stepped=_is_stepped(call),
            is_a_tie=lambda found: _is_a_tie(call, self._runs[Run.LOCAL].values, local, to_tensor(found, local)),
            noise=noise,
        )

    def _output(self, name: str, result: Any) -> Expectation:
        is_node = isinstance(result, Node)
        values = {key: run.values[result] if is_node else result for key, run in self._runs.items()}
        node = self._last_writers.get(result, result) if is_node else self._model.program.graph.output_node()
        cone = self._cones.get(result, _Cone()) if is_node else _Cone()
        return self._described(output_label(name), node, values, cone, adopt=lambda run, array, differs: None)

    def _described(self, label: str, node: Node, values: Mapping[Run, Any], cone: _Cone, **more: Any) -> Expectation:
        weights = self._binding.weights
        stored = [
            StoredValue(weights.get(one, one.name), to_array(value), None if one in weights else self._origin(one))
            for one, value in cone.stored.items()
        ]
        arrays = {run: to_array(value) for run, value in values.items()}
        return Expectation(
            label,
            self._origin(node),
            arrays,
            covers=[self._origin(one) for one in cone.nodes if one not in weights],
            weights=[weights[one] for one in cone.nodes if one in weights],
            stored=stored,
            is_random=cone.is_random,
            **more,
        )


def _is_stepped(call: Call) -> bool:
    return _operator(call) in _STEPPED or call.arguments[1].get("rounding_mode") is not None


def _is_a_tie(call: Call, values: Mapping[Node, Any], expected: torch.Tensor, found: torch.Tensor) -> bool:
    """Return whether both results pick equal elements, in an order that the op allows."""
    if _operator(call) not in _PICKING or not isinstance(op := call.node.target, OpOverload):
        return False
    bound: Any = map_arg(schemas.bind(op, *call.arguments), values.__getitem__)
    x, axis = bound["self"], bound.get("dim")
    if axis is None or bound.get("stable") or not x.ndim:
        return False
    picks = [one if one.ndim == x.ndim else one.unsqueeze(axis) for one in (expected, found)]
    if not expected.is_floating_point():
        ordered = picks[1].sort(axis).values
        if ordered.min() < 0 or ordered.max() >= x.shape[axis] or (ordered.diff(dim=axis) == 0).any():
            return False
        picks = [x.gather(axis, one) for one in picks]
    if bound.get("sorted") is False:
        picks = [one.sort(axis).values for one in picks]
    return bool(((picks[0] == picks[1]) | picks[0].isnan() & picks[1].isnan()).all())


def _rounding_noise(call: Call, run: EagerRun, index: int | None, epsilon: float) -> torch.Tensor | None:
    """Measure how far each element of a result moves if the operands round otherwise. A sum that cancels moves far."""
    if written_tensors(call, run.values):
        return None
    generator = torch.Generator().manual_seed(0)

    def shaken(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return value
        # Towards zero, so that nothing overflows.
        shift = torch.rand(value.shape, generator=generator).to(value.device, value.dtype) * (2 * epsilon)
        return torch.where(value.isfinite(), value - value * shift, value)

    def pick(result: Any) -> torch.Tensor:
        tensor: torch.Tensor = result if index is None else result[index]
        return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor

    exact = pick(run.values[call.node])
    noise = torch.zeros_like(exact, dtype=torch.promote_types(exact.dtype, torch.float32))
    for _ in range(_NOISE_SAMPLES):
        try:
            moved = pick(run.evaluate(call, {node: shaken(run.values[node]) for node in call.operands}))
            noise = torch.maximum(noise, (moved - exact).abs().nan_to_num(0, 0, 0))
        except RuntimeError:
            # The operands no longer suit the op, or its result changed shape.
            return None
    # So few samples miss the noise of some elements.
    return noise.clamp_min(noise.median())


def _operator(call: Call) -> str:
    return operator_name(call.node.target).rstrip("_")
