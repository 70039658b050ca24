"""Reads the requests of OpenAI's clients, and refuses any parameter that would change an answer but is not applied."""

from http import HTTPStatus
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from tracemark.serving import bodies
from tracemark.serving.failures import Refused

_MOST_BYTES = 1 << 22
"""The limit on a request of text, since a tokenizer takes many times that in memory."""
_IGNORED = frozenset(
    {
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "user",
    }
)
"""The parameters that change no answer, whatever their values."""
_IDLE: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "moderation": (),
    "presence_penalty": (0,),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
    "web_search_options": (),
}
"""The parameters that are not applied, each with the values at which it changes nothing."""
_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")

_Texts = str | Annotated[list[str], Meta(min_length=1, max_length=2048)]
_Stop = Annotated[str, Meta(max_length=256)]
_Positive = Annotated[int, Meta(ge=1)]


class _Request(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    model: str


class Embedding(_Request, kw_only=True):
    input: _Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None


class _StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool = False


class Generating(_Request, kw_only=True):
    n: _Positive = 1
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    def __post_init__(self) -> None:
        """Turn what other servers take into what `generate` does."""
        self.stop = list(filter(None, listed(self.stop)))
        if self.seed is not None and self.seed < 0:
            self.seed %= 2**64
        if self.top_k == -1:
            self.top_k = 0

    def settings(self) -> dict[str, Any]:
        return {name: value for name in _SETTINGS if (value := getattr(self, name)) is not None}


class Completion(Generating, kw_only=True):
    prompt: _Texts
    max_tokens: _Positive = 16


class _Part(msgspec.Struct):
    type: str
    text: str | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    tool_calls: object = None
    function_call: object = None

    def __post_init__(self) -> None:
        if self.tool_calls or self.function_call or self.role in ("tool", "function"):
            raise ValueError("calls of tools are not supported")
        if self.content is None:
            raise ValueError("a message needs content")
        if isinstance(self.content, list) and any(one.type != "text" or one.text is None for one in self.content):
            raise ValueError("only text is supported as content")

    def for_template(self) -> dict[str, str]:
        content = (
            "\n".join(one.text or "" for one in self.content) if isinstance(self.content, list) else self.content or ""
        )
        return {"role": "system" if self.role == "developer" else self.role, "content": content}


class Chat(Generating, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None


_Asked = TypeVar("_Asked", bound=_Request)


def read(body: bytes, kind: type[_Asked]) -> _Asked:
    if len(body) > _MOST_BYTES:
        raise Refused(f"a request of text may have {_MOST_BYTES:,} bytes", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    given = {key: one for key, one in bodies.parsed(body, dict).items() if one is not None and key not in _IGNORED}
    for key in sorted(_IDLE.keys() & given.keys()):
        value = given.pop(key)
        # In a completion, a logprobs of 0 asks for those of the chosen tokens.
        if not any(value == idle and isinstance(value, bool) == isinstance(idle, bool) for idle in _IDLE[key]):
            raise Refused(f"{key} is not supported; leave it out")
    for key in ("input", "prompt"):
        match given.get(key):
            case [int(), *_] | [[int(), *_], *_]:
                raise Refused(f"{key} must be text, since token ids may be those of another model's tokenizer")
    return bodies.converted(given, kind)


def listed(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts
