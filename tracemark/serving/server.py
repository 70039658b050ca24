"""Runs an app on uvicorn, from a loaded model to the last answer after SIGTERM."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import cast

import uvicorn
from starlette.applications import Starlette

from tracemark.errors import UsageError
from tracemark.serving.guards import is_loopback
from tracemark.serving.telemetry import LOG

DRAIN_SECONDS = 30
_KEEP_ALIVE_SECONDS = 75
"""Longer than the minute for which load balancers keep a connection, so that none sends into one that is closing."""


def run_server(app: Starlette, host: str, port: int, has_token: bool, announce: Callable[[str], None]) -> None:
    """Load the app's model, `announce` the URL and serve. On SIGTERM or SIGINT, finish what has begun and return."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    LOG.setLevel(logging.INFO)
    config = uvicorn.Config(
        app,
        lifespan="off",  # uvicorn would turn a model that does not load into a traceback.
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    server, has_loaded = _Server(config), asyncio.Event()

    async def serve(listener: socket.socket) -> None:
        async with app.router.lifespan_context(app):
            has_loaded.set()
            address, bound_port = listener.getsockname()[:2]
            if not has_token and not is_loopback(address):
                LOG.warning("there is no token, so anyone who can reach this address can use the model")
            listener.listen(config.backlog)
            announce(f"http://{f'[{address}]' if ':' in address else address}:{bound_port}")
            await server.serve([listener])

    with _bound(host, port) as listener, asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        loop = runner.get_loop()
        serving = loop.create_task(serve(listener))

        def stop(number: int, frame: FrameType | None) -> None:
            if has_loaded.is_set():
                server.handle_exit(number, frame)
            else:
                loop.call_soon_threadsafe(serving.cancel)

        with _on_stop_signals(stop), suppress(asyncio.CancelledError):
            loop.run_until_complete(serving)


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        cast(Starlette, self.config.app).state.stopping.set()
        await super().shutdown(sockets)


@contextmanager
def _on_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Handle SIGTERM and SIGINT before and after uvicorn does.

    The first process of a container ignores a signal that has no handler. And uvicorn sends itself the signal again
    once it has drained, which must not kill the process.
    """
    before = {number: signal.signal(number, handler) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def _bound(host: str, port: int) -> socket.socket:
    """Take the address before the model loads, so that a wrong one is told at once. It does not listen yet."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        raise UsageError(f"cannot listen on port {port} of {host}: {error}") from None
    return listener
