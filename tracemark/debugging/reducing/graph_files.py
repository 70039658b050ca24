"""Writes a graph as an ONNX file and an `.npz` file of its inputs, which need nothing else."""

from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper

from tracemark.backends.writers.onnx import LARGEST_INLINE_MODEL, DataFile
from tracemark.debugging.cutting.graph import Graph, array_of
from tracemark.support.arrays import write_arrays

MODEL, INPUTS = "model.onnx", "inputs.npz"
_DATA = f"{MODEL}.data"


def write_graph(graph: Graph, folder: Path) -> None:
    if sum(value.nbytes for value in graph.stored.values()) <= LARGEST_INLINE_MODEL:
        model = graph.model()
    else:
        with (folder / _DATA).open("xb") as file:
            model = graph.model(DataFile(file, _DATA).place)
    (folder / MODEL).write_bytes(model.SerializeToString())
    write_arrays(folder / INPUTS, {name: array_of(value) for name, value in graph.inputs.items()})


def write_one_op(kind: str, header: ModelProto, folder: Path) -> None:
    """Write a model that has the versions of `header`, and only an op of this kind on a small tensor."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 4)) for name in "xy")
    graph = helper.make_graph([helper.make_node(kind, ["x"], ["y"])], "cut", [x], [y])
    model = helper.make_model(graph, ir_version=header.ir_version, opset_imports=header.opset_import)
    (folder / MODEL).write_bytes(model.SerializeToString())
    write_arrays(folder / INPUTS, {"x": np.ones((1, 4), np.float32)})
