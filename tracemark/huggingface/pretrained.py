"""Loads a model from its config and weights, and exports its entry points. No code that comes with it is run."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tracemark.converter.checking.trials import Call, SourceModule, Variation
from tracemark.converter.converter import Converter
from tracemark.converter.shapes.input_sizes import size_names
from tracemark.errors import ArtifactError, ConversionError, TracemarkError
from tracemark.huggingface.entry_points import OPTIONAL_AXES, SinglePass, Task, export_entry, place_and_cause
from tracemark.huggingface.generation import Causal, EncoderDecoder
from tracemark.huggingface.repository import CONFIG, Config, Model, Repository, adapter_error, quiet, transformers
from tracemark.ir.refusals import error_summary

_HAS_OWN_CODE = "needs code of its own, which is never run; load it yourself, in a module:function factory"
_ADAPTER_WEIGHT = re.compile(r"\b(lora_|ia3_|adapters\.)")
# A config can name kernels to fetch from the hub, which are code too.
_NO_FOREIGN_CODE = {
    "trust_remote_code": False,
    "use_kernels": False,
    "attn_implementation": None,
    "experts_implementation": None,
}

# No size here is the example's. A batch of 1 is a case of its own to tracing.
_TRIAL_SIZES = (
    {"batch": 3, "images": 4, "length": 11, "source": 13, "samples": 11_025},
    {"batch": 1, "images": 1, "length": 4, "source": 5, "samples": 5000},
)
_TRIAL_GROWTH = dict(zip(OPTIONAL_AXES, (32, 64), strict=True))


class Pretrained:
    """A model from a folder, or from NAME or NAME@REVISION on the hub, loaded and exported into a `converter`."""

    def __init__(self, name: str) -> None:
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
                self.converter._sources[entry.name] = SourceModule.of(module)
        self.converter._own_trials, self.converter._own_files = self.trials, self.files

    def files(self) -> dict[str, Path]:
        """Return the files of the tokenizer and the settings, by their role in a bundle."""
        with quiet():
            return self._repository.companions()

    def trials(self, variation: Variation) -> list[list[Call]]:
        """Make several sessions' calls at other sizes than the export saw, with what eager PyTorch gives."""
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


def load_model(repository: Repository) -> Model:
    """Load a model in float32, whatever its weights are stored as."""
    config = _config(repository)
    kind = _model_class(config, repository.name)
    model, lacking = _with_weights(kind, config, repository)
    is_pooler_optional = "add_pooling_layer" in inspect.signature(kind).parameters
    if lacking and is_pooler_optional and all(key.startswith("pooler.") for key in lacking):
        model, lacking = _with_weights(kind, config, repository, add_pooling_layer=False)
    if lacking:
        listing = lacking[0] + (f" and {len(lacking) - 1} more" if lacking[1:] else "")
        raise ArtifactError(f"{repository.name} lacks weights that fit {listing}, which {kind.__name__} needs")
    return model


def _config(repository: Repository) -> Config:
    name, stored = repository.name, repository.settings(CONFIG)
    if not isinstance(model_type := stored.get("model_type"), str) or model_type not in transformers.CONFIG_MAPPING:
        if "auto_map" in stored:
            raise ConversionError(f"{name} {_HAS_OWN_CODE}")
        raise ConversionError(f"{name} has the model_type {model_type!r}, which transformers does not know")
    if stored.get("quantization_config"):
        raise ConversionError(f"{name} is already quantised; convert the model it was made from, with a precision")
    try:
        return transformers.AutoConfig.from_pretrained(name, revision=repository.revision, trust_remote_code=False)
    except Exception as error:
        raise ArtifactError(f"cannot read {CONFIG} of {name}: {error_summary(error)}") from error


def _model_class(config: Config, name: str) -> Any:
    """Choose the class that the model was saved from or, failing that or for a bare encoder-decoder, a mapped one."""
    key = type(config)
    generators = [transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING]
    if not config.is_encoder_decoder:
        # Encoders such as BERT have a causal head too, which few of their checkpoints are for.
        is_encoder = key in transformers.MODEL_FOR_MASKED_LM_MAPPING
        generators = [] if is_encoder else [transformers.MODEL_FOR_CAUSAL_LM_MAPPING]
    generator = next((mapping[key] for mapping in generators if key in mapping), None)
    bare = transformers.MODEL_MAPPING.get(key, None)
    named = [getattr(transformers, str(one), None) for one in config.architectures or ()]
    classes = (one for one in named if isinstance(one, type) and issubclass(one, transformers.PreTrainedModel))
    saved = next(classes, None)
    if saved is None and "auto_map" in vars(config):
        raise ConversionError(f"{name} {_HAS_OWN_CODE}")
    if saved is None or (saved is bare and config.is_encoder_decoder):
        saved = generator or bare
    if not isinstance(saved, type):
        raise ConversionError(f"{CONFIG} of {name} does not say which of transformers' classes it is for")
    return saved


def _with_weights(kind: Any, config: Config, repository: Repository, **options: Any) -> tuple[Model, list[str]]:
    """Load the model, and return it with the names of the weights that transformers had to make up."""
    try:
        model, report = kind.from_pretrained(
            repository.name,
            revision=repository.revision,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **_NO_FOREIGN_CODE,
            **options,
        )
    except Exception as error:
        raise ArtifactError(f"cannot load {repository.name} as {kind.__name__}: {error_summary(error)}") from error
    # transformers drops the weights that the class has no place for.
    if adapted := sorted(filter(_ADAPTER_WEIGHT.search, report["unexpected_keys"])):
        raise adapter_error(repository.name, adapted[0])
    return model, sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
