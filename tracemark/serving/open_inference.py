"""The routes of the Open Inference Protocol over HTTP, which KServe and NVIDIA's Triton speak."""

from collections.abc import Sequence
from contextlib import nullcontext
from http import HTTPStatus
from typing import Annotated, Any

import msgspec
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tracemark.runtime import EntryPoint, TensorSpec
from tracemark.runtime.entry_points import Outputs
from tracemark.serving import bodies, tensors
from tracemark.serving.exchanges import Exchange, json_response
from tracemark.serving.failures import Refused
from tracemark.serving.guards import Queue
from tracemark.serving.models import ServedModel, Version
from tracemark.serving.sequences import Sequences
from tracemark.version import VERSION

HEALTH_PATHS = LIVE, READY = "/v2/health/live", "/v2/health/ready"

_JSON_LENGTH = "inference-header-content-length"
_ONLY_VERSION = "1"
_EXTENSIONS = ("binary_tensor_data", "sequence", "model_configuration")

_Id = Annotated[str, msgspec.Meta(max_length=128)]


class _Parameters(msgspec.Struct, frozen=True):
    """The protocol lets a request have any others, such as Triton's `priority`."""

    binary_data_output: bool = False
    sequence_id: tensors.Count | _Id = 0
    sequence_start: bool = False
    sequence_end: bool = False


class _OutputParameters(tensors.Parameters, frozen=True):
    binary_data: bool | None = None


