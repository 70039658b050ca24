"""Merges a PEFT adapter into its base model with the optional `peft`, and checks that the merge changes no result."""

import warnings
from collections import Counter
from collections.abc import Mapping
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor, nn

from tracemark.checkpoints import open_checkpoint
from tracemark.errors import ArtifactError, ConversionError, TracemarkError
from tracemark.huggingface.generation import task_of
from tracemark.huggingface.loading import Loaded, load_as, model_class, named_class, read_config
from tracemark.huggingface.repository import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    Config,
    Model,
    Repository,
    imported,
    transformers,
)

peft = imported("peft")
_AdaptedLayer: Any = peft.tuners.tuners_utils.BaseTunerLayer

_CLASSES_BY_TASK = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
}
_UNMERGED_SETTINGS = {
    "megatron_config": "it would import a package that its config names",
    "alora_invocation_tokens": "it applies to only some of the tokens",
    "arrow_config": "it chooses between several adapters for each token",
    "layer_replication": "it repeats layers of its base model",
}
_UNMERGED_TYPES = ("XLORA", "POLY", "ADAPTION_PROMPT")
_PREFIX = "base_model.model."
_LABELLERS = ("classifier.weight", "classifier.out_proj.weight", "score.weight", "classification_head.out_proj.weight")
_TRIAL_SIZES = {"batch": 2, "length": 5, "source": 5}
_TOLERANCE = 1e-3
_LONGEST_REASON = 300


def load_merged(repository: Repository) -> Loaded:
    """Load an adapter's base model, and merge the adapter into its weights."""
    name, settings = repository.name, repository.settings(ADAPTER_CONFIG)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _merged(repository, settings, _adapter_config(name, settings))
    except TracemarkError:
        raise
    except Exception as error:
        raise _unmerged(name, shorten(f"{type(error).__name__}: {error}", _LONGEST_REASON)) from error


def _merged(repository: Repository, settings: Mapping[str, Any], adapter: Any) -> Loaded:
    if not (path := next(filter(None, map(repository.file, ADAPTER_WEIGHTS)), None)):
        raise ArtifactError(f"{repository.name} has {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS[0]}")
    # This reader takes nothing but tensors from a pickle.
    weights = {key.removeprefix(_PREFIX): tensor for key, tensor in open_checkpoint(path).items()}
    config = read_config(repository)
    if labels := next((len(weights[key]) for key in _LABELLERS if key in weights), None):
        config.num_labels = labels
    loaded = load_as(_base_class(config, settings, repository.name), config, repository)
    _resize_vocabulary(loaded.model, weights)
    wrapped = peft.PeftModel(loaded.model, adapter)
    report = wrapped.load_adapter(str(path.parent), "default", torch_device="cpu")
    if misfits := [*report.missing_keys, *report.unexpected_keys]:
        raise _unmerged(repository.name, f"its weights do not fit {type(loaded.model).__name__}, as with {misfits[0]}")
    expected = _results(wrapped.eval().get_base_model(), repository)
    _untie_adapted(wrapped)
    model = wrapped.merge_and_unload(safe_merge=True).eval()
    pairs = zip(_results(model, repository), expected, strict=True)
    if any((found - wanted).norm() > _TOLERANCE * wanted.norm() for found, wanted in pairs):
        raise _unmerged(repository.name, "the merged weights give other results than the adapter does")
    return Loaded(model, [key for key in loaded.lacking if key not in weights])


def _unmerged(name: str, reason: str) -> ConversionError:
    return ConversionError(
        f"the adapter {name} cannot be merged into its base model: {reason}; "
        "load it yourself, in a module:function factory"
    )


def _adapter_config(name: str, settings: Mapping[str, Any]) -> Any:
    """Return peft's config of an adapter, if that is of a kind which only changes weights."""
    if (kind := settings.get("peft_type")) not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
        raise _unmerged(name, f"peft does not know its peft_type, {kind!r}")
    if reason := next((reason for key, reason in _UNMERGED_SETTINGS.items() if settings.get(key)), None):
        raise _unmerged(name, reason)
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    if kind in _UNMERGED_TYPES or issubclass(config_class, peft.PromptLearningConfig):
        raise _unmerged(name, f"{kind} does more than change weights")
    return config_class.from_peft_type(**{**settings, "inference_mode": True})


def _base_class(config: Config, settings: Mapping[str, Any], name: str) -> Any:
    """Choose the class that the adapter was trained on, whose head may not be the base model's."""
    if saved := named_class((settings.get("auto_mapping") or {}).get("base_model_class")):
        return saved
    mapping = getattr(transformers, _CLASSES_BY_TASK.get(settings.get("task_type", ""), ""), {})
    return mapping.get(type(config), None) or model_class(config, name)


def _resize_vocabulary(model: Model, weights: Mapping[str, Tensor]) -> None:
    """Give the model as many tokens as the adapter has, if that comes with a table or a head of its own."""
    if model.main_input_name != "input_ids":
        return
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    paths = (path for path, module in model.named_modules() if module in (table, head))
    keys = (f"{path}.{name}" for path in paths for name in ("weight", "base_layer.weight"))
    if (rows := next((len(weights[key]) for key in keys if key in weights), len(table.weight))) != len(table.weight):
        model.resize_token_embeddings(rows, mean_resizing=False)


def _untie_adapted(wrapped: Model) -> None:
    """Give each adapted layer weights of its own, since merging into a tied one would change the other layer too."""
    holders = Counter(id(one) for module in wrapped.modules() for one in module.parameters(recurse=False))
    for layer in [one.get_base_layer() for one in wrapped.modules() if isinstance(one, _AdaptedLayer)]:
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if holders[id(parameter)] > 1:
                setattr(layer, name, nn.Parameter(parameter.detach().clone(), requires_grad=False))


def _results(model: Model, repository: Repository) -> list[Tensor]:
    task = task_of(model, repository)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        calls = list(task.trial({**task.inputs.example_sizes, **_TRIAL_SIZES}))
    return [one.float().nan_to_num(0, 0, 0) for call in calls for one in call.expected.values()]
