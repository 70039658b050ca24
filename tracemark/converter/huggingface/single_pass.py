"""Models that keep nothing between calls: encoders, classifiers, and models of images and sound."""

from collections.abc import Iterator

import torch

from tracemark.converter.checking.trials import Call
from tracemark.converter.huggingface.entries import Entry, Tensors
from tracemark.converter.huggingface.library import Model
from tracemark.huggingface.entry_points import Sizes, inputs_of, takes
from tracemark.huggingface.repository import Repository


class SinglePass:
    def __init__(self, model: Model, repository: Repository) -> None:
        self._model = model
        self._options = {"use_cache": False} if takes(model, "use_cache") else {}
        self.inputs = inputs_of(model, repository)

    def entries(self) -> list[Entry]:
        examples = self.inputs.values(self.inputs.example_sizes)
        # A head that needs other inputs fails here, and so is not taken for one that cannot be traced.
        self._run(examples)
        return [Entry("main", self._run, examples, self.inputs.axes)]

    def trial(self, sizes: Sizes) -> Iterator[Call]:
        given = self.inputs.values(sizes)
        yield Call("main", given, self._run(given))

    def _run(self, given: Tensors) -> Tensors:
        result = self._model.forward(**given, **self._options, return_dict=True)
        return {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}
