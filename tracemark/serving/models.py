"""Loads the served model, proves that it runs, and replaces it when its files change."""

import asyncio
import gc
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path

import numpy as np

from tracemark.errors import ArtifactError, ExecutionError, InputError, TracemarkError
from tracemark.formats.artifact import Artifact, PackedFile, StoredPart
from tracemark.formats.opening import open_artifact
from tracemark.runtime import EntryPoint, Model
from tracemark.runtime.entry_points import Outputs
from tracemark.runtime.onnxruntime.executor import EngineOptions
from tracemark.runtime.text.embedding import EMBED
from tracemark.runtime.text.generation import generates
from tracemark.serving.batching import Batcher
from tracemark.serving.failures import Refused
from tracemark.serving.telemetry import LOG, Telemetry, one_line
from tracemark.signatures import size_expressions
from tracemark.support.arrays import Array, numpy_dtype
from tracemark.support.files import file_stamp
from tracemark.support.limits import LARGEST_TEXT
from tracemark.support.mapped_files import loading
from tracemark.support.threads import LOAD_CANCELLATION, Cancellation

POLL_SECONDS = 0.5
_TRIAL_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Source:
    """Where a model comes from, and how it is loaded."""

    path: str
    symbols: str | None
    options: EngineOptions
    onnx_fallback: bool

    @property
    def name(self) -> str:
        return Path(self.path).stem

    def stamp(self) -> list[tuple[object, ...]]:
        """Return what changes whenever one of the files is written or replaced, or a link to one is."""
        inside = (os.path.join(folder, name) for folder, _, names in os.walk(self.path) for name in names)
        paths = filter(None, (self.path, f"{self.path}.data", self.symbols, *sorted(inside)))
        return [(path, *stamp) for path in paths if (stamp := file_stamp(path))]


class Version:
    """One load of the artifact. It is closed when the server, and each request and sequence, has released it."""

    def __init__(self, source: Source, telemetry: Telemetry) -> None:
        self.name, self.options = source.name, source.options
        self._source, self._stamp = source, source.stamp()
        with self.opened() as artifact:
            self.model = Model._with_fallback(artifact, self.options, source.onnx_fallback)
        entries = self.model.entrypoint_names
        first = "main" if "main" in entries else entries[0]
        self.names = {one: self.name if one == first else f"{self.name}.{one}" for one in entries}
        """The name under which each entry point is served."""
        self.reasons = [one.reason for route in artifact.routes for one in route.signature.conditions]
        companions = self.model._companions
        self.embeds = "tokenizer" in companions.files and EMBED in entries
        self.generates = "tokenizer" in companions.files and generates(self.model)
        self.busiest = EMBED if self.embeds else "decode" if self.generates and "decode" in entries else first
        """The entry point that is likely to take most of the time."""
        self._batchers = {
            one: Batcher(self.model[one], rows, telemetry.batches.labels(name).observe)
            for one, name in self.names.items()
            if (rows := self.model[one].rows) and rows.isolated and self.model[one]._interface.plain_outputs
        }
        self._holders = 1
        # A tokenizer is slow to load, and may turn out to be damaged.
        if self.embeds:
            companions.embedding_tokenizer.encode("")
        if self.generates:
            companions.tokenizer.encode("")

    @contextmanager
    def opened(self) -> Iterator[Artifact]:
        """Yield the artifact for reading, or raise an ArtifactError if its files are no longer this version's."""
        with loading():
            artifact = open_artifact(self._source.path, self._source.symbols)
            if self._source.stamp() != self._stamp:
                raise ArtifactError(f"{self._source.path} has changed since it was loaded")
            yield _detached(artifact, self._source)

    def entrypoint(self, name: str) -> str:
        """Return the entry point that is served under this name."""
        for entrypoint, own in self.names.items():
            if name in (own, f"{self.name}.{entrypoint}"):
                return entrypoint
        served = ", ".join(self.names.values())
        raise Refused(f"there is no model named {name!r:.80}; the server has {served}", HTTPStatus.NOT_FOUND)

    async def run(self, entrypoint: str, inputs: Mapping[str, Array]) -> Outputs:
        """Run an entry point that uses no state, together with other callers' rows if that is proved safe."""
        batcher = self._batchers.get(entrypoint)
        return await (batcher.run(inputs) if batcher else self.model[entrypoint].run_async(**inputs))

    async def try_out(self) -> dict[str, Exception]:
        """Run each entry point on made-up inputs, and return the errors of those that took none of them."""
        session, errors = self.model.new_session(), dict[str, Exception]()
        for name in self.names:
            for value in (1, 0):
                try:
                    async with asyncio.timeout(_TRIAL_SECONDS):
                        await session[name].run_async(**_made_up_inputs(session[name], session.state, value))
                except (InputError, ExecutionError, TimeoutError) as error:
                    errors[name] = error
                else:
                    errors.pop(name, None)
                    break
        return errors

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            asyncio.get_running_loop().run_in_executor(None, self.close)

    def close(self) -> None:
        self.model.close()
        gc.collect()  # The traceback of a failed call is a cycle that holds the weights, and may be old by now.


