"""OpenAI's routes for embeddings, completions and chat completions, for a model that has a tokenizer."""

import asyncio
import base64
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from http import HTTPStatus
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tracemark.runtime.text import embedding
from tracemark.runtime.text.generation import Generation
from tracemark.serving.exchanges import Exchange, event, json_response
from tracemark.serving.failures import Refused
from tracemark.serving.guards import Queue
from tracemark.serving.models import ServedModel, Version
from tracemark.serving.telemetry import Telemetry

PREFIX = "/v1/"

MOST_GENERATIONS = 8
"""How many requests generate at once. Each has caches of its own, and more would only share the same cores."""
_MOST_CHOICES = 16
_MOST_BYTES = 1 << 22
"""The limit on a request of text, since a tokenizer takes many times that in memory."""
_MOST_BYTES_IN_LOOP = 1 << 12
"""A short text is tokenized sooner than it is handed to a thread."""
_IDLE = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "store": False,
    "tool_choice": "none",
    "tools": [],
}
"""OpenAI's parameters that are not applied, each with the value at which it changes nothing. Any other is refused."""
_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")

_Texts = str | Annotated[list[str], Meta(min_length=1, max_length=2048)]
_Stop = Annotated[str, Meta(min_length=1, max_length=256)]
_Positive = Annotated[int, Meta(ge=1)]


