"""Follows each request from its arrival to its answer: its id, its model, its failure and its caller's leaving."""

import asyncio
import re
import secrets
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

import msgspec
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tracemark.serving.failures import Failure, Refused, failure_of
from tracemark.serving.models import Version
from tracemark.serving.telemetry import Telemetry

_KEY = "tracemark.exchange"
_PLAIN_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_CALLER_LEFT = 499
"""The status that nginx made the custom for counting such a request. It is never sent."""
_LAST_WORD_SECONDS = 1
"""How long a server that stops waits for a caller to take its error."""
_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"retry-after": "1"},
}


@dataclass(slots=True)
class Exchange:
    """What is known so far of one request."""

    id: str
    is_operator: bool = False
    body: bytes = b""
    version: Version | None = None
    model: str = ""
    """The served name of the entry point that it calls."""

    @staticmethod
    def of(request: Request | Scope) -> "Exchange":
        exchange: Exchange = request[_KEY]
        return exchange

    def use(self, version: Version, entrypoint: str) -> None:
        """Note what the request calls, and keep that version loaded until the request has ended."""
        version.hold()
        self.version, self.model = version, version.names[entrypoint]


class Exchanging:
    """Middleware that gives each request an `Exchange`, answers any failure, and reports to the telemetry.

    `error_body` gives a failure and its message the form that the protocol of the request has for them. Once `stopping`
    is set, a request that is cancelled has failed because the server could wait no longer.
    """

    def __init__(
        self,
        app: ASGIApp,
        telemetry: Telemetry,
        error_body: Callable[[Scope, Failure, str], object],
        stopping: threading.Event,
    ) -> None:
        self._app, self._telemetry, self._error_body, self._stopping = app, telemetry, error_body, stopping

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given, start, status = Headers(scope=scope).get("x-request-id", ""), time.perf_counter(), 0
        scope[_KEY] = exchange = Exchange(given if _PLAIN_ID.fullmatch(given) else secrets.token_hex(8))
        id_header = b"x-request-id", exchange.id.encode()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, message["headers"] = message["status"], [*message["headers"], id_header]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            status = _CALLER_LEFT
        except Exception as error:
            status = await self._fail(error, bool(status), scope, receive, send_with_id)
        except asyncio.CancelledError:
            if not self._stopping.is_set():
                raise
            cut_off = Refused("the server stopped before it had the answer", HTTPStatus.SERVICE_UNAVAILABLE)
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_WORD_SECONDS):
                    status = await self._fail(cut_off, bool(status), scope, receive, send_with_id)
        finally:
            if exchange.version:
                exchange.version.release()
            route = scope["route"].name if "route" in scope else ""
            self._telemetry.note_ended(route, exchange.model, status or _CALLER_LEFT, time.perf_counter() - start)

    async def _fail(self, error: Exception, has_started: bool, scope: Scope, receive: Receive, send: Send) -> int:
        """Tell the operator and the caller of an error, and return its status."""
        exchange = Exchange.of(scope)
        failure = failure_of(error, exchange.version.reasons if exchange.version else ())
        self._telemetry.note_failed(exchange.id, exchange.model, failure, error)
        message = f"{failure.message} (request {exchange.id})".encode(errors="backslashreplace").decode()
        body = self._error_body(scope, failure, message)
        if has_started:  # Only a stream of events can fail after it has started.
            await send({"type": "http.response.body", "body": event(body)})
        else:
            await json_response(body, failure.status)(scope, receive, send)
        return int(failure.status)


async def unless_caller_leaves(answering: Awaitable[None], receive: Receive) -> None:
    """Answer a request whose body has been read. If its caller leaves, stop that and raise `ClientDisconnect`."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watching = asyncio.create_task(watch())
            try:
                await answering
            finally:
                watching.cancel()
    except TimeoutError:
        if deadline.expired():
            raise ClientDisconnect from None
        raise


def json_response(body: object, status: HTTPStatus = HTTPStatus.OK) -> Response:
    return Response(msgspec.json.encode(body), int(status), _HEADERS.get(status), "application/json")


def event(body: object) -> bytes:
    """Return a server-sent event that holds this as JSON."""
    return b"data: %b\n\n" % msgspec.json.encode(body)
