"""Writes a graph as an ONNX file and an `.npz` file of its inputs, which need nothing else."""

from pathlib import Path

from tracemark.backends.writers.onnx import LARGEST_INLINE_MODEL, DataFile
from tracemark.debugging.cutting.graph import Graph, array_of
from tracemark.support.arrays import write_arrays

MODEL, INPUTS = "model.onnx", "inputs.npz"


def write_graph(graph: Graph, folder: Path) -> None:
    if sum(value.nbytes for value in graph.stored.values()) <= LARGEST_INLINE_MODEL:
        model = graph.model()
    else:
        with (folder / f"{MODEL}.data").open("xb") as file:
            data = DataFile(file, f"{MODEL}.data")
            model = graph.model(data.place)
    (folder / MODEL).write_bytes(model.SerializeToString())
    write_arrays(folder / INPUTS, {name: array_of(value) for name, value in graph.inputs.items()})
