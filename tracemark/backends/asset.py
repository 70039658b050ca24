"""Writes a lowered module as a .tmk asset."""

from tracemark.backends.onnx.model import emit_model, external_tensor
from tracemark.formats.asset import DATA_LOCATION, AssetWriter, SegmentKind
from tracemark.formats.debug_table import encode_debug_table
from tracemark.formats.files import PathLike
from tracemark.ir import Module
from tracemark.ir.constants import Constant
from tracemark.ir.module import tensor_spec


def write_asset(module: Module, path: PathLike, opset: int) -> None:
    writer = AssetWriter()
    segments: dict[Constant, int] = {}

    def store(weight: Constant, name: str) -> int:
        if weight not in segments:
            segments[weight] = writer.add(SegmentKind.WEIGHT, name, weight.nbytes, weight.data)
        return segments[weight]

    entry_points, records = [], []
    for entry in module.entry_points.values():
        model = emit_model(entry, opset)
        for weight, name in model.weights.items():
            offset = writer.segments[store(weight, name)].offset
            model.proto.graph.initializer.append(external_tensor(weight, name, DATA_LOCATION, offset))
        graph = writer.add_bytes(SegmentKind.GRAPH, entry.name, model.proto.SerializeToString())
        entry_points.append((entry.signature(), graph))
        records.append(model.record)
    states = [(tensor_spec(name, initial.type), store(initial, name)) for name, initial in module.states.items()]
    writer.add_bytes(SegmentKind.DEBUG_TABLE, "debug table", encode_debug_table(records))
    writer.write(path, entry_points, states)
