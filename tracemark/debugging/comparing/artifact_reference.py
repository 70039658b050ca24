"""Makes another artifact the reference of a comparison, which then needs no torch."""

from collections.abc import Iterator, Mapping
from functools import partial

from tracemark.debugging.attribution import draws_random
from tracemark.debugging.comparing import pairing
from tracemark.debugging.comparing.checking import Comparable, comparable_tensors
from tracemark.debugging.comparing.float_caches import WithFloatCaches
from tracemark.debugging.comparing.reference import Expectation, Run, StoredValue, output_label
from tracemark.debugging.feeding import Arguments, bind_inputs
from tracemark.debugging.probing.probe import Probe
from tracemark.debugging.probing.subject import Role, Subject
from tracemark.debugging.reading import with_graphs
from tracemark.debuginfo.labels import fx_node_of
from tracemark.debuginfo.locations import Position
from tracemark.errors import InputError, UsageError
from tracemark.formats.artifact import Artifact
from tracemark.runtime.states import initial_states
from tracemark.signatures.int8_caches import Int8Caches
from tracemark.signatures.signature import Signature, TensorSpec
from tracemark.support.arrays import Array, numpy_dtype
from tracemark.support.differences import is_integral

_STEPPED = ("Floor", "Ceil", "Round", "Sign", "Mod")


class ArtifactReference:
    def __init__(self, artifact: Artifact, signature: Signature, arguments: Arguments, threads: int | None) -> None:
        entrypoint = signature.name if len(artifact.routes) > 1 else None
        self._artifact = with_graphs(artifact, entrypoint)
        self._route = self._artifact.route(entrypoint)
        self._threads = threads
        self._labels: dict[str, str] = {}
        self.arguments = arguments
        self.states: Mapping[str, Array] = initial_states(artifact)
        self._caches = Int8Caches(self._route.signature, self.states)
        self.notes: list[str] = []

    def pair_with(self, subject: Subject) -> set[str]:
        start = partial(Probe, self._artifact, self._route, threads=self._threads)
        self._probe = WithFloatCaches(start, self._caches, self._inputs(subject))
        ours, theirs = map(pairing.origins_by_fx_node, (subject.operations, self._probe.operations))
        labels, available = pairing.labels_of(subject.operations), pairing.labels_of(self._probe.operations)
        if all(pairing.same_place(ours[name], theirs[name]) for name in ours.keys() & theirs.keys()):
            paired = pairing.renamed_labels(labels, {node: node for node in map(fx_node_of, labels)})
        else:
            paired = pairing.renamed_labels(labels, pairing.pair_by_origin(ours, theirs))
            self.notes.append("the artifacts are from different exports, so their ops were paired by origin")
        self._labels = {label: paired[label] for label in available & paired.keys()}
        if not self._labels:
            self.notes.append("the artifacts have no op in common, so only their outputs were compared")
        checked = set(self._labels.values())
        outputs = self._paired("outputs", self._route.signature.outputs, subject.signature.outputs)
        self._labels |= {output_label(own): output_label(name) for own, name in outputs.items()}
        return checked

    def expectations(self) -> Iterator[Expectation]:
        local, own = (comparable_tensors(self._probe.executions(), self._labels.keys()) for _ in Run)
        for pair in zip(local, own, strict=True):
            yield self._expectation(dict(zip((Run.LOCAL, Run.OWN), pair, strict=True)))

    def source_outputs(self) -> Mapping[str, Array]:
        return {}

    def _expectation(self, runs: Mapping[Run, Comparable]) -> Expectation:
        local = runs[Run.LOCAL]
        origins, cone = local.operation.origins, local.cone
        if not origins:
            raise UsageError(f"{self._artifact.path} does not say where its op {local.operation.name} came from")
        stored = [StoredValue(leaf.name, leaf.array) for leaf in cone.leaves if _is_weight(leaf.role, leaf.array)]
        return Expectation(
            self._labels[local.label],
            next((one for one in origins if one.fx_node == fx_node_of(local.label)), origins[-1]),
            {run: one.tensor.array for run, one in runs.items()},
            partial(_adopt, runs),
            covers=[one for op in cone.operations for one in op.origins if one.position is not Position.DERIVED],
            weights=[one.name for one in stored],
            stored=stored,
            precision=cone.precision,
            is_random=any(draws_random(op.kind) for op in cone.operations),
            is_stepped=local.operation.kind in _STEPPED,
        )

    def _inputs(self, subject: Subject) -> dict[str, Array]:
        signature = self._caches.signature
        names, arrays = self._paired("inputs", signature.inputs, subject.signature.inputs), {}
        for spec in signature.inputs:
            array, dtype = subject.inputs[names[spec.name]], numpy_dtype(spec.dtype)
            arrays[spec.name] = array if is_integral(array) else array.astype(dtype, copy=False)
        try:
            return bind_inputs(signature, ((), arrays), {})
        except InputError as error:
            raise InputError(f"for {self._artifact.path}, {error}") from error

    def _paired(self, side: str, own: tuple[TensorSpec, ...], subjects: tuple[TensorSpec, ...]) -> dict[str, str]:
        """Pair inputs or outputs by name if both sides have the same names, and otherwise by position."""
        names, others = [spec.name for spec in own], [spec.name for spec in subjects]
        if len(names) != len(others):
            raise UsageError(
                f"the artifacts are not of one model: {self._artifact.path} has the {side} {', '.join(names)}, "
                f"and the other {', '.join(others)}"
            )
        return dict(zip(names, names if set(names) == set(others) else others, strict=True))


def _is_weight(role: Role, array: Array) -> bool:
    """Return whether a tensor is a real weight, and not an axis, a shape or an epsilon."""
    return role is Role.WEIGHT and array.size > 1 and not (is_integral(array) and array.itemsize > 1)


def _adopt(runs: Mapping[Run, Comparable], run: Run, array: Array, differs: bool) -> None:
    tensor = runs[run].tensor
    tensor.array = array.astype(tensor.array.dtype, copy=False)
