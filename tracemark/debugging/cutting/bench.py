"""Defines the *bench*, which runs graphs on an engine, and records their tensors on ONNX Runtime."""

import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import helper

from tracemark.debugging.cutting.graph import LARGEST_INLINE, Graph, Op, Source, Value, array_of, value_of
from tracemark.debugging.cutting.recording import Recording
from tracemark.debugging.engines.engine import ONNX_RUNTIME, Engine, Failure
from tracemark.formats.asset.container import align
from tracemark.support.arrays import Array
from tracemark.support.files import writing
from tracemark.support.terminal import progress

_DATA = "tensors"
_ALIGNMENT = 64


class Bench:
    """Keeps weights and recorded tensors in one file that all its models refer to, so a trial writes only nodes."""

    def __init__(self, engine: Engine, recorder: Engine, folder: Path, data: BinaryIO) -> None:
        self.engine, self.folder = engine, folder
        self._recorder, self._data = recorder, data
        self._offsets: dict[Value, int] = {}

    def build(self, graph: Graph) -> None:
        self.engine.build(self._write(graph), _arrays(graph.inputs), graph.outputs)

    def run(self, graph: Graph) -> dict[str, Array]:
        """Run the graph as a whole on the engine under examination."""
        return self._run(self.engine, graph)

    def run_plainly(self, graph: Graph) -> dict[str, Array]:
        """Run the graph on ONNX Runtime, without its rewrites."""
        return self._run(self._recorder, graph)

    def observe(self, graph: Graph, tensors: Collection[str] = ()) -> Recording:
        """Record what the engine gives for the graph's outputs, and for these results if they are made outputs too."""
        found = self.run(replace(graph, outputs=tuple(dict.fromkeys((*graph.outputs, *tensors)))))
        return Recording(graph, {name: self._keep(array) for name, array in found.items()})

    def record(self, graph: Graph) -> Recording:
        """Run the graph one op at a time on ONNX Runtime. After an op that fails, go on from stand-ins, if possible."""
        values: dict[str, Value] = {}
        failed, lost, sizes = set[Op](), set[str](), _sizes(graph, graph.inputs)
        with progress("recording", len(graph.ops)) as advance:
            for op in graph.ops:
                advance(1)
                results = list(filter(graph.is_portable, op.results))
                is_runnable = lost.isdisjoint(op.reads)
                if is_runnable and (not results or _expands_a_weight(graph, op)):
                    continue
                try:
                    arrays = self.run_plainly(graph.cut([op], values, results)) if is_runnable else None
                except Failure:
                    arrays = None
                if arrays is None:
                    failed.add(op)
                    arrays = dict(_stand_ins(graph, results, sizes))
                    lost.update(name for name in op.results if name not in arrays)
                kept = {name: self._keep(arrays[name]) for name in results if name in arrays}
                values |= kept
                sizes |= _sizes(graph, kept)
        return Recording(graph, values, failed)

    def _run(self, engine: Engine, graph: Graph) -> dict[str, Array]:
        found = engine.run(self._write(graph), _arrays(graph.inputs), graph.outputs)
        return {name: _as_declared(graph, name, array) for name, array in found.items()}

    def _write(self, graph: Graph) -> Path:
        with writing(path := self.folder / "model.onnx"):
            # An engine may still have the last one mapped.
            path.unlink(missing_ok=True)
            path.write_bytes(graph.model(self._place).SerializeToString())
        return path

    def _place(self, name: str, value: Value) -> tuple[str, int]:
        if value not in self._offsets:
            self._offsets[value] = self._append(value)
        return _DATA, self._offsets[value]

    def _keep(self, array: Array) -> Value:
        """Return the array as a value that takes no memory."""
        if (value := value_of(array)).nbytes <= LARGEST_INLINE:
            return value
        offset, nbytes = self._append(value), value.nbytes

        def read() -> bytes:
            self._data.seek(offset)
            return self._data.read(nbytes)

        self._offsets[kept := replace(value, read=read)] = offset
        return kept

    def _append(self, value: Value) -> int:
        data = value.read()
        with writing(self.folder / _DATA):
            offset = self._data.seek(align(self._data.seek(0, os.SEEK_END), _ALIGNMENT))
            self._data.write(data)
            self._data.flush()
        return offset


@contextmanager
def open_bench(engine: Engine) -> Iterator[Bench]:
    """Yield a bench, and at the end stop its processes and delete its files."""
    with ExitStack() as held:
        with writing(tempfile.gettempdir()):
            folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="tracemark-")))
            data = held.enter_context((folder / _DATA).open("x+b"))
        recorder = Engine(ONNX_RUNTIME, engine.threads or None, engine.timeout, optimize=False)
        yield Bench(held.enter_context(engine), held.enter_context(recorder), folder, data)


def _arrays(values: Mapping[str, Value]) -> dict[str, Array]:
    return {name: array_of(value) for name, value in values.items()}


def _expands_a_weight(graph: Graph, op: Op) -> bool:
    """Return whether an op's result is better left out. Engines take the op as part of its reader."""
    (first, *_), is_dequantizing = op.results, op.node.op_type == "DequantizeLinear"
    return is_dequantizing and graph.sources[first] is not Source.INPUTS and first not in graph.outputs


def _as_declared(graph: Graph, name: str, array: Array) -> Array:
    """Undo an engine's habits: to give another dtype than the graph says, or a vector in place of a single number."""
    if not (type := graph.part.types.get(name)) or not type.tensor_type.elem_type:
        return array
    is_scalar = type.tensor_type.HasField("shape") and not type.tensor_type.shape.dim and array.size == 1
    dtype = helper.tensor_dtype_to_np_dtype(type.tensor_type.elem_type)
    return array.astype(dtype, copy=False).reshape(() if is_scalar else array.shape)


def _sizes(graph: Graph, values: Mapping[str, Value]) -> dict[str, int]:
    """Return the dynamic sizes that these tensors have, by name."""
    typed = ((graph.part.types[name], value) for name, value in values.items() if name in graph.part.types)
    axes = (pair for type, value in typed for pair in zip(type.tensor_type.shape.dim, value.shape, strict=False))
    return {axis.dim_param: size for axis, size in axes if axis.dim_param}


def _stand_ins(graph: Graph, tensors: Collection[str], sizes: Mapping[str, int]) -> Iterator[tuple[str, Array]]:
    """Yield an array for each tensor whose type is known, of ones or, as it may hold indices, of zeros."""
    for name, type in ((name, graph.part.types[name].tensor_type) for name in tensors if name in graph.part.types):
        shape = [one.dim_value if one.HasField("dim_value") else sizes.get(one.dim_param, -1) for one in type.shape.dim]
        if type.elem_type and type.HasField("shape") and min(shape, default=0) >= 0:
            dtype = helper.tensor_dtype_to_np_dtype(type.elem_type)
            yield name, np.full(shape, dtype.kind not in "iu", dtype)
