"""Runs an app on uvicorn, from a loaded model to the last answer after SIGTERM."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable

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

    async def serve(listener: socket.socket) -> None:
        async with app.router.lifespan_context(app):
            server = uvicorn.Server(config)
            # uvicorn sends itself the signal again once it has drained, which must not kill the process.
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, server.handle_exit)
            address, bound_port = listener.getsockname()[:2]
            if not has_token and not is_loopback(address):
                LOG.warning("there is no token, so anyone who can reach this address can use the model")
            listener.listen(config.backlog)
            announce(f"http://{f'[{address}]' if ':' in address else address}:{bound_port}")
            await server.serve([listener])

    with _bound(host, port) as listener, asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(serve(listener))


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
