"""Samples live traffic into a profile, which `tracemark report` shows.

For a while, one call at a time runs on a second copy of the model that has ONNX Runtime's profiler on. Its caller gets
that answer, so the times are those of real requests, and no input is kept or run twice.
"""

import asyncio
import threading
from collections.abc import Mapping
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from tracemark.debugging.kernels.sessions import saving_settings, scratch_folder
from tracemark.debugging.profiling.profile import Timed, assemble, read_session
from tracemark.debugging.profiling.timings import Profile
from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact
from tracemark.formats.onnx.widening import without_bfloat16_arithmetic
from tracemark.formats.providers import CUDA
from tracemark.runtime.onnxruntime.executor import EngineOptions, Executor, yield_cores
from tracemark.runtime.onnxruntime.placement import own_providers
from tracemark.runtime.pipeline import Pipeline
from tracemark.runtime.states import Tensor
from tracemark.serving.exchanges import Exchange, json_response
from tracemark.serving.failures import Refused
from tracemark.serving.models import ServedModel, Version

_WARMUP = 1
"""A session's first run also plans its memory."""
_POLL_SECONDS = 0.05


class _Query(msgspec.Struct, forbid_unknown_fields=True):
    model: str | None = None
    runs: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 50
    seconds: Annotated[float, msgspec.Meta(gt=0, le=3600)] = 30


class _Sample(Pipeline):
    """A stand-in for an entry point's pipeline, which profiles calls until it has `runs` and passes on the others."""

    def __init__(self, version: Version, entrypoint: str, runs: int, scratch: Path) -> None:
        with version.opened() as artifact:
            artifact.records()  # Without any, there is nothing to charge the times to.
            self._version, self._route = version, artifact.route(entrypoint)
            self._parts = [step.part for step in self._route.steps]
            self._folders = {part: scratch / str(index) for index, part in enumerate(dict.fromkeys(self._parts))}
            self._profiled = {
                part: _profiled(artifact, part, version.options, folder) for part, folder in self._folders.items()
            }
            super().__init__(artifact, self._route, self._profiled)
        self.usual = version.model._pipelines[entrypoint]
        self.wanted = _WARMUP + runs
        """How many more calls it profiles."""
        self._made, self._turn = 0, threading.Lock()

    def run(self, inputs: Mapping[str, Tensor], *rest: Any, **more: Any) -> list[Tensor]:
        if self._turn.acquire(blocking=False):
            try:
                if self.wanted:
                    results = super().run(inputs, *rest, **more)
                    self.wanted, self._made = self.wanted - 1, self._made + 1
                    return results
            finally:
                self._turn.release()
        return self.usual.run(inputs, *rest, **more)

    def stop(self) -> None:
        with self._turn:
            self.wanted = 0
        for executor in self._profiled.values():
            executor.session.end_profiling()

    def profile(self) -> Profile:
        name = self._version.names[self._route.signature.name]
        if self._made <= _WARMUP:
            raise Refused(f"{name} ran too seldom meanwhile; send it requests while it is sampled", HTTPStatus.CONFLICT)
        with self._version.opened() as artifact:
            folders = self._folders.items()
            found = [read_session(artifact, part, folder, _WARMUP, self._parts.count(part)) for part, folder in folders]
            notes = ["the times are means over live traffic, in which a run may be a batch of several requests"]
            return assemble(artifact, Timed(found, min(len(one.runs) for one in found), fmean, notes, self._route))


class Sampler:
    """The route by which the operator takes a profile. Once `stopping` is set, it answers with the runs that it has."""

    def __init__(self, served: ServedModel, stopping: threading.Event) -> None:
        self._served, self._stopping, self._busy = served, stopping, asyncio.Lock()

    async def profile(self, request: Request) -> Response:
        exchange, version = Exchange.of(request), self._served.current
        if not exchange.is_operator:
            raise Refused("a profile shows source files, so it needs the operator's token", HTTPStatus.FORBIDDEN)
        try:
            query = msgspec.convert(dict(request.query_params), _Query, strict=False)
        except msgspec.ValidationError as error:
            raise Refused(f"the query is malformed: {error!s:.300}") from None
        entrypoint = version.entrypoint(query.model) if query.model else version.busiest
        exchange.use(version, entrypoint)
        if self._busy.locked():
            raise Refused("another profile is being taken", HTTPStatus.CONFLICT)
        async with self._busy:
            try:
                return json_response((await _sampled(request, version, entrypoint, query, self._stopping)).to_json())
            except ArtifactError as error:
                raise Refused(str(error), HTTPStatus.CONFLICT) from error


async def _sampled(
    request: Request, version: Version, entrypoint: str, query: _Query, stopping: threading.Event
) -> Profile:
    loop, pipelines = asyncio.get_running_loop(), version.model._pipelines
    with scratch_folder() as scratch:
        pipelines[entrypoint] = sample = await asyncio.to_thread(_Sample, version, entrypoint, query.runs, scratch)
        try:
            end = loop.time() + query.seconds
            while sample.wanted and loop.time() < end and not stopping.is_set() and not await request.is_disconnected():
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            pipelines[entrypoint] = sample.usual
            await asyncio.to_thread(sample.stop)
        return await asyncio.to_thread(sample.profile)


def _profiled(artifact: Artifact, part: str, options: EngineOptions, folder: Path) -> Executor:
    folder.mkdir()
    settings = saving_settings(folder)
    settings.enable_profiling, settings.profile_file_prefix = True, str(folder / "profile")
    # The usual copy has threads of its own, which need the same cores.
    yield_cores(settings)
    if artifact.provider and not options.providers:
        options = replace(options, providers=own_providers(artifact))
    graph = without_bfloat16_arithmetic(artifact.parts[part].graph(), CUDA in options.provider_names)
    return Executor(artifact, part, options, settings, graph)
