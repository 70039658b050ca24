"""The files of a hub folder other than its graphs: the config, the tokenizer and the sentence modules.

They are the model's own, changed only where an older release of a library, or transformers.js, could not read them.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from tracemark.errors import ConversionError
from tracemark.huggingface.loading import read_config
from tracemark.huggingface.repository import CONFIG, MODULES, SENTENCE_CONFIG, Model, Repository
from tracemark.huggingface.sentence_configs import transformer_config
from tracemark.support.listed_paths import path_fault

Json: TypeAlias = dict[str, Any]

_NOT_FOR_READERS = ("auto_map", "_name_or_path")
"""The graph was made without the model's own code, and where the model came from is private."""
_GENERIC_TOKENIZERS = (None, "TokenizersBackend")
_TRANSFORMER = re.compile(r"sentence_transformers\.[\w.]+\.(MLM)?Transformer")
_LAYER = re.compile(r"sentence_transformers\.[\w.]+\.((Splade)?Pooling|Dense|LayerNorm|Normalize|Dropout|LogitScore)")
_MOVED = re.compile(r".+\.(Transformer|Pooling|Dense|LayerNorm|Normalize|Dropout)$")
_LAYER_FILES = (CONFIG, "model.safetensors", "pytorch_model.bin")


def model_config(model: Model, repository: Repository) -> Json:
    """Return the stored config, with the defaults that it leaves out and with what an adapter has changed."""
    loaded, fresh = (json.loads(one.to_json_string()) for one in (model.config, read_config(repository)))
    stored = repository.settings(CONFIG)
    changed = {key: value for key, value in loaded.items() if value != fresh.get(key)}
    config = loaded | stored | changed | {"architectures": [type(model).__name__]}
    return {key: value for key, value in config.items() if key not in _NOT_FOR_READERS}


def generation_config(model: Model) -> Json:
    return dict(json.loads(model.generation_config.to_json_string()))


def tokenizer_config(files: Mapping[str, Path], tokenizer: Any) -> Json:
    """Return the tokenizer's settings in the form of transformers 4, with those that its class would have supplied."""
    stored = json.loads(files["tokenizer_config"].read_bytes()) if "tokenizer_config" in files else {}
    config = {key: value for key, value in stored.items() if key not in _NOT_FOR_READERS}
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    supplied = {"tokenizer_class": type(tokenizer).__name__, **tokenizer.special_tokens_map}
    config = supplied | {key: value for key, value in config.items() if value is not None or key not in supplied}
    if config["tokenizer_class"] in _GENERIC_TOKENIZERS:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        # Unlike in later releases, this class would also give token_type_ids, which generate refuses.
        config.setdefault("model_input_names", list(tokenizer.model_input_names))
    if "chat_template" in files:
        config["chat_template"] = files["chat_template"].read_text(encoding="utf-8")
    return config


def module_files(repository: Repository) -> dict[str, Path]:
    """Return by path the files of the sentence-transformers modules, or refuse a module whose files are not known."""
    if not repository.file(MODULES):
        return {}
    listed = repository.parsed(MODULES)
    paths = [MODULES, SENTENCE_CONFIG]
    for number, module in enumerate(listed if isinstance(listed, list) else [listed]):
        match module:
            case {"type": str(kind), "path": ""} if not number and _TRANSFORMER.fullmatch(kind):
                pass
            case {"type": str(kind), "path": str(path)} if number and _LAYER.fullmatch(kind) and not path_fault(path):
                paths += (f"{path}/{name}" for name in _LAYER_FILES)
            case _:
                raise ConversionError(f"{repository.name} has a module that a hub folder cannot hold: {module!r:.200}")
    return repository.present({path: path for path in paths})


def module_list(repository: Repository) -> list[Json]:
    """Return the list of modules, each under the name of its class that every release of the library imports."""
    listed = repository.parsed(MODULES)
    return [module | {"type": _MOVED.sub(r"sentence_transformers.models.\1", module["type"])} for module in listed]


def transformer_settings(repository: Repository, graph: str) -> Json:
    """Return the settings of the first sentence-transformers module, which would otherwise look only for model.onnx."""
    settings = repository.settings(transformer_config(repository))
    key = "model_kwargs" if "model_kwargs" in settings else "model_args"
    return settings | {key: {"file_name": graph}}
