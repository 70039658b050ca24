"""Defines a *task*, which is how one kind of model is exported and checked, and the simplest of them."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Protocol

import torch

from tracemark.converter.checking.trials import Call
from tracemark.huggingface.entry_points import Entry, Inputs, Sizes, Tensors, inputs_of, takes
from tracemark.huggingface.repository import Model, Repository

_STEPS = (1, 1, 3, 1)
"""How many tokens a trial gives a decoder in each call after the first."""


class Task(Protocol):
    inputs: Inputs

    def entries(self) -> list[Entry]: ...

    def trial(self, sizes: Sizes) -> Iterator[Call]:
        """Yield calls to make in turn on a new session, with what the model gives when it is run with no cache."""


class SinglePass:
    """A model that keeps nothing between calls: an encoder, a classifier, or a model of images or sound."""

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


def spans(first: int) -> list[tuple[int, int]]:
    """Return the start and end of the tokens of each call to a decoder."""
    return list(pairwise(accumulate((0, first, *_STEPS))))
