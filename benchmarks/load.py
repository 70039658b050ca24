"""Starts servers on loopback, and calls them with clients that take as little of the cores as they can."""

import asyncio
import re
import subprocess
import sys
from contextlib import asynccontextmanager, closing, contextmanager


@contextmanager
def started(*arguments):
    """Runs a module that prints its address once it listens, and gives its port and its process."""
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield int(process.stdout.readline().rpartition(":")[2]), process
        finally:
            process.terminate()


@asynccontextmanager
async def connected(port):
    """Gives a function that posts JSON on one connection, and returns the status and the body of the reply."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def post(path, body):
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        reply = await reader.readuntil(b"\r\n\r\n")
        return int(reply[9:12]), await reader.readexactly(int(re.search(rb"content-length: (\d+)", reply)[1]))

    with closing(writer):
        yield post
