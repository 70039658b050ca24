"""A model that is loaded and exported, with what it takes to bundle it and to check the result."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from tracemark.converter.checking.trials import Call, Source, Variation
from tracemark.converter.converter import Converter
from tracemark.converter.huggingface.causal import Causal
from tracemark.converter.huggingface.entries import OPTIONAL_AXES, export_entry, place_and_cause
from tracemark.converter.huggingface.library import Model, quiet
from tracemark.converter.huggingface.single_pass import SinglePass
from tracemark.converter.shapes.input_sizes import size_names
from tracemark.errors import ConversionError, TracemarkError
from tracemark.huggingface.generation import EncoderDecoder
from tracemark.huggingface.pretrained import load_model
from tracemark.huggingface.repository import Repository
from tracemark.huggingface.tasks import Task

# None of them is the example's. A batch of 1 is a case of its own to tracing.
_TRIAL_SIZES = (
    {"batch": 3, "images": 4, "length": 11, "source": 13, "samples": 11_025},
    {"batch": 1, "images": 1, "length": 4, "source": 5, "samples": 5000},
)
_TRIAL_GROWTH = dict(zip(OPTIONAL_AXES, (32, 64), strict=True))


class Pretrained:
    def __init__(self, name: str) -> None:
        """From a folder, or from NAME or NAME@REVISION on the hub."""
        self.converter = Converter()
        self._dynamic: set[str] = set()
        with quiet(), torch.random.fork_rng(devices=[]):
            self._repository = Repository.find(name)
            self._model = load_model(self._repository)
        with self._running():
            self._task = _task(self._model, self._repository)
            for entry in self._task.entries():
                program, module = export_entry(self._model, entry)
                self._dynamic |= set(size_names(program).values())
                self.converter.add_exported_program(
                    program, entrypoint_name=entry.name, input_names=list(entry.examples), state_pairs=entry.state_pairs
                )
                self.converter._sources[entry.name] = Source.of(module)
        self.converter._own_trials = self.trials

    def files(self) -> dict[str, Path]:
        """The tokenizer and the settings, by role."""
        with quiet():
            return self._repository.companions()

    def trials(self, variation: Variation) -> list[list[Call]]:
        """For each of several sessions, calls at other sizes than the export saw, with what eager PyTorch gives."""
        example = self._task.inputs.example_sizes
        grown = {axis: example[axis] + more for axis, more in _TRIAL_GROWTH.items() if axis in self._dynamic}
        with self._running(), variation.noise:
            return [list(self._task.trial({**example, **sizes, **grown})) for sizes in _TRIAL_SIZES]

    @contextmanager
    def _running(self) -> Iterator[None]:
        with quiet(), torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            try:
                yield
            except TracemarkError:
                raise
            except Exception as error:
                fault = f"{type(self._model).__name__} does not run on the usual inputs of its kind"
                raise ConversionError(fault + place_and_cause(error)) from error


def _task(model: Model, repository: Repository) -> Task:
    if not model.can_generate():
        return SinglePass(model, repository)
    if model.config.is_encoder_decoder:
        return EncoderDecoder(model, repository)
    if model.config.get_text_config(decoder=True) is not model.config or model.main_input_name != "input_ids":
        raise ConversionError(
            f"{type(model).__name__} mixes other media into its prompt, which is not converted; "
            "export its parts in a module:function factory"
        )
    return Causal(model, repository)
