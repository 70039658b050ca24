"""Gathers the files that an app needs to make a model's inputs and read its outputs: its tokenizer and settings."""

import atexit
import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tracemark.huggingface.repository import CONFIG, PREPROCESSOR, SENTENCE_CONFIG, Config, Repository, transformers
from tracemark.huggingface.sentence_configs import is_sentence_model, transformer_config

_SETTINGS = {
    "config": CONFIG,
    "generation_config": "generation_config.json",
    "preprocessor_config": PREPROCESSOR,
    "processor_config": "processor_config.json",
}
_TOKENIZER = {
    "tokenizer": "tokenizer.json",
    "tokenizer_config": "tokenizer_config.json",
    "special_tokens_map": "special_tokens_map.json",
    "chat_template": "chat_template.jinja",
}
# The older files that tokenizer.json replaces.
_VOCABULARY = {
    "vocab": "vocab.json",
    "merges": "merges.txt",
    "added_tokens": "added_tokens.json",
    "wordpiece": "vocab.txt",
    "sentencepiece": "tokenizer.model",
    "spiece": "spiece.model",
    "sentencepiece_bpe": "sentencepiece.bpe.model",
    "source_sentencepiece": "source.spm",
    "target_sentencepiece": "target.spm",
}
_SET_BY_EACH_CALL = ("padding", "truncation")


def companions(repository: Repository, config: Config) -> dict[str, Path]:
    """Return the model's files by role. The `tokenizer` is the one that transformers makes of them."""
    roles = _SETTINGS | _TOKENIZER
    if is_sentence_model(repository):
        roles |= {
            "sentence_bert_config": transformer_config(repository),
            "config_sentence_transformers": SENTENCE_CONFIG,
        }
    settings = {role: path for role, path in repository.present(roles).items() if role not in _TOKENIZER}
    tokenizer = _tokenizer_files(repository)
    if effective := _effective_tokenizer(tokenizer, config):
        tokenizer["tokenizer"] = effective
    return settings | tokenizer


def _tokenizer_files(repository: Repository) -> dict[str, Path]:
    """Return the tokenizer's files. An adapter's vocabulary is never mixed with that of its base model."""
    own = repository.alone.present(_TOKENIZER)
    if "tokenizer" not in own:
        own |= repository.alone.present(_VOCABULARY)
    if not repository.base:
        return own
    inherited = _tokenizer_files(repository.base)
    if _has_vocabulary(own):
        inherited = {role: path for role, path in inherited.items() if role == "chat_template"}
    if repository.alone.settings(_TOKENIZER["tokenizer_config"]).get("chat_template"):
        inherited.pop("chat_template", None)
    return inherited | own


def _has_vocabulary(files: Mapping[str, Path]) -> bool:
    return not files.keys().isdisjoint({"tokenizer", *_VOCABULARY} - {"added_tokens"})


def load_tokenizer(files: Mapping[str, Path], config: Config) -> Any:
    """Return the tokenizer that AutoTokenizer builds from a model's files by role, or None if it builds none."""
    if not _has_vocabulary(files):
        return None
    with tempfile.TemporaryDirectory() as folder:
        for role, name in (_TOKENIZER | _VOCABULARY).items():
            if role in files:
                shutil.copyfile(files[role], Path(folder, name))
        try:
            return transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        except Exception:
            return None


def _effective_tokenizer(files: Mapping[str, Path], config: Config) -> Path | None:
    """Write the tokenizer that AutoTokenizer builds, unless it is the stored one or the library has no form for it."""
    try:
        built = load_tokenizer(files, config).backend_tokenizer
        stored = _definition(type(built).from_file(str(files["tokenizer"]))) if "tokenizer" in files else {}
    except Exception:
        return None
    effective: dict[str, Any] = _definition(built) | {key: stored.get(key) for key in _SET_BY_EACH_CALL}
    # transformers forces a vocabulary of another kind into the usual class for the model, which makes nonsense of it.
    if stored and (stored == effective or stored["model"]["type"] != effective["model"]["type"]):
        return None
    folder = Path(tempfile.mkdtemp(prefix="tracemark-"))
    # A program can be saved long after its converter has gone.
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (path := folder / _TOKENIZER["tokenizer"]).write_text(json.dumps(effective, ensure_ascii=False), encoding="utf-8")
    return path


def _definition(tokenizer: Any) -> dict[str, Any]:
    return dict(json.loads(tokenizer.to_str()))
