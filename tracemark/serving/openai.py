"""OpenAI's routes for embeddings, completions and chat completions, for a model that has a tokenizer."""

import asyncio
import base64
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from http import HTTPStatus
from typing import Any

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
from tracemark.serving.openai_requests import Chat, Completion, Embedding, Generating, listed, read
from tracemark.serving.telemetry import Telemetry

PREFIX = "/v1/"

MOST_GENERATIONS = 8
"""How many requests generate at once. Each has caches of its own, and more would only share the same cores."""
_MOST_CHOICES = 16
_MOST_BYTES_IN_LOOP = 1 << 12
"""A short text is tokenized sooner than it is handed to a thread."""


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
            Route(f"{PREFIX}models/{{name}}", self.model),
        ]

    async def models(self, request: Request) -> Response:
        version = self._served.current
        data = [_described(version)] if version.embeds or version.generates else []
        return json_response({"object": "list", "data": data})

    async def model(self, request: Request) -> Response:
        version = self._served.current
        version.entrypoint(request.path_params["name"])
        if not version.embeds and not version.generates:
            raise Refused(f"{version.name} neither embeds nor generates text", HTTPStatus.NOT_FOUND)
        return json_response(_described(version))

    async def embeddings(self, request: Request) -> Response:
        exchange, version = Exchange.of(request), self._served.current
        asked = read(exchange.body, Embedding)
        version.entrypoint(asked.model)
        if not version.embeds:
            raise Refused(f"{version.name} does not embed texts", HTTPStatus.NOT_FOUND)
        exchange.use(version, embedding.EMBED)
        entry, companions, texts = version.model[embedding.EMBED], version.model._companions, listed(asked.input)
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
        asked = read(Exchange.of(request).body, Completion)
        return self._answer(request, asked, listed(asked.prompt), asked.max_tokens)

    async def chat_completions(self, request: Request) -> Response:
        asked = read(Exchange.of(request).body, Chat)
        most = asked.max_completion_tokens or asked.max_tokens or self._served.current.model._companions.context
        return self._answer(request, asked, [[one.for_template() for one in asked.messages]], most)

    def _answer(self, request: Request, asked: Generating, prompts: Sequence[object], most: int | None) -> Response:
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
        asked: Generating,
        prompts: Sequence[object],
        most: int | None,
        turns: asyncio.Semaphore,
        telemetry: Telemetry,
    ) -> None:
        self._start = partial(version.model._generation, prompts, most, asked.seed, asked.stop, False, asked.settings())
        self._asked, self._turns, self._telemetry, self._is_chat = asked, turns, telemetry, isinstance(asked, Chat)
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


def _described(version: Version) -> object:
    return {"id": version.name, "object": "model", "created": 0, "owned_by": "tracemark"}


def _finish_reasons(generation: Generation) -> list[str]:
    return ["stop" if one.has_stopped else "length" for one in generation.tallies()]
