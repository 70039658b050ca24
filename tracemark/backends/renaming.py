"""Renames a part and its inputs and outputs, in its graph, its signature and its debug record alike."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import onnx

from tracemark.backends.build import Part, all_graphs, rename_tensors
from tracemark.debuginfo.records import DebugInfoRecord
from tracemark.signatures.signature import TensorSpec


def tensor_names(part: Part) -> Iterator[str]:
    yield from part.weights
    for graph in all_graphs(part.proto):
        yield from (one.name for one in graph.input)
        yield from (one.name for one in graph.initializer)
        yield from (name for node in graph.node for name in node.output)


def renamed(names: Iterable[str], tensors: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(tensors.get(name, name) for name in names)


def renamed_part(part: Part, name: str, tensors: Mapping[str, str]) -> Part:
    def specs(side: Iterable[TensorSpec]) -> tuple[TensorSpec, ...]:
        return tuple(replace(one, name=tensors.get(one.name, one.name), updates=alias(one.updates)) for one in side)

    def alias(tensor: str | None) -> str | None:
        return tensor and tensors.get(tensor, tensor)

    old, proto = part.signature, onnx.ModelProto()
    proto.CopyFrom(part.proto)
    proto.graph.name = name
    rename_tensors(proto, tensors)
    sizes = tuple(replace(size, input=alias(size.input)) for size in old.sizes)
    signature = replace(old, name=name, inputs=specs(old.inputs), outputs=specs(old.outputs), sizes=sizes)
    return Part(signature, proto, part.weights)


def renamed_record(record: DebugInfoRecord, name: str, tensors: Mapping[str, str]) -> DebugInfoRecord:
    return DebugInfoRecord(name, tuple(replace(op, outputs=renamed(op.outputs, tensors)) for op in record.operations))
