"""Reads what a model's jobs need from the files that were saved with it, each once and only when it is needed."""

from functools import cached_property
from typing import Any

from tracemark.runtime.files import Files
from tracemark.runtime.text.tokenizer import Tokenizer

_SPECIAL_TOKENS = ("bos_token_id", "pad_token_id", "decoder_start_token_id", "forced_decoder_ids")
_NO_LIMIT = 10**9
"""A tokenizer without a limit stores a number far above this."""


class Companions:
    """The tokenizer and the settings of one loaded model, which all of its sessions share."""

    def __init__(self, files: Files) -> None:
        self.files = files

    @cached_property
    def config(self) -> dict[str, Any]:
        """The model's config, in which the settings of its text decoder come first."""
        config = self.files.settings("config")
        inner = (config.get(key) for key in ("text_config", "decoder"))
        return config | next((one for one in inner if isinstance(one, dict)), {})

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """The generation settings that are set. An older model has them in its config."""
        own = self.files.settings("generation_config")
        older = {key: self.config.get(key) for key in _SPECIAL_TOKENS} if own else self.config
        return {key: value for settings in (older, own) for key, value in settings.items() if value is not None}

    @cached_property
    def context(self) -> int | None:
        """The most tokens that the model's text can have, if it says."""
        # T5's configs have n_positions too, but its positions are relative and have no limit.
        older = () if self.config.get("is_encoder_decoder") else ("n_positions",)
        limits = map(self.config.get, ("max_target_positions", "max_position_embeddings", *older))
        return next((one for one in limits if isinstance(one, int) and one > 0), None)

    @cached_property
    def vocabulary_size(self) -> int:
        return self.config.get("vocab_size") or _NO_LIMIT

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.files)

    @cached_property
    def embedding_config(self) -> dict[str, Any]:
        return self.files.settings("config_sentence_transformers") | self.files.settings("sentence_bert_config")

    @cached_property
    def embedding_tokenizer(self) -> Tokenizer:
        """The tokenizer as sentence-transformers sets it up, which cuts a text to the model's maximum length."""
        own = self.files.settings("tokenizer_config").get("model_max_length")
        limits = (one for one in (own, self.context) if isinstance(one, int) and one < _NO_LIMIT)
        longest = self.embedding_config.get("max_seq_length") or min(limits, default=None)
        return Tokenizer(self.files, longest, bool(self.embedding_config.get("do_lower_case")))
