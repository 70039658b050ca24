import weakref

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from tests.helpers.parity import Function
from tests.helpers.planting import saved
from tracemark.debugging.probing.probe import NodeRunner, open_probe
from tracemark.formats.onnx.file import stored_graph
from tracemark.runtime.onnxruntime.executor import EngineOptions


def chain(x):
    for _ in range(20):
        x = x.sin() + x
    return x


def test_only_tensors_that_are_still_to_be_read_stay_alive(tmp_path):
    saved(tmp_path / "m.tmk", Function(chain), torch.ones(3))
    probe, alive, most = open_probe(tmp_path / "m.tmk", (torch.ones(3),), None, None, 1), weakref.WeakSet(), 0
    for execution in probe.executions():
        alive.update(execution.results)
        most = max(most, len(alive))
    assert (len(probe.operations), most) == (40, 3)
    np.testing.assert_allclose(execution.results[0].array, chain(torch.ones(3)), rtol=1e-6)


def test_a_resize_to_dynamic_sizes_runs_alone(tmp_path):
    module, x = torch.nn.Upsample((3, 5), mode="bilinear"), torch.randn(3, 1, 4, 4)
    saved(tmp_path / "m.tmk", module, x, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    *_, last = open_probe(tmp_path / "m.tmk", (x,), None, None, 1).executions()
    np.testing.assert_allclose(last.results[0].array, module(x), atol=1e-5)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.int8])
def test_quantised_weights_and_intermediates(tmp_path, dtype):
    weight = (np.arange(20001) % 7 - 3).astype(dtype)
    stored = {"weight": weight, "scale": np.float32(0.5), "zero": np.zeros((), dtype)}
    nodes = [
        helper.make_node("DequantizeLinear", ["weight", "scale"], ["w"]),
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        helper.make_node("DequantizeLinear", ["q", "scale"], ["dq"]),
        helper.make_node("Add", ["dq", "w"], ["y"]),
    ]
    initializers = [numpy_helper.from_array(np.asarray(array), name) for name, array in stored.items()]
    graph = helper.make_graph(nodes, "g", [], [], initializers)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), tmp_path / "m.onnx")
    runner, x = NodeRunner(stored_graph(tmp_path / "m.onnx"), EngineOptions(1, None)), weight.astype(np.float32) / 2
    live = {"x": x}
    for node in runner.schedule():
        (live[node.output[0]],) = runner.run(node, {name: live[name] for name in node.input if name in live})
    assert list(live) == ["x", "q", "dq", "w", "y"]
    assert live["q"].dtype == runner.weight("weight").dtype == dtype
    assert live["q"].tolist() == runner.weight("weight").tolist() == weight.tolist()
    np.testing.assert_array_equal(live["y"], 2 * x)
