"""Builds a model from its config, with its weights or without. No code that comes with it is run."""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tracemark.checkpoints import open_checkpoint, weightless
from tracemark.errors import ArtifactError, ConversionError
from tracemark.huggingface.repository import CONFIG, Config, Model, Repository, transformers
from tracemark.huggingface.sentence_configs import is_sentence_model
from tracemark.ir.refusals import error_summary

_HAS_OWN_CODE = "needs code of its own, which is never run; load it yourself, in a module:function factory"
_ADAPTER_WEIGHT = re.compile(r"\b(lora_|ia3_|adapters\.)")
# A config can name kernels to fetch from the hub, which are code too.
_NO_KERNELS = {"attn_implementation": None, "experts_implementation": None}
_NO_FOREIGN_CODE = {"trust_remote_code": False, "use_kernels": False, **_NO_KERNELS}


@dataclass(frozen=True, slots=True)
class Loaded:
    model: Model
    lacking: Sequence[str]
    """The names of the weights that the checkpoint has no fitting tensor for, so that their values are made up."""


def load_model(repository: Repository, keys: Collection[str] | None = None) -> Loaded:
    """Load a model in float32. Given the `keys` of another checkpoint, build it for that one, with no weights."""
    config = read_config(repository)
    return load_as(model_class(config, repository.name), config, repository, keys)


def load_as(kind: Any, config: Config, repository: Repository, keys: Collection[str] | None = None) -> Loaded:
    """Load a model as a class, without a head or a pooler that its checkpoint shows it never had."""
    load = partial(_with_weights, config, repository) if keys is None else partial(_without_weights, config, keys)
    loaded = load(kind)
    if loaded.lacking and is_sentence_model(repository):
        # Its config can still name the class that its transformer was first trained as.
        bare = type(loaded.model.base_model)
        loaded, kind = loaded if bare is kind else load(bare), bare
    is_pooler_optional = "add_pooling_layer" in inspect.signature(kind).parameters
    if loaded.lacking and is_pooler_optional and all(key.startswith("pooler.") for key in loaded.lacking):
        return load(kind, add_pooling_layer=False)
    return loaded


def read_config(repository: Repository) -> Config:
    name, stored = repository.name, repository.settings(CONFIG)
    if not isinstance(model_type := stored.get("model_type"), str) or model_type not in transformers.CONFIG_MAPPING:
        if "auto_map" in stored:
            raise ConversionError(f"{name} {_HAS_OWN_CODE}")
        raise ConversionError(f"{name} has the model_type {model_type!r}, which transformers does not know")
    if stored.get("quantization_config"):
        raise ConversionError(f"{name} is already quantised; convert the model it was made from, with a precision")
    try:
        config = transformers.AutoConfig.from_pretrained(str(repository.file(CONFIG)), trust_remote_code=False)
    except Exception as error:
        raise ArtifactError(f"cannot read {CONFIG} of {name}: {error_summary(error)}") from error
    # AutoTokenizer knows some models by their names.
    config.name_or_path = name
    return config


def named_class(name: object) -> Any:
    """Return the class of models that transformers has under a name, or None."""
    found = getattr(transformers, str(name), None)
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def model_class(config: Config, name: str) -> Any:
    """Choose the class that the model was saved from or, failing that or for a bare encoder-decoder, a mapped one."""
    key = type(config)
    generators = [transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING]
    if not config.is_encoder_decoder:
        # Encoders such as BERT have a causal head too, which few of their checkpoints are for.
        is_encoder = key in transformers.MODEL_FOR_MASKED_LM_MAPPING
        generators = [] if is_encoder else [transformers.MODEL_FOR_CAUSAL_LM_MAPPING]
    generator = next((mapping[key] for mapping in generators if key in mapping), None)
    bare = transformers.MODEL_MAPPING.get(key, None)
    saved = next(filter(None, map(named_class, config.architectures or ())), None)
    if saved is None and "auto_map" in vars(config):
        raise ConversionError(f"{name} {_HAS_OWN_CODE}")
    if saved is None or (saved is bare and config.is_encoder_decoder):
        saved = generator or bare
    if not isinstance(saved, type):
        raise ConversionError(f"{CONFIG} of {name} does not say which of transformers' classes it is for")
    return saved


def _with_weights(config: Config, repository: Repository, kind: Any, **options: Any) -> Loaded:
    holder = repository.base or repository
    place: dict[str, Any] = {"pretrained_model_name_or_path": holder.name, "revision": holder.revision}
    if holder.is_adapter and (path := holder.own_weights()):
        # From the folder, transformers would apply the adapter that lies beside the weights.
        place = {"pretrained_model_name_or_path": None, "state_dict": dict(open_checkpoint(path))}
    try:
        model, report = kind.from_pretrained(
            **place,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **_NO_FOREIGN_CODE,
            **options,
        )
    except Exception as error:
        raise ArtifactError(f"cannot load {holder.name} as {kind.__name__}: {error_summary(error)}") from error
    # transformers drops the weights that the class has no place for.
    if adapted := sorted(filter(_ADAPTER_WEIGHT.search, report["unexpected_keys"])):
        raise ConversionError(
            f"{holder.name} has an adapter's weights ({adapted[0]}) among its own, and no config for them; save the "
            "adapter with its own save_pretrained, or merge it with merge_and_unload first"
        )
    return Loaded(model, sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]))


def _without_weights(config: Config, keys: Collection[str], kind: Any, **options: Any) -> Loaded:
    try:
        with weightless():
            model = kind._from_config(config, dtype=torch.float32, **_NO_KERNELS, **options).eval()
    except Exception as error:
        raise ArtifactError(f"cannot build {kind.__name__} from its config: {error_summary(error)}") from error
    tensors: Mapping[str, torch.Tensor] = model.state_dict(keep_vars=True)
    # A checkpoint may have a tied weight under any one of its names.
    given = {id(tensor) for name, tensor in tensors.items() if name in keys}
    return Loaded(model, [name for name, tensor in tensors.items() if id(tensor) not in given])
