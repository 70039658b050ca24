"""Puts the served model, the protocols, the guards and the telemetry together as one ASGI app."""

import math
import os
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any, NoReturn

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from tracemark.errors import UsageError
from tracemark.runtime.onnxruntime.executor import EngineOptions, Provider
from tracemark.runtime.onnxruntime.placement import with_full_names
from tracemark.runtime.text.sampling import is_count
from tracemark.serving import open_inference, openai
from tracemark.serving.exchanges import Exchange, Exchanging
from tracemark.serving.failures import Failure, Refused
from tracemark.serving.guards import Authorizing, Queue, check_tokens
from tracemark.serving.models import ServedModel, Source
from tracemark.serving.sampling import Sampler
from tracemark.serving.sequences import Sequences
from tracemark.serving.telemetry import Telemetry
from tracemark.support.files import PathLike, path_text


def create_app(
    artifact: PathLike,
    *,
    token: str | None = None,
    operator_token: str | None = None,
    max_request_bytes: int = 32 * 2**20,
    max_queue: int = 256,
    idle_seconds: float = 60,
    threads: int | None = None,
    providers: Sequence[Provider] | None = None,
    onnx_fallback: bool = False,
    low_memory: bool = False,
    symbols: PathLike | None = None,
) -> Starlette:
    """Return an ASGI app that serves a saved model, as `tracemark serve` does.

    The app loads the model when its lifespan starts, and again whenever the artifact is replaced. With a `token`, each
    request must bear it. Only one that bears the `operator_token` is shown what names source files: the failures by
    line, and a profile.

    A request may have `max_request_bytes`. At most `max_queue` requests wait or run, and as many sequences may be open,
    of which one is dropped after `idle_seconds` without a request. `threads`, `providers`, `onnx_fallback` and
    `low_memory` are those of `Model.open`, and `symbols` is the symbol file of a stripped artifact.
    """
    check_tokens(token, operator_token)
    for name, count in (("max_request_bytes", max_request_bytes), ("max_queue", max_queue)):
        if not is_count(count) or not count:
            raise UsageError(f"{name} must be a positive int, not {count!r}")
    if not isinstance(idle_seconds, int | float) or not 0 < idle_seconds < math.inf:
        raise UsageError(f"idle_seconds must be a positive number, not {idle_seconds!r}")
    options = EngineOptions(threads, with_full_names(providers), low_memory)
    source = Source(_absolute(artifact), None if symbols is None else _absolute(symbols), options, onnx_fallback)
    telemetry, queue, sequences = Telemetry(), Queue(max_queue, max_request_bytes), Sequences(max_queue, idle_seconds)
    telemetry.queued.set_function(lambda: queue.length)
    telemetry.sequences.set_function(sequences.__len__)
    served, stopping = ServedModel(source, telemetry), threading.Event()

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with served.running():
            try:
                yield
            finally:
                sequences.clear()

    async def metrics(request: Request) -> Response:
        return Response(telemetry.exposition(Exchange.of(request).is_operator), media_type=CONTENT_TYPE_LATEST)

    app = Starlette(
        routes=[
            *open_inference.OpenInference(served, sequences).routes(queue),
            *openai.OpenAi(served, telemetry).routes(queue),
            Route("/metrics", metrics),
            Route("/profile", Sampler(served, stopping).profile),
        ],
        middleware=[
            Middleware(Exchanging, telemetry, _error_body, stopping),
            Middleware(Authorizing, token, operator_token, open_inference.HEALTH_PATHS),
        ],
        exception_handlers={HTTPException: _refuse},
        lifespan=lifespan,
    )
    app.state.served, app.state.sequences, app.state.telemetry = served, sequences, telemetry
    app.state.stopping = stopping
    return app


def _absolute(path: PathLike) -> str:
    """Return a path that does not depend on the working folder. A link stays, since it may be pointed elsewhere."""
    return os.path.abspath(path_text(path))


async def _refuse(request: Request, error: Any) -> NoReturn:
    """Have a request that matches no route fail as any other does."""
    path, status = f"{request['path']!r:.200}", HTTPStatus(error.status_code)
    if status == HTTPStatus.METHOD_NOT_ALLOWED:
        raise Refused(f"{path} takes {error.headers['Allow']}, and not {request.method}", status)
    raise Refused(f"there is no route for {request.method} {path}", status)


def _error_body(scope: Scope, failure: Failure, message: str) -> object:
    is_openai = scope["path"].removeprefix(scope.get("root_path", "")).startswith(openai.PREFIX)
    return openai.error_body(failure.status, message) if is_openai else open_inference.error_body(message)