class _Output(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    parameters: _OutputParameters | None = None


class _Request(msgspec.Struct, forbid_unknown_fields=True):
    """Clients write a field that they leave unset as null, or not at all."""

    inputs: list[tensors.Input]
    id: _Id | None = None
    parameters: _Parameters | None = None
    outputs: list[_Output] | None = None
    model_name: str | None = None
    """KServe's client repeats here what the path says."""


class OpenInference:
    def __init__(self, served: ServedModel, sequences: Sequences) -> None:
        self._served, self._sequences = served, sequences

    def routes(self, queue: Queue) -> list[Route]:
        routes = []
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes += [
                Route(f"{model}/infer", self.infer, methods=["POST"], middleware=[Middleware(queue.admitting)]),
                Route(model, self.model_metadata),
                Route(f"{model}/config", self.model_config),
                Route(f"{model}/ready", self.model_ready),
            ]
        return [
            *routes,
            Route("/v2", self.server_metadata),
            Route(LIVE, self.live),
            Route(READY, self.ready),
            Route("/v2/repository/index", self.index, methods=["POST"]),
        ]

    async def live(self, request: Request) -> Response:
        return json_response({"live": True})

    async def ready(self, request: Request) -> Response:
        return json_response({"ready": bool(self._served.current)})

    async def server_metadata(self, request: Request) -> Response:
        return json_response({"name": "tracemark", "version": VERSION, "extensions": _EXTENSIONS})

    async def index(self, request: Request) -> Response:
        names = self._served.current.names.values()
        return json_response([{"name": name, "version": _ONLY_VERSION, "state": "READY"} for name in names])

    async def model_ready(self, request: Request) -> Response:
        _entrypoint(request, self._served.current)
        return json_response({"name": Exchange.of(request).model, "ready": True})

    async def model_metadata(self, request: Request) -> Response:
        inputs, outputs = self._described(request)
        head = {"name": Exchange.of(request).model, "versions": [_ONLY_VERSION], "platform": "tracemark"}
        return json_response(head | {"inputs": inputs, "outputs": outputs})

    async def model_config(self, request: Request) -> Response:
        """Answer as Triton does for a model whose shapes include the batch's axis."""
        inputs, outputs = (
            [{"name": one["name"], "data_type": f"TYPE_{one['datatype']}", "dims": one["shape"]} for one in side]
            for side in self._described(request)
        )
        head = {"name": Exchange.of(request).model, "platform": "tracemark", "max_batch_size": 0}
        version = self._served.current
        if version.model[version.entrypoint(request.path_params["name"])]._interface.uses_state:
            # Triton's tools tell by this that they must send sequences.
            head["sequence_batching"] = {"max_sequence_idle_microseconds": round(self._sequences.idle_seconds * 1e6)}
        return json_response(head | {"input": inputs, "output": outputs})

    def _described(self, request: Request) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        version = self._served.current
        entry = version.model[_entrypoint(request, version)]
        outputs = *entry.outputs, *_written_inputs(entry)
        return list(map(tensors.described, entry.inputs)), list(map(tensors.described, outputs))

    async def infer(self, request: Request) -> Response:
        exchange = Exchange.of(request)
        asked, binary = _parsed(exchange.body, request.headers.get(_JSON_LENGTH))
        exchange.id = asked.id or exchange.id
        parameters = asked.parameters or _Parameters()
        key, starts = parameters.sequence_id, parameters.sequence_start
        version = self._sequences.version_of(key) if key and not starts else self._served.current
        entrypoint = _entrypoint(request, version)
        entry, inputs = version.model[entrypoint], tensors.read_inputs(asked.inputs, binary)
        asked.inputs.clear()  # As lists, the values take many times the memory.
        written = {spec.name: inputs[spec.name].copy() for spec in _written_inputs(entry) if spec.name in inputs}
        _check_outputs(asked.outputs or (), [*(spec.name for spec in entry.outputs), *written])
        if entry._interface.uses_state and not key:
            raise Refused(
                f"{exchange.model} keeps state between calls, so a request needs the parameter sequence_id, "
                "and the first of a sequence needs sequence_start"
            )
        step = self._sequences.step(key, version, starts, parameters.sequence_end) if key else nullcontext()
        with step as session:
            if session and entry._interface.uses_state:
                outputs = await session[entrypoint].run_async(**inputs | written)
            else:
                outputs = await version.run(entrypoint, inputs | written)
            return _response(asked, exchange.model, written | outputs)


def error_body(message: str) -> object:
    return {"error": message}


def _entrypoint(request: Request, version: Version) -> str:
    """Return the entry point that a request's path names, and note that the request uses it."""
    entrypoint = version.entrypoint(request.path_params["name"])
    if request.path_params.get("version", _ONLY_VERSION) != _ONLY_VERSION:
        raise Refused(f"the only version of a model is {_ONLY_VERSION}", HTTPStatus.NOT_FOUND)
    Exchange.of(request).use(version, entrypoint)
    return entrypoint


def _written_inputs(entry: EntryPoint) -> list[TensorSpec]:
    """Return the inputs that the model writes to. A caller over the network gets them back as outputs."""
    written = {spec.updates for spec in entry._interface.signature.outputs}
    return [spec for spec in entry.inputs if spec.name in written]


def _parsed(body: bytes, json_length: str | None) -> tuple[_Request, memoryview]:
    """Return the request, and the bytes of the tensors that follow its JSON."""
    if json_length is not None and not (json_length.isdecimal() and len(json_length) < 20):
        raise Refused("Inference-Header-Content-Length is not a number of bytes")
    if (end := len(body) if json_length is None else int(json_length)) > len(body):
        raise Refused(f"Inference-Header-Content-Length is {end:,}, but the body has {len(body):,} bytes")
    return bodies.parsed(body[:end], _Request), memoryview(body)[end:]


def _check_outputs(wanted: Sequence[_Output], names: Sequence[str]) -> None:
    for one in wanted:
        if one.name not in names:
            raise Refused(f"there is no output named {one.name!r:.80}; the model gives {', '.join(names)}")


def _response(asked: _Request, model: str, outputs: Outputs) -> Response:
    chosen = {one.name: one.parameters.binary_data if one.parameters else None for one in asked.outputs or ()}
    chosen, usual = chosen or dict.fromkeys(outputs), bool(asked.parameters and asked.parameters.binary_data_output)
    as_binary = {name: usual if own is None else own for name, own in chosen.items()}
    written = [tensors.written_output(name, outputs[name], as_binary[name]) for name in chosen]
    head = {"model_name": model, "model_version": _ONLY_VERSION, **({"id": asked.id} if asked.id else {})}
    body = head | {"outputs": [one for one, _ in written]}
    if not any(as_binary.values()):
        return json_response(body)
    text = msgspec.json.encode(body)
    content = b"".join([text, *(binary for _, binary in written)])
    return Response(content, headers={_JSON_LENGTH: str(len(text))}, media_type="application/octet-stream")
