"""Builds engines with the real TensorRT, which needs no GPU for that."""

import onnx

from tests.helpers.parity import arrays, assert_fully_traced, assert_same, cloned, convert, onnx_session, run_onnx
from tracemark.backends.build import read_part
from tracemark.backends.tensorrt.graphs import onnx_signature
from tracemark.formats.artifact import StoredGraph
from tracemark.formats.bundle.manifest import read_manifest
from tracemark.tensorrt import Settings


def settings(**choices):
    return Settings(**{"compute_capabilities": [89], "library": "tensorrt_rtx"} | choices)


def save(program, folder, profiles=None, debug="locations", **choices):
    """The manifest's parts, by name."""
    program.save_tensorrt(folder, profiles=profiles, settings=settings(**choices), debug=debug)
    return {part.name: part for part in read_manifest(folder).parts}


def foreign(text, opset=21):
    """A part from ONNX's text form, with each node named after its first output."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {text}')
    for node in model.graph.node:
        node.name = f"to_{node.output[0]}"
    return read_part(onnx_signature(model, model.graph.name), StoredGraph(model.SerializeToString(), {}))


def assert_builds_and_matches(model, *trials, folder, dynamic=None, profiles=None, opset=None, **tolerance):
    """It builds whole, and the graph that TensorRT is given has eager's results on ONNX Runtime. Returns that graph."""
    program, path = convert(model, trials[0], dynamic), folder / "model.onnx"
    save(program, folder / "engines", profiles, strict=True)
    program.save_onnx(path, target="tensorrt", opset=opset)
    onnx.checker.check_model(path, full_check=True)
    assert_fully_traced(path)
    session = onnx_session(path)
    for trial in trials:
        assert_same(run_onnx(session, arrays(trial)), arrays(model(*cloned(trial))), **tolerance)
    return onnx.load(path).graph
