"""Writes a graph as an ONNX file and an `.npz` file of its inputs, which need nothing else."""

from pathlib import Path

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
