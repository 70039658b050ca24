"""Turns requests away before they cost anything: those from web pages, without the token, too large or too many."""

import asyncio
import codecs
import hmac
import ipaddress
import re
import zlib
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from tracemark.errors import UsageError
from tracemark.serving.exchanges import Exchange, unless_caller_leaves
from tracemark.serving.failures import Refused
from tracemark.support.files import PathLike, path_text, reading

BODY_SECONDS = 60

_TOKEN = re.compile(r"[!-~]+")
_HOST = re.compile(r"\[(.*)\](?::\d*)?|([^:]*)(?::\d*)?")
_WINDOW_BITS = {"gzip": zlib.MAX_WBITS | 16, "deflate": zlib.MAX_WBITS}


def read_token(path: PathLike | None) -> str | None:
    """Read a token from a file, since other users of the machine can see a command's arguments."""
    if path is None:
        return None
    with reading(path) as file:
        content = file.read()
    # Windows PowerShell's `>` writes UTF-16.
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    token = content.decode("utf-16" if is_wide else "utf-8-sig", "replace").strip()
    _check_token(token, f"the token in {path_text(path)}")
    return token


def _check_token(token: str | None, name: str) -> None:
    if token is not None and not (isinstance(token, str) and _TOKEN.fullmatch(token)):
        raise UsageError(f"{name} must be one word of printable ASCII characters, and not empty")


def check_tokens(token: str | None, operator_token: str | None) -> None:
    _check_token(token, "the token")
    _check_token(operator_token, "the operator's token")
    if token and token == operator_token:
        raise UsageError("the operator's token must differ from the callers', since it shows source files")


class Authorizing:
    """Middleware that asks for the `token`, if there is one, except on the `open_paths`. The operator's will do too.

    Without one, it turns web pages away. Any page that the user of this machine opens can send requests to loopback.
    """

    def __init__(self, app: ASGIApp, token: str | None, operator_token: str | None, open_paths: Collection[str]):
        self._app, self._token, self._operator_token, self._open_paths = app, token, operator_token, tuple(open_paths)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].removeprefix(scope.get("root_path", "")) not in self._open_paths:
            self._check(scope, Headers(scope=scope))
        await self._app(scope, receive, send)

    def _check(self, scope: Scope, headers: Headers) -> None:
        if _bears(headers, self._operator_token):
            Exchange.of(scope).is_operator = True
        elif self._token:
            if not _bears(headers, self._token):
                raise Refused("send the server's token, as 'Authorization: Bearer TOKEN'", HTTPStatus.UNAUTHORIZED)
        elif "origin" in headers:
            raise Refused("a server without a token takes no requests from web pages", HTTPStatus.FORBIDDEN)
        elif is_loopback((scope.get("server") or [""])[0]) and not _is_local_name(headers.get("host", "localhost")):
            # A page can point its own name at loopback, and its requests then have no Origin.
            raise Refused(
                "on loopback and without a token, Host must be localhost or an address; "
                "behind a proxy, give the server a token or have the proxy send such a Host",
                HTTPStatus.FORBIDDEN,
            )


class Queue:
    """The requests for work that are being read, wait or run. There may be `most`, each of `most_bytes`."""

    def __init__(self, most: int, most_bytes: int) -> None:
        self._most, self._most_bytes = most, most_bytes
        self.length = 0

    def admitting(self, app: ASGIApp) -> ASGIApp:
        """Wrap a route, so that it gets its request's body in its `Exchange`, and is stopped if its caller leaves."""

        async def admit(scope: Scope, receive: Receive, send: Send) -> None:
            headers = Headers(scope=scope)
            self._check_size(int(headers.get("content-length", 0)))
            if self.length >= self._most:
                raise Refused(f"the queue is full, with {self._most} requests", HTTPStatus.TOO_MANY_REQUESTS)
            self.length += 1
            try:
                Exchange.of(scope).body = self._inflated(await self._read(receive), headers.get("content-encoding"))
                await unless_caller_leaves(app(scope, receive, send), receive)
            finally:
                self.length -= 1

        return admit

    def _check_size(self, nbytes: int) -> None:
        if nbytes > self._most_bytes:
            message = f"the request is over the limit of {self._most_bytes:,} bytes"
            raise Refused(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)

    async def _read(self, receive: Receive) -> bytes:
        pieces, nbytes = [], 0
        with suppress(TimeoutError):
            # A caller that stalls would keep its place in the queue for ever.
            async with asyncio.timeout(BODY_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    pieces.append(message.get("body", b""))
                    self._check_size(nbytes := nbytes + len(pieces[-1]))
                    if not message.get("more_body"):
                        return b"".join(pieces)
                raise ClientDisconnect
        raise Refused(f"the request took over {BODY_SECONDS} seconds to arrive", HTTPStatus.REQUEST_TIMEOUT)

    def _inflated(self, body: bytes, encoding: str | None) -> bytes:
        if encoding in (None, "identity"):
            return body
        if encoding not in _WINDOW_BITS:
            raise Refused("Content-Encoding must be gzip or deflate", HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
        inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
        with suppress(zlib.error):
            self._check_size(len(inflated := inflater.decompress(body, self._most_bytes + 1)))
            if inflater.eof and not inflater.unused_data:
                return inflated
        raise Refused(f"the body is not valid {encoding}")


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address is not None and (getattr(address, "ipv4_mapped", None) or address).is_loopback


@lru_cache(maxsize=16)
def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_local_name(host: str) -> bool:
    """Return whether a Host header is one that no name server has a say in."""
    name = (found[1] or found[2] or "") if (found := _HOST.fullmatch(host.lower())) else ""
    return name == "localhost" or _address(name) is not None


def _bears(headers: Headers, token: str | None) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    given = given.lstrip(" ")
    return token is not None and scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), token.encode())
