import os
import runpy

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch

from tests.helpers import simulated_gpu
from tests.helpers.gpu import without_gpu
from tests.helpers.parity import Function
from tests.helpers.planting import saved
from tracemark.debugging.engines.engine import DRIVERS, Engine, Failure
from tracemark.debugging.reading import read_artifact
from tracemark.errors import ArtifactError, UsageError

ECHO = """
import os, sys, threading
import numpy as np

def build(path, inputs, outputs, device, threads):
    print("an engine may print")
    if path == "exit":
        print("last words", file=sys.stderr, flush=True)
        os._exit(7)
    if path == "refuse":
        raise ValueError("it is\\n  no good")
    if path == "hang":
        return threading.Event().wait
    return lambda: [np.array(os.getpid())] if path == "pid" else [] if path == "none" else list(inputs.values())
"""


@pytest.fixture
def echo(tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    with Engine(tmp_path / "echo.py") as engine:
        yield engine


def pid(engine):
    return int(engine.run("pid", {}, ["pid"])["pid"])


def failure_of(engine, path):
    with pytest.raises(Failure) as caught:
        engine.run(path, {}, ["y"])
    return caught.value.stage, caught.value.ending, caught.value.message


def test_arrays_cross_unchanged(echo):
    arrays = {"a": np.arange(6).reshape(2, 3).T, "b\n": np.array(True), "c": np.ones((0, 2)), "d": np.ones(1 << 18)}
    arrays["e"] = np.array([1.5, -3], ml_dtypes.bfloat16)
    for found, given in zip(echo.run("", arrays, list(arrays)).values(), arrays.values(), strict=True):
        assert (found.dtype, found.shape, found.tolist()) == (given.dtype, given.shape, given.tolist())


def test_one_process_serves_until_it_dies_or_hangs(echo):
    first = pid(echo)
    assert failure_of(echo, "refuse") == ("build", "", "it is no good")
    assert pid(echo) == first != os.getpid()
    assert failure_of(echo, "exit") == ("build", "its process exited with status 7", "last words")
    assert (second := pid(echo)) != first
    echo.timeout = 0.2
    assert failure_of(echo, "hang")[1] == "it gave no answer in 0.2 s"
    echo.timeout = 600
    assert pid(echo) != second
    assert failure_of(echo, "none") == ("run", "", "it did not return an array for each of 1 outputs")


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (["tvm"], UsageError, "choose one of: onnxruntime, openvino"),
        ([3], UsageError, "by its name"),
        (["absent.py"], ArtifactError, "cannot read absent.py"),
        (["opencv", 0], UsageError, "threads"),
        (["opencv", 1, 0], UsageError, "positive number of seconds"),
        (["opencv", 1, float("nan")], UsageError, "positive number of seconds"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        Engine(*arguments)


@pytest.mark.parametrize(("text", "words"), [("import no_such_engine", "no_such_engine"), ("", "no function named")])
def test_a_driver_that_cannot_start(text, words, tmp_path):
    (tmp_path / "mine.py").write_text(text)
    with Engine(tmp_path / "mine.py") as engine, pytest.raises(UsageError, match=f"cannot start.*{words}"):
        pid(engine)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("onnxruntime:abacus", "cannot build even a model of one op.*'abacus' is not available"),
        pytest.param("tensorrt", "cannot run even a model of one op", marks=[without_gpu, pytest.mark.sweep]),
    ],
)
def test_a_missing_device_is_no_fault_of_the_model(name, words, tmp_path):
    saved(tmp_path / "m.onnx", torch.nn.Sigmoid(), torch.ones(2))
    with Engine(name) as engine, pytest.raises(UsageError, match=words):
        engine.run(tmp_path / "m.onnx", {"input": np.ones(2, np.float32)}, ["output"])


def test_tensorrts_driver_on_a_simulated_gpu(tmp_path, monkeypatch):
    path, x = tmp_path / "m.onnx", torch.randn(5, 3)
    saved(path, Function(lambda x: (x.sin(), x.sum(1) > 0)), x[:2], dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},),))
    signature, device = read_artifact(path).route().signature, simulated_gpu.Device(monkeypatch)
    monkeypatch.setitem(simulated_gpu.graphs, None, (signature, onnx.load(path).SerializeToString()))
    kernels = simulated_gpu.RuntimeCache(simulated_gpu.Runtime(device, None))
    monkeypatch.setattr(
        simulated_gpu.Engine, "create_execution_context", lambda engine: simulated_gpu.Context(engine, lambda: kernels)
    )
    build, outputs = runpy.run_path(str(DRIVERS / "tensorrt.py"))["build"], [one.name for one in signature.outputs]
    waves, signs = build(str(path), {signature.inputs[0].name: x.numpy()}, outputs, "89", 0)()
    np.testing.assert_allclose(waves, x.sin(), atol=1e-6)
    assert (signs.tolist(), device.memory, device.streams) == ((x.sum(1) > 0).tolist(), {}, {})
