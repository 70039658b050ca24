"""Runs the parts of one entry point in turn."""

from collections.abc import Mapping

import onnxruntime as ort

from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact
from tracemark.formats.signature import Route
from tracemark.runtime.executor import Executor
from tracemark.runtime.inputs import Array


class Pipeline:
    def __init__(self, artifact: Artifact, route: Route, executors: Mapping[str, Executor]) -> None:
        _check_wiring(artifact, route)
        self._outputs = [spec.name for spec in route.signature.outputs]
        last_reader = {name: step for step in route.steps for name in step.inputs if name not in self._outputs}
        self._steps = [
            (
                executors[step.part],
                list(zip([spec.name for spec in artifact.parts[step.part].signature.inputs], step.inputs, strict=True)),
                step.outputs,
                [name for name, reader in last_reader.items() if reader is step],
            )
            for step in route.steps
        ]

    @property
    def providers(self) -> list[str]:
        return list(dict.fromkeys(name for executor, *_ in self._steps for name in executor.providers))

    def run(self, inputs: Mapping[str, Array], control: ort.RunOptions | None) -> list[Array]:
        tensors = dict(inputs)
        for executor, bindings, outputs, spent in self._steps:
            results = executor.run({own: tensors[name] for own, name in bindings}, control)
            tensors.update(zip(outputs, results, strict=True))
            for name in spent:
                del tensors[name]
        return [tensors[name] for name in self._outputs]


def _check_wiring(artifact: Artifact, route: Route) -> None:
    known = {spec.name for spec in route.signature.inputs}
    for step in route.steps:
        part = artifact.parts[step.part].signature if step.part in artifact.parts else None
        fits = part and (len(part.inputs), len(part.outputs)) == (len(step.inputs), len(step.outputs))
        if not fits or not known.issuperset(step.inputs):
            raise ArtifactError(f"{artifact.path} is damaged: the wiring of the part {step.part!r} does not fit")
        known.update(step.outputs)
    if missing := [spec.name for spec in route.signature.outputs if spec.name not in known]:
        raise ArtifactError(f"{artifact.path} is damaged: no part gives the output {missing[0]!r}")
