"""Exports the entry points of a model that is given by name, and makes the calls that its saves are checked on."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch

from tracemark.checkpoints import open_checkpoint
from tracemark.converter.capture.meta_weights import program_tensors
from tracemark.converter.checking.trials import Call, SourceModule, Variation
from tracemark.converter.converter import Converter
from tracemark.converter.fx.graphs import placeholders
from tracemark.converter.fx.torch_private import own_parameters
from tracemark.converter.shapes.input_sizes import size_names
from tracemark.converter.weights import Weights, checked_weights
from tracemark.errors import ArtifactError, ConversionError, TracemarkError, UsageError, warn
from tracemark.huggingface.companions import companions
from tracemark.huggingface.embedding import EMBED, Embedding
from tracemark.huggingface.entry_points import OPTIONAL_AXES, Entry, Task, export_entry, place_and_cause
from tracemark.huggingface.generation import task_of
from tracemark.huggingface.loading import Loaded, load_model
from tracemark.huggingface.repository import Model, Repository, quiet
from tracemark.huggingface.sentence_configs import is_sentence_model
from tracemark.huggingface.text_samples import text_samples
from tracemark.ir.constants import memory_key
from tracemark.ir.refusals import error_summary

# No size here is the example's. A batch of 1 is a case of its own to tracing.
_TRIAL_SIZES = (
    {"batch": 3, "images": 4, "length": 11, "source": 13, "samples": 11_025},
    {"batch": 1, "images": 1, "length": 4, "source": 5, "samples": 5000},
)
_TRIAL_GROWTH = dict(zip(OPTIONAL_AXES, (32, 64), strict=True))


class Pretrained:
    """A model from a folder, or from NAME or NAME@REVISION on the hub, loaded and exported into a `converter`.

    With `weights` it is built from its config and has no weights of its own, so `convert` must be given those too.
    """

    def __init__(self, name: str, weights: Weights | None = None) -> None:
        self.converter = Converter()
        self._dynamic: set[str] = set()
        self._files: dict[str, Path] | None = None
        with quiet(), torch.random.fork_rng(devices=[]):
            self._repository = Repository.find(name)
            loaded = _load(self._repository, checked_weights(weights))
        self._model = loaded.model
        with self._running():
            with _zeros_for_absent_weights(self._model):
                self._tasks = [self._main_task()]
                entries = self._tasks[0].entries()
                embedding = self._embedding()
            for entry in entries:
                self._add(entry)
            if embedding and embedding.continues_main:
                self.converter._heads[EMBED] = embedding.as_head()
            elif embedding:
                self._add(*embedding.entries())
                self._tasks.append(embedding)
                self.converter._extras.add(EMBED)
        # Given weights are matched with the model when it is converted.
        if weights is None:
            self._require_unread(loaded.lacking)
        self.converter._own_trials, self.converter._own_files = self.trials, self.files
        self.converter._encode_texts = partial(text_samples, self.files, self._model.config)

    def files(self) -> dict[str, Path]:
        """Return the files of the tokenizer and the settings, by role."""
        if self._files is None:
            with quiet():
                self._files = companions(self._repository, self._model.config)
        return dict(self._files)

    def trials(self, variation: Variation) -> list[list[Call]]:
        """Make several sessions' calls at other sizes than the export saw, with what eager PyTorch gives."""
        example = self._tasks[0].inputs.example_sizes
        grown = {axis: example[axis] + more for axis, more in _TRIAL_GROWTH.items() if axis in self._dynamic}
        with self._running(), variation.noise:
            return [list(task.trial({**example, **sizes, **grown})) for task in self._tasks for sizes in _TRIAL_SIZES]

    def _main_task(self) -> Task:
        return task_of(self._model, self._repository)

    def _add(self, entry: Entry) -> None:
        program, module = export_entry(self._model, entry)
        self._dynamic |= set(size_names(program).values())
        self.converter.add_exported_program(
            program, entrypoint_name=entry.name, input_names=list(entry.examples), state_pairs=entry.state_pairs
        )
        self.converter._sources[entry.name] = SourceModule.of(module)

    def _embedding(self) -> Embedding | None:
        """Return the task for `embed`, if the model is for that. No fault in it keeps the others from converting."""
        try:
            return Embedding(self._model, self._repository) if is_sentence_model(self._repository) else None
        except Exception as error:
            reason = error if isinstance(error, TracemarkError) else f"its modules fail with {error_summary(error)}"
            warn(f"{self._repository.name} gets no entry point {EMBED!r}: {reason}")
            return None

    def _require_unread(self, lacking: Collection[str]) -> None:
        """Refuse the model if an entry point reads a weight that was made up. Some serve only for training."""
        read = set()
        for program in (request.program for request in self.converter._requests.values() if lacking):
            tensors = program_tensors(program)
            used = (spec.target for node, spec in placeholders(program).items() if node.users)
            read |= {memory_key(tensors[name]) for name in used if name in tensors}
        own = self._model.state_dict()
        if needed := [name for name in lacking if name not in own or memory_key(own[name]) in read]:
            listing = needed[0] + (f" and {len(needed) - 1} more" if needed[1:] else "")
            kind = type(self._model).__name__
            raise ArtifactError(f"{self._repository.name} lacks weights that fit {listing}, which {kind} needs")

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


def _load(repository: Repository, weights: Weights | None) -> Loaded:
    if not repository.is_adapter:
        keys = weights if isinstance(weights, Mapping | None) else open_checkpoint(weights)
        return load_model(repository, keys)
    if weights is not None:
        raise UsageError(f"{repository.name} is an adapter, which is merged only into its base model's own weights")
    from tracemark.huggingface.adapters import load_merged

    return load_merged(repository)


@contextmanager
def _zeros_for_absent_weights(model: Model) -> Iterator[None]:
    """Let a model without weights run, to show what it returns. All the zeros are views of one block of memory."""
    holders = list(map(own_parameters, model.modules()))
    absent = [
        (holder, name, one) for holder in holders for name, one in holder.items() if one is not None and one.is_meta
    ]
    memory = torch.zeros(max((one.nbytes for *_, one in absent), default=0), dtype=torch.uint8)
    with ExitStack() as restoring:
        for holder, name, parameter in absent:
            restoring.callback(holder.__setitem__, name, parameter)
            zeros = memory[: parameter.nbytes].view(parameter.dtype).view(parameter.shape)
            holder[name] = torch.nn.Parameter(zeros, requires_grad=False)
        yield