class ServedModel:
    """The version that new requests get, which follows the artifact's files while `running`."""

    def __init__(self, source: Source, telemetry: Telemetry) -> None:
        self._source, self._telemetry = source, telemetry
        self._current: Version | None = None
        self._loader = ThreadPoolExecutor(1)
        """The allocator keeps freed memory for the thread that took it, so every version is loaded by the same one."""
        self._proven: set[str] = set()
        """The entry points of the current version that ran on made-up inputs."""

    @property
    def current(self) -> Version:
        if self._current is None:
            raise Refused("the model is not loaded", HTTPStatus.SERVICE_UNAVAILABLE)
        return self._current

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        stamp = self._source.stamp()
        await self._load()
        watching = asyncio.create_task(self._watch(stamp))
        try:
            yield
        finally:
            watching.cancel()
            await asyncio.wait([watching])
            self._switch_to(None)

    async def _watch(self, tried: object) -> None:
        seen = tried
        while True:
            await asyncio.sleep(POLL_SECONDS)
            before, seen = seen, await asyncio.to_thread(self._source.stamp)
            # Files that have changed since the last look may still be being written.
            if seen == before != tried:
                tried = seen
                try:
                    await self._load()
                except Exception as error:
                    self._telemetry.loads.labels("failed").inc()
                    cause = None if isinstance(error, TracemarkError) else error
                    LOG.error("keeping the old model, as the new one fails: %s", one_line(error), exc_info=cause)

    async def _load(self) -> None:
        version = await self._next_version()
        try:
            errors = await version.try_out()
            # A sound model may refuse made-up values, so that counts against it only if the last one took them.
            for name, error in errors.items():
                if name in self._proven:
                    raise ArtifactError(f"{version.names[name]} no longer runs on made-up inputs: {error}")
                LOG.warning("%s does not run on made-up inputs: %s", version.names[name], one_line(error))
        except BaseException:
            version.release()
            raise
        self._proven = version.names.keys() - errors.keys()
        self._switch_to(version)
        self._telemetry.loads.labels("loaded").inc()
        LOG.info("loaded %s", ", ".join(version.names.values()))

    async def _next_version(self) -> Version:
        cancellation = Cancellation()

        def load() -> Version:
            LOAD_CANCELLATION.set(cancellation)
            return Version(self._source, self._telemetry)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._loader, load)
        except asyncio.CancelledError:
            cancellation.request()
            raise

    def _switch_to(self, version: Version | None) -> None:
        old, self._current = self._current, version
        if old:
            old.release()


def _detached(artifact: Artifact, source: Source) -> Artifact:
    """Return the artifact, set to be copied as it loads, so that writing over its files cannot harm the model.

    It also loses its path, by which messages name it, and which is no business of a caller's.
    """

    def copied(part: StoredPart) -> StoredPart:
        return replace(part, graph=lambda: replace(part.graph(), is_aligned=False))

    # A bundle's tokenizer and settings would be read when first needed, by which time they may be the next version's.
    files = tuple(
        PackedFile(role, path.name, path.read_bytes)
        for role, path in artifact.user_files.items()
        if path.is_file() and path.stat().st_size <= LARGEST_TEXT
    )
    fallback = artifact.onnx_fallback
    return replace(
        artifact,
        path=source.name,
        parts={name: part if source.options.low_memory else copied(part) for name, part in artifact.parts.items()},
        user_files={},
        packed_files=artifact.packed_files + files,
        onnx_fallback=(lambda: _detached(fallback(), source)) if fallback else None,
    )


def _made_up_inputs(entry: EntryPoint, state: Mapping[str, Array], value: int) -> dict[str, Array]:
    """Return inputs of one value throughout, with the sizes of the converter's example where the state allows."""
    signature = entry._interface.signature
    ranges, free = signature.sizes, {size for spec in entry.inputs for size in spec.shape}
    sizes = {one.name: max(one.lower or 1, 1) if one.example is None else one.example for one in ranges}
    for spec in (spec for spec in signature.inputs if spec.name in state):
        # An empty state takes its other sizes from the inputs.
        known = zip(spec.shape, state[spec.name].shape, strict=True)
        sizes |= {str(size): length for size, length in known if state[spec.name].size or size not in free}
    values = {one.input: sizes[one.name] for one in ranges}

    def length(size: int | str) -> int:
        return size if isinstance(size, int) else int(size_expressions.formula(size_expressions.parse(size))(sizes))

    return {
        spec.name: np.full(list(map(length, spec.shape)), values.get(spec.name, value), numpy_dtype(spec.dtype))
        for spec in entry.inputs
    }
