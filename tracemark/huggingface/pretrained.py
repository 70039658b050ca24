"""Chooses a model's class from its config, and loads its weights. No code that comes with a model is run."""

import inspect
import re
from typing import Any

import torch

from tracemark.converter.huggingface.library import Config, Model, transformers
from tracemark.errors import ArtifactError, ConversionError
from tracemark.huggingface.repository import CONFIG, Repository, adapter_error
from tracemark.ir.refusals import summary

_HAS_OWN_CODE = "needs code of its own, which is never run; load it yourself, in a module:function factory"
_ADAPTER_WEIGHT = re.compile(r"\b(lora_|ia3_|adapters\.)")
# A config can name kernels to fetch from the hub, which are code too.
_NO_FOREIGN_CODE = {
    "trust_remote_code": False,
    "use_kernels": False,
    "attn_implementation": None,
    "experts_implementation": None,
}


def load_model(repository: Repository) -> Model:
    """In float32, whatever the weights are stored as."""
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
        raise ArtifactError(f"cannot read {CONFIG} of {name}: {summary(error)}") from error


def _model_class(config: Config, name: str) -> Any:
    """The class that it was saved from. Failing that, or for a bare encoder-decoder, what the mappings give."""
    key = type(config)
    generators = [transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING]
    if not config.is_encoder_decoder:
        # Encoders such as BERT have a causal head too, which few of their checkpoints are for.
        generators = (
            [] if key in transformers.MODEL_FOR_MASKED_LM_MAPPING else [transformers.MODEL_FOR_CAUSAL_LM_MAPPING]
        )
    generator = next((mapping[key] for mapping in generators if key in mapping), None)
    bare = transformers.MODEL_MAPPING.get(key, None)
    named = [getattr(transformers, str(one), None) for one in config.architectures or ()]
    saved = next(
        (one for one in named if isinstance(one, type) and issubclass(one, transformers.PreTrainedModel)), None
    )
    if saved is None and "auto_map" in vars(config):
        raise ConversionError(f"{name} {_HAS_OWN_CODE}")
    if saved is None or (saved is bare and config.is_encoder_decoder):
        saved = generator or bare
    if not isinstance(saved, type):
        raise ConversionError(f"{CONFIG} of {name} does not say which of transformers' classes it is for")
    return saved


def _with_weights(kind: Any, config: Config, repository: Repository, **options: Any) -> tuple[Model, list[str]]:
    """With the names of the weights that transformers made up."""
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
        raise ArtifactError(f"cannot load {repository.name} as {kind.__name__}: {summary(error)}") from error
    # transformers drops the weights that the class has no place for.
    if adapted := sorted(filter(_ADAPTER_WEIGHT.search, report["unexpected_keys"])):
        raise adapter_error(repository.name, adapted[0])
    return model, sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
