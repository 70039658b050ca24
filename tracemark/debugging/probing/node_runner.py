"""Runs the nodes of an ONNX graph one at a time, each in a session of its own over the mapped weights."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from tracemark.backends.graph_parsing import parse_graph
from tracemark.formats.artifact import StoredGraph
from tracemark.runtime.inputs import Array
from tracemark.runtime.onnxruntime.executor import EngineOptions, start_session

_PACKED = frozenset(
    number for name, number in onnx.TensorProto.DataType.items() if name.endswith(("INT4", "INT2", "4E2M1"))
)
"""The types with several elements to a byte, which NumPy holds one to a byte."""


class NodeRunner:
    def __init__(self, stored: StoredGraph, options: EngineOptions) -> None:
        self._stored = stored
        self._options = options
        self._model = parse_graph(stored)
        self.graph = self._model.graph
        self.initializers = {tensor.name: tensor for tensor in self.graph.initializer}

    def schedule(self) -> list[onnx.NodeProto]:
        """The graph's order, but work on weights alone waits for its first reader, as its results can be large."""
        ordered: list[onnx.NodeProto] = []
        waiting: dict[str, onnx.NodeProto] = {}
        constant = set(self.initializers)

        def add(node: onnx.NodeProto) -> None:
            for name in node.output:
                waiting.pop(name, None)
            for name in reads(node):
                if name in waiting:
                    add(waiting[name])
            ordered.append(node)

        for node in self.graph.node:
            if node.op_type.startswith(("Dequantize", "Cast", "Transpose")) and constant.issuperset(reads(node)):
                constant.update(node.output)
                waiting.update(dict.fromkeys(node.output, node))
            else:
                add(node)
        while waiting:
            add(next(iter(waiting.values())))
        return ordered

    def weight(self, name: str) -> Array:
        """A view of the mapped file, where the type allows."""
        tensor = self.initializers[name]
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        where = {entry.key: entry.value for entry in tensor.external_data}
        data = self._stored.data[where["location"]][int(where.get("offset", 0)) :]
        return _decoded(data[: int(where.get("length", len(data)))], tensor.data_type, tensor.dims)

    def run(self, node: onnx.NodeProto, arrays: Mapping[str, Array]) -> list[Array]:
        """`arrays` has what the node reads, apart from initializers. ONNX Runtime's errors pass through."""
        model = onnx.ModelProto(
            ir_version=self._model.ir_version, opset_import=self._model.opset_import, functions=self._model.functions
        )
        graph, fed = model.graph, {}
        graph.node.append(node)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
        graph.initializer.extend(self.initializers[name] for name in dict.fromkeys(reads(node)) if name not in arrays)
        for name, array in arrays.items():
            if (dtype := helper.np_dtype_to_tensor_dtype(array.dtype)) in _PACKED:
                graph.initializer.append(numpy_helper.from_array(array, name))
            else:
                graph.input.append(helper.make_tensor_value_info(name, dtype, _declared_shape(node, array)))
                fed[name] = _to_engine(array, dtype)
        settings = lean_settings([node.op_type])
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = start_session(replace(self._stored, model=model.SerializeToString()), self._options, settings)
        return [_from_engine(value) for value in session.run_with_ort_values(None, fed)]


def lean_settings(kinds: Sequence[str]) -> ort.SessionOptions:
    """For a session of these kinds of node that runs once, and should neither copy weights nor hoard memory."""
    settings = ort.SessionOptions()
    settings.enable_cpu_mem_arena = False
    # This kernel computes in another precision when its weights are not packed.
    if "MatMulNBits" not in kinds:
        settings.add_session_config_entry("session.disable_prepacking", "1")
    return settings


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and then what its regions read from outside."""
    yield from filter(None, node.input)
    for region in (attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH):
        own = {one.name for one in region.input} | {one.name for one in region.initializer}
        own.update(name for inner in region.node for name in inner.output)
        yield from dict.fromkeys(name for inner in region.node for name in reads(inner) if name not in own)


def _declared_shape(node: onnx.NodeProto, array: Array) -> Sequence[int | None]:
    """Sizes stay open, or inference would refuse a branch that does not run. That of Resize needs their number."""
    return array.shape if node.op_type == "Resize" and array.ndim == 1 else [None] * array.ndim


def _to_engine(array: Array, dtype: int) -> ort.OrtValue:
    """As raw bits, since ONNX Runtime's NumPy interface lacks bfloat16 and the 8-bit floats."""
    bits = np.asarray(array, order="C").view(f"u{array.itemsize}")
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, dtype)


def _from_engine(value: ort.OrtValue) -> Array:
    data = np.empty(value.tensor_size_in_bytes(), np.uint8)
    if data.size:
        ctypes.memmove(data.ctypes.data, value.data_ptr(), data.size)
    return _decoded(data.data, value.element_type(), value.shape())


def _decoded(data: memoryview, dtype: int, shape: Sequence[int]) -> Array:
    if dtype in _PACKED:
        return numpy_helper.to_array(onnx.TensorProto(data_type=dtype, dims=shape, raw_data=bytes(data)))
    return np.frombuffer(data, helper.tensor_dtype_to_np_dtype(dtype)).reshape(tuple(shape))
