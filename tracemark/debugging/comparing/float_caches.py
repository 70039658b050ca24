"""Shows a subject's int8 caches as the floats that they stand for, so that they compare with the model's."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Generic, TypeVar

from tracemark.debugging.probing.subject import Execution, Subject, Tensor
from tracemark.signatures.int8_caches import Int8Caches
from tracemark.support.arrays import Array

_Subject = TypeVar("_Subject", bound=Subject)


class WithFloatCaches(Generic[_Subject]):
    """The subject that `start` makes, given the codes for these inputs."""

    def __init__(
        self, start: Callable[[Mapping[str, Array]], _Subject], caches: Int8Caches, inputs: Mapping[str, Array]
    ) -> None:
        self._caches, self.subject = caches, start(caches.codes(inputs))
        self.signature, self.inputs = caches.signature, inputs
        self.table, self.operations = self.subject.table, self.subject.operations

    def executions(self) -> Iterator[Execution]:
        for one in self.subject.executions():
            yield replace(one, results=tuple(map(self._in_floats, one.results)))

    def outputs(self) -> Mapping[str, Array]:
        return self._caches.floats(self.subject.outputs())

    def _in_floats(self, tensor: Tensor) -> Tensor:
        """Return a copy for a cache that is an output, which no op reads, and any other tensor itself."""
        name = next((name for name in tensor.delivers if name in self._caches), None)
        return replace(tensor, array=self._caches.floats({name: tensor.array})[name]) if name else tensor