class _Request(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    model: str
    user: str = ""


class _Embedding(_Request, kw_only=True):
    input: _Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None


class _StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool = False


class _Generating(_Request, kw_only=True):
    n: _Positive = 1
    seed: Annotated[int, Meta(ge=0)] | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


class _Completion(_Generating, kw_only=True):
    prompt: _Texts
    max_tokens: _Positive = 16


class _TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]

    def for_template(self) -> dict[str, str]:
        content = self.content if isinstance(self.content, str) else "\n".join(one.text for one in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": content}


class _Chat(_Generating, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None


_Asked = TypeVar("_Asked", bound=_Request)


class OpenAi:
    def __init__(self, served: ServedModel, telemetry: Telemetry) -> None:
        self._served, self._telemetry = served, telemetry
        self._turns = asyncio.Semaphore(MOST_GENERATIONS)

    def routes(self, queue: Queue) -> list[Route]:
        post = partial(Route, methods=["POST"], middleware=[Middleware(queue.admitting)])
        return [
            post(f"{PREFIX}embeddings", self.embeddings),
            post(f"{PREFIX}completions", self.completions),
            post(f"{PREFIX}chat/completions", self.chat_completions),
            Route(f"{PREFIX}models", self.models),
        ]

    async def models(self, request: Request) -> Response:
        version = self._served.current
        listed = {"id": version.name, "object": "model", "created": 0, "owned_by": "tracemark"}
        return json_response({"object": "list", "data": [listed] if version.embeds or version.generates else []})

    async def embeddings(self, request: Request) -> Response:
        exchange, version = Exchange.of(request), self._served.current
        asked = _parsed(exchange.body, _Embedding)
        version.entrypoint(asked.model)
        if not version.embeds:
            raise Refused(f"{version.name} does not embed texts", HTTPStatus.NOT_FOUND)
        exchange.use(version, embedding.EMBED)
        entry, companions, texts = version.model[embedding.EMBED], version.model._companions, _listed(asked.input)
        vectors = embedding.empty_vectors(entry.outputs, len(texts))
        if asked.dimensions not in (None, vectors.shape[1]):
            raise Refused(f"dimensions must be {vectors.shape[1]}, which is the size of the model's vectors")
        tokenize = partial(embedding.tokenized, companions, texts, asked.prompt_name)
        rows = tokenize() if len(exchange.body) <= _MOST_BYTES_IN_LOOP else await asyncio.to_thread(tokenize)
        for indexes, inputs in embedding.batches(entry.inputs, companions, rows):
            vectors[indexes] = (await version.run(embedding.EMBED, inputs))[embedding.EMBEDDING]
        self._telemetry.tokens.labels("prompt").inc(tokens := sum(map(len, rows)))
        as_text = asked.encoding_format == "base64"
        encoded = (
            base64.b64encode(one.tobytes()).decode() if as_text else one.tolist() for one in vectors.astype("<f4")
        )
        data = [{"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(encoded)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response({"object": "list", "model": version.name, "data": data, "usage": usage})

    async def completions(self, request: Request) -> Response:
        asked = _parsed(Exchange.of(request).body, _Completion)
        return self._answer(request, asked, _listed(asked.prompt), asked.max_tokens)

    async def chat_completions(self, request: Request) -> Response:
        asked = _parsed(Exchange.of(request).body, _Chat)
        most = asked.max_completion_tokens or asked.max_tokens or self._served.current.model._companions.context
        return self._answer(request, asked, [[one.for_template() for one in asked.messages]], most)

    def _answer(self, request: Request, asked: _Generating, prompts: Sequence[object], most: int | None) -> Response:
        exchange, version = Exchange.of(request), self._served.current
        entrypoint = version.entrypoint(asked.model)
        if not version.generates:
            raise Refused(f"{version.name} does not generate text", HTTPStatus.NOT_FOUND)
        exchange.use(version, entrypoint)
        if len(prompts) * asked.n > _MOST_CHOICES:
            raise Refused(f"the number of prompts times n must be at most {_MOST_CHOICES}")
        rows = [one for one in prompts for _ in range(asked.n)]
        return _Answer(exchange.id, version, asked, rows, most, self._turns, self._telemetry)


class _Answer(Response):
    """A response that generates its text as it is sent, whole or as a stream of events."""

    def __init__(
        self,
        request_id: str,
        version: Version,
        asked: _Generating,
        prompts: Sequence[object],
        most: int | None,
        turns: asyncio.Semaphore,
        telemetry: Telemetry,
    ) -> None:
        settings = {name: value for name in _SETTINGS if (value := getattr(asked, name)) is not None}
        self._start = partial(version.model._generation, prompts, most, asked.seed, asked.stop, False, settings)
        self._asked, self._turns, self._telemetry, self._is_chat = asked, turns, telemetry, isinstance(asked, _Chat)
        prefix, kind = ("chatcmpl", "chat.completion") if self._is_chat else ("cmpl", "text_completion")
        kind += ".chunk" * (self._is_chat and asked.stream)
        self._head = {
            "id": f"{prefix}-{request_id}",
            "object": kind,
            "created": int(time.time()),
            "model": version.name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._turns:
            # A prompt that is refused gets its own status, since nothing has been sent yet.
            generation = await asyncio.to_thread(self._start)
            steps = Generation.stream(lambda: generation)
            try:
                if self._asked.stream:
                    await self._stream(generation, steps, send)
                else:
                    await json_response(await self._whole(generation, steps))(scope, receive, send)
            finally:
                usage = self._usage(generation)
                self._telemetry.tokens.labels("prompt").inc(usage["prompt_tokens"])
                self._telemetry.tokens.labels("answer").inc(usage["completion_tokens"])

    async def _whole(self, generation: Generation, steps: AsyncIterator[list[str]]) -> object:
        pieces, reasons = [step async for step in steps], _finish_reasons(generation)
        choices = [self._choice(row, "".join(step[row] for step in pieces), why) for row, why in enumerate(reasons)]
        return self._head | {"choices": choices, "usage": self._usage(generation)}

    async def _stream(self, generation: Generation, steps: AsyncIterator[list[str]], send: Send) -> None:
        async def emit(*choices: object, **more: object) -> None:
            body = event(self._head | {"choices": choices} | more)
            await send({"type": "http.response.body", "body": body, "more_body": True})

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for row in range(len(generation.tallies())) if self._is_chat else ():
            await emit(self._choice(row, "") | {"delta": {"role": "assistant", "content": ""}})
        async for step in steps:
            for row, piece in enumerate(step):
                if piece:
                    await emit(self._choice(row, piece))
        for row, why in enumerate(_finish_reasons(generation)):
            await emit(self._choice(row, "", why))
        if self._asked.stream_options.include_usage:
            await emit(usage=self._usage(generation))
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    def _choice(self, row: int, text: str, finish_reason: str | None = None) -> dict[str, Any]:
        choice = {"index": row, "finish_reason": finish_reason, "logprobs": None}
        if not self._is_chat:
            return choice | {"text": text}
        if self._asked.stream:
            return choice | {"delta": {"content": text} if text else {}}
        return choice | {"message": {"role": "assistant", "content": text}}

    def _usage(self, generation: Generation) -> dict[str, int]:
        tallies = generation.tallies()
        given = sum(one.prompt_tokens for one in tallies[:: self._asked.n])
        made = sum(one.new_tokens for one in tallies)
        return {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}


def error_body(status: HTTPStatus, message: str) -> object:
    kind = "server_error" if status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def _parsed(body: bytes, kind: type[_Asked]) -> _Asked:
    if len(body) > _MOST_BYTES:
        raise Refused(f"a request of text may have {_MOST_BYTES:,} bytes", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    try:
        given = {key: one for key, one in msgspec.json.decode(body, type=dict).items() if one is not None}
        for key in _IDLE.keys() & given.keys():
            # In a completion, a logprobs of 0 asks for those of the chosen tokens.
            if (value := given.pop(key)) != _IDLE[key] or isinstance(value, bool) != isinstance(_IDLE[key], bool):
                raise Refused(f"{key} is not supported; leave it out")
        return msgspec.convert(given, kind)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Refused(f"the request is malformed: {error!s:.300}") from None


def _listed(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts


def _finish_reasons(generation: Generation) -> list[str]:
    return ["stop" if one.has_stopped else "length" for one in generation.tallies()]
