"""Turns texts and chats into tokens, and tokens back into text, with the `tokenizers` library and a model's files."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np

from tracemark.errors import ArtifactError, InputError, UsageError
from tracemark.runtime.files import Files
from tracemark.support.arrays import Array
from tracemark.support.dependencies import MissingPackageError, naming_missing_packages

Chat = Sequence[Mapping[str, Any]]
"""Messages such as `{"role": "user", "content": "Hello"}`."""


class Tokenizer:
    """A model's tokenizer, which pads nothing. It cuts a text to the `longest` number of tokens, if that is given."""

    def __init__(self, files: Files, longest: int | None = None, lowercases: bool = False) -> None:
        if "tokenizer" not in files:
            raise UsageError(
                f"{files.owner} holds no tokenizer, so it takes only token ids; convert the model again from "
                "hf:NAME, or save it with files={'tokenizer': 'tokenizer.json'} (--file tokenizer=tokenizer.json)"
            )
        try:
            import tokenizers
        except ModuleNotFoundError:
            message = "text needs the package tokenizers, which the extra `text` brings; pip install tokenizers"
            raise MissingPackageError(message, name="tokenizers") from None

        self._files, self._library = files, tokenizers
        try:
            stored = json.loads(files.read("tokenizer"))
            side = self._config.get("truncation_side", "right").capitalize()
            cutting = {"max_length": longest, "direction": side, "strategy": "LongestFirst", "stride": 0}
            stored |= {"padding": None, "truncation": cutting if longest else None}
            if lowercases:
                steps = [{"type": "Lowercase"}, *filter(None, [stored.get("normalizer")])]
                stored["normalizer"] = {"type": "Sequence", "normalizers": steps}
            tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(stored))
        except Exception as error:
            raise ArtifactError(f"cannot read the tokenizer of {files.owner}: {error}") from error
        # From version 1 of the library, only a compiled tokenizer encodes and decodes.
        self._is_compiled = hasattr(tokenizer, "compile")
        self._tokenizer = tokenizer.compile() if self._is_compiled else tokenizer

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"a text is not valid Unicode: {error}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decoder(self, before: Sequence[int]) -> Callable[[int], str | None]:
        """Return a function that takes each token after those, and gives the text that it completes, if any."""
        if self._is_compiled:
            return self._tokenizer.decode_stream(list(before), skip_special_tokens=True).step  # type: ignore[no-any-return]
        stream = self._library.decoders.DecodeStream(list(before), skip_special_tokens=True)
        return partial(stream.step, self._tokenizer)

    def encode_chat(self, messages: Chat) -> list[int]:
        """Return the tokens of a chat, up to the start of the assistant's next answer."""
        template = self._template
        special = {name: _token_text(token) for name, token in self._special_tokens().items()}
        try:
            text = template.render(
                **special, messages=list(messages), add_generation_prompt=True, tools=None, documents=None
            )
        except Exception as error:
            raise InputError(f"the model's chat template refuses these messages: {error}") from error
        return self.encode(text, add_special_tokens=False)

    @cached_property
    def _config(self) -> dict[str, Any]:
        return self._files.settings("tokenizer_config")

    def _special_tokens(self) -> dict[str, Any]:
        named = self._files.settings("special_tokens_map") | self._config
        return {name: one for name, one in named.items() if name.endswith("_token") and isinstance(one, str | dict)}

    @cached_property
    def _template(self) -> Any:
        files, source = self._files, self._config.get("chat_template")
        if isinstance(source, list):
            source = next((one.get("template") for one in source if one.get("name") == "default"), None)
        if not source and "chat_template" not in files:
            raise UsageError(f"{files.owner} has no chat template, so it takes no messages; give it a string")
        with naming_missing_packages():
            environment = _chat_environment()
        try:
            return environment.from_string(files.read("chat_template").decode() if "chat_template" in files else source)
        except Exception as error:
            raise ArtifactError(f"cannot read the chat template of {files.owner}: {error}") from error


def padded(rows: Sequence[Sequence[int]], token: int, on_left: bool = False) -> tuple[Array, Array]:
    """Return rows of tokens as one array, and the mask that is 0 at their padding."""
    width = max(map(len, rows))
    ids, mask = np.full((len(rows), width), token, np.int64), np.zeros((len(rows), width), np.int64)
    for index, row in enumerate(rows):
        place = slice(width - len(row), width) if on_left else slice(len(row))
        ids[index, place], mask[index, place] = row, 1
    return ids, mask


def _token_text(token: str | Mapping[str, str]) -> str:
    return token if isinstance(token, str) else token.get("content", "")


def _chat_environment() -> Any:
    """Return a sandbox with what the templates for transformers rely on. A template comes with a model, and is code."""
    from jinja2 import TemplateError, ext, sandbox

    class Generation(ext.Extension):
        """The tag that marks an assistant's words for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    environment.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment
