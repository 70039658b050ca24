"""An HTTP service on localhost that keeps answering while it loads a model. It never imports torch.

python examples/serve.py model.tmk --port 8000
curl localhost:8000/health
curl localhost:8000/run -d '{"input_ids": [[101, 102]], "attention_mask": [[1, 1]]}'
curl localhost:8000/reload -X POST      # after replacing model.tmk; the old one answers until the new one is ready
"""

import argparse
import asyncio
import json
from contextlib import closing, suppress
from http import HTTPStatus

from tracemark import TracemarkError
from tracemark.runtime import Model

MOST_BYTES = 16 * 2**20
PATIENCE_SECONDS = 30


class Service:
    def __init__(self, path: str) -> None:
        self._path = path
        self._model: Model | None = None
        self._failure: str | None = None
        self._loading = asyncio.create_task(self._load())

    async def _load(self) -> None:
        try:
            # The old model is not closed: requests may be using it, and it is freed with the last of them.
            self._model, self._failure = await Model.load(self._path), None
        except TracemarkError as error:
            self._failure = str(error)

    async def answer(self, method: str, target: str, body: bytes) -> tuple[HTTPStatus, dict]:
        match method, target:
            case "GET", "/health":
                return HTTPStatus.OK, self._health()
            case "POST", "/reload":
                if self._loading.done():
                    self._loading = asyncio.create_task(self._load())
                return HTTPStatus.ACCEPTED, self._health()
            case "POST", "/run" if self._model is None:
                return HTTPStatus.SERVICE_UNAVAILABLE, self._health()
            case "POST", "/run":
                if not isinstance(inputs := json.loads(body), dict):
                    raise ValueError("the body must be an object of arrays by input name")
                # A session of its own keeps one request's state from the next.
                outputs = await self._model.new_session().run_async(**inputs)
                return HTTPStatus.OK, {name: array.tolist() for name, array in outputs.items()}
        return HTTPStatus.NOT_FOUND, {"error": "there are GET /health, POST /run and POST /reload"}

    def _health(self) -> dict:
        return {"ready": self._model is not None, "loading": not self._loading.done(), "error": self._failure}

    async def connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError, EOFError, TimeoutError):
            try:
                status, reply = await self.answer(*await asyncio.wait_for(read_request(reader), PATIENCE_SECONDS))
            except (TracemarkError, ValueError, asyncio.LimitOverrunError) as error:
                status, reply = HTTPStatus.BAD_REQUEST, {"error": str(error)}
            body = json.dumps(reply).encode()
            headers = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close"
            writer.write(f"HTTP/1.1 {status.value} {status.phrase}\r\n{headers}\r\n\r\n".encode() + body)
            await writer.drain()


async def read_request(reader: asyncio.StreamReader) -> tuple[str, str, bytes]:
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")
    method, target, _ = first.split(" ")
    headers = {name.lower(): value for name, _, value in (line.partition(":") for line in lines)}
    if (size := int(headers.get("content-length", 0))) > MOST_BYTES:
        raise ValueError(f"the body is over {MOST_BYTES} bytes")
    return method, target, await reader.readexactly(size)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="an asset, an ONNX file or a bundle")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free")
    options = parser.parse_args()
    async with await asyncio.start_server(Service(options.model).connected, "127.0.0.1", options.port) as server:
        print(f"listening on http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
        await server.serve_forever()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main())
