"""An asset's index as plain dataclasses, to and from its FlatBuffers form."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np

from tracemark.formats.generated import asset_generated as schema
from tracemark.formats.signature import Condition, Route, Signature, SizeRange, Step, TensorSpec


@dataclass(frozen=True, slots=True)
class Segment:
    kind: int
    name: str
    offset: int
    length: int
    sha256: bytes

    @property
    def end(self) -> int:
        return self.offset + self.length


@dataclass(frozen=True, slots=True)
class PartEntry:
    signature: Signature
    segment: int
    engine_settings: Mapping[str, Any] | None = None
    """Given when the segment is a plan, and not a graph."""


@dataclass(frozen=True, slots=True)
class OnnxFallback:
    parts: tuple[PartEntry, ...]
    routes: tuple[Route, ...]
    debug_table: int


@dataclass(frozen=True, slots=True)
class AssetIndex:
    """Each state comes with the segment of its initial value."""

    producer: str
    segments: tuple[Segment, ...]
    parts: tuple[PartEntry, ...]
    routes: tuple[Route, ...]
    states: tuple[tuple[TensorSpec, int], ...]
    onnx_fallback: OnnxFallback | None = None


def encode_index(index: AssetIndex) -> bytes:
    def tensor(spec: TensorSpec) -> Any:
        return schema.TensorT(spec.name, spec.dtype, [str(size) for size in spec.shape], spec.updates)

    def signature(one: Signature) -> Any:
        return schema.SignatureT(
            one.name,
            [tensor(spec) for spec in one.inputs],
            [tensor(spec) for spec in one.outputs],
            [schema.SizeT(size.name, size.lower, size.upper, size.example, size.input) for size in one.sizes],
            [schema.ConditionT(condition.expression, condition.reason) for condition in one.conditions],
        )

    def entry_point(route: Route) -> Any:
        steps = [schema.StepT(step.part, list(step.inputs), list(step.outputs)) for step in route.steps]
        return schema.EntryPointT(signature(route.signature), steps)

    def part(one: PartEntry) -> Any:
        settings = None if one.engine_settings is None else json.dumps(one.engine_settings)
        return schema.PartT(signature(one.signature), one.segment, settings)

    def fallback(one: OnnxFallback) -> Any:
        return schema.OnnxFallbackT(list(map(part, one.parts)), list(map(entry_point, one.routes)), one.debug_table)

    asset = schema.AssetT(
        index.producer,
        [
            schema.SegmentT(int(one.kind), one.name, one.offset, one.length, np.frombuffer(one.sha256, np.uint8))
            for one in index.segments
        ],
        [part(one) for one in index.parts],
        [entry_point(route) for route in index.routes],
        [schema.StateT(tensor(spec), segment) for spec, segment in index.states],
        index.onnx_fallback and fallback(index.onnx_fallback),
    )
    builder = flatbuffers.Builder()
    builder.Finish(asset.Pack(builder))
    return bytes(builder.Output())


def decode_index(data: bytes) -> AssetIndex:
    def tensor(stored: Any) -> TensorSpec:
        shape = tuple(int(size) if size.isdigit() else size.decode() for size in stored.shape)
        return TensorSpec(
            stored.name.decode(), stored.dtype.decode(), shape, stored.updates and stored.updates.decode()
        )

    def signature(stored: Any) -> Signature:
        return Signature(
            stored.name.decode(),
            tuple(map(tensor, stored.inputs)),
            tuple(map(tensor, stored.outputs)),
            tuple(
                SizeRange(size.name.decode(), size.lower, size.upper, size.example, size.input and size.input.decode())
                for size in stored.sizes
            ),
            tuple(Condition(one.expression.decode(), one.reason.decode()) for one in stored.conditions),
        )

    def step(stored: Any) -> Step:
        inputs, outputs = (tuple(name.decode() for name in side) for side in (stored.inputs, stored.outputs))
        return Step(stored.part.decode(), inputs, outputs)

    def route(stored: Any) -> Route:
        return Route(signature(stored.signature), tuple(map(step, stored.steps)))

    def part(stored: Any) -> PartEntry:
        settings = None if stored.engineSettings is None else dict(json.loads(stored.engineSettings))
        return PartEntry(signature(stored.signature), stored.segment, settings)

    def fallback(stored: Any) -> OnnxFallback:
        return OnnxFallback(tuple(map(part, stored.parts)), tuple(map(route, stored.entryPoints)), stored.debugTable)

    asset = schema.AssetT.InitFromPackedBuf(data)
    return AssetIndex(
        asset.producer.decode(),
        tuple(
            Segment(one.kind, one.name.decode(), one.offset, one.length, bytes(one.sha256)) for one in asset.segments
        ),
        tuple(map(part, asset.parts)),
        tuple(map(route, asset.entryPoints)),
        tuple((tensor(stored.tensor), stored.segment) for stored in asset.states),
        asset.onnxFallback and fallback(asset.onnxFallback),
    )
