"""What stays on the GPU in a call. Each test runs on ONNX Runtime and on engines, simulated and real."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.helpers import simulated_gpu
from tests.helpers.engines import settings
from tests.helpers.gpu import RealGpu, needs_cuda_provider, needs_cuda_torch, needs_rtx_gpu
from tracemark import Converter, ExecutionError, InputError, TracemarkWarning
from tracemark.formats.opening import open_artifact
from tracemark.partitioning import ByCut
from tracemark.runtime import DeviceArray, Model
from tracemark.runtime.onnxruntime.executor import Executor
from tracemark.runtime.tensorrt.executor import EngineExecutor
from tracemark.support.threads import Cancellation

WIDTH = 16
ROW, STATE = 4 * WIDTH, 4 * WIDTH
CLOSE = {"rtol": 1e-2, "atol": 1e-2}  # A GPU may multiply float32 as TF32.


class Summing(nn.Module):
    """Two layers, with a state between them."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH // 2)
        self.register_buffer("total", torch.ones(WIDTH))
        self.requires_grad_(False)

    def forward(self, x):
        hidden = self.first(x).relu()
        self.total += hidden.sum(0)
        return self.second(hidden + self.total)


class Peeking(nn.Module):
    def __init__(self, total):
        super().__init__()
        self.register_buffer("total", total)

    def forward(self, x):
        return x + self.total


class Doubling(nn.Module):
    def forward(self, x, y):
        x.mul_(2)
        return x + y


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, converter = tmp_path_factory.mktemp("summing"), Converter()
    x, rows = torch.ones(2, WIDTH), {0: Dim("rows", max=64)}
    converter.add_pytorch_module(module := Summing(), (x,), dynamic_shapes=(rows,))
    converter.add_pytorch_module(Peeking(module.total), (x,), dynamic_shapes=(rows,), entrypoint_name="peek")
    converter.add_pytorch_module(Doubling(), (x, x + 1), dynamic_shapes=(rows, rows), entrypoint_name="double")
    program = converter.convert().partition(ByCut("second"))
    program.save_asset(folder / "provider.tmk")
    with pytest.MonkeyPatch.context() as patch:
        simulated_gpu.remember_graphs(patch)
        engines = settings(compute_capabilities=[])
        program.save_asset(folder / "engines.tmk", tensorrt=engines, profiles={"rows": (1, 2, 64)})
    return folder


@pytest.fixture(
    params=[
        "simulated provider",
        "simulated engines",
        pytest.param("real provider", marks=needs_cuda_provider.marks + needs_cuda_torch.marks),
        pytest.param("real engines", marks=needs_rtx_gpu.marks + needs_cuda_torch.marks),
    ]
)
def device(request):
    machine, kind = request.param.split()
    device = RealGpu() if machine == "real" else request.getfixturevalue("simulated")
    device.kind = kind
    return device


@pytest.fixture
def model(device, saved):
    providers = [device.provider()] if device.kind == "provider" else None
    with Model.open(saved / f"{device.kind}.tmk", threads=1, providers=providers) as model:
        yield model


def only(outputs):
    (output,) = outputs.values()
    return output


def test_state_and_the_tensors_between_parts_stay_on_the_gpu(model, saved, traffic):
    assert len(open_artifact(saved / "provider.tmk").route("main").steps) == 2
    eager = Summing()
    for call, rows in enumerate((3, 7, 2)):
        result = only(model.run(x := torch.randn(rows, WIDTH)))
        assert type(result) is np.ndarray
        np.testing.assert_allclose(result, eager(x), **CLOSE)
        assert traffic.take() == ([STATE] * (call == 0) + [rows * ROW], [rows * ROW // 2])
    np.testing.assert_allclose(model.state["total"], eager.total, **CLOSE)
    assert model.new_session().state["total"].tolist() == [1] * WIDTH
    model.reset()
    np.testing.assert_allclose(only(model.run(x)), Summing()(x), **CLOSE)


def test_a_state_that_is_only_read_is_copied_to_the_gpu_once(model, traffic):
    for _ in range(3):
        assert only(model["peek"].run(np.ones((2, WIDTH), np.float32))).tolist() == [[2] * WIDTH] * 2
    assert traffic.take()[0] == [STATE] + [2 * ROW] * 3


async def test_arrays_on_the_gpu_go_in_and_come_out_with_no_copy_through_the_host(model, device, traffic):
    eager, inputs = Summing(), [torch.randn(rows, WIDTH) for rows in (1, 5, 5)]
    results = [only(await model.run_async(device.array(inputs[0])))]
    assert traffic.take() == ([STATE], [])
    # The second is not aligned.
    results += [only(model.run(x=device.array(x, offset))) for x, offset in zip(inputs[1:], (4, 0), strict=True)]
    model.close()
    assert traffic.take() == ([], [])
    for x, result in zip(inputs, results, strict=True):
        assert isinstance(result, DeviceArray) and (result.shape, result.dtype) == ((len(x), WIDTH // 2), np.float32)
        torch.testing.assert_close(device.tensor(result).cpu(), eager(x), **CLOSE)


def test_a_result_is_the_input_of_another_call(model, device, saved, traffic):
    result = only(model["peek"].run(device.array(torch.ones(2, WIDTH))))
    traffic.take()
    result = only(model["peek"].run(result))
    assert traffic.take() == ([], []) and np.asarray(result).tolist() == [[3] * WIDTH] * 2


def test_an_input_is_written_to_where_it_is(model, device):
    for x_is_on_gpu in (True, False):
        x, y = torch.ones(3, WIDTH), torch.full((3, WIDTH), 5.0)
        x, y = (device.array(x, offset=4), y) if x_is_on_gpu else (x, device.array(y))
        result = only(model["double"].run(x, y))
        assert isinstance(result, DeviceArray) and (np.asarray(result) == 7).all()
        assert (x.cpu() == 2).all() and (y.cpu() == 5).all()


def test_entry_points_together(model, device):
    eager, x = Summing(), torch.randn(3, WIDTH)
    results = model.together("main", "peek").run(device.array(x))
    for name, want in (("main", eager(x)), ("peek", x + eager.total)):
        torch.testing.assert_close(device.tensor(only(results[name])).cpu(), want, **CLOSE)


def test_a_wrong_array_on_the_gpu_is_refused(model, device):
    for tensor, error in (
        (torch.ones(2, WIDTH).double(), "has dtype float64, but float32 is expected"),
        (torch.ones(WIDTH), r"has rank 1, with shape \[16\]"),
        (torch.ones(2, 3), "has size 3 on axis 1"),
        (torch.ones(65, WIDTH), "has size 65 on axis 0"),
        (torch.ones(WIDTH, 2).T, r".*must be contiguous, and this one has shape \[2, 16\] and strides \[1, 2\]"),
        (torch.ones(WIDTH).expand(2, WIDTH), ".*must be contiguous"),
    ):
        with pytest.raises(InputError, match=f"^input 'x' {error}"):
            model.run(device.array(tensor))
    with pytest.raises(InputError, match="input 'x' is written to by the model, but shares memory with input 'y'"):
        model["double"].run(x := device.array(torch.ones(2, WIDTH)), x)


def test_an_array_on_another_gpu_or_one_that_may_not_change_is_refused(saved, simulated):
    model, x = Model.open(saved / "provider.tmk", providers=[simulated.provider()]), torch.ones(2, WIDTH)
    with pytest.raises(InputError, match=r"input 'x' .*: it is on GPU 1, but the model runs on GPU 0"):
        model.run(simulated.array(x, index=1))
    with pytest.raises(InputError, match="input 'x' is written to by the model, so a writable array is expected"):
        model["double"].run(simulated.array(x, versioned=False), x)


@pytest.mark.parametrize("error", [ExecutionError, asyncio.CancelledError])
async def test_a_call_that_stops_after_its_last_part_leaves_the_state(model, monkeypatch, error):
    def stopping(executor, *arguments):
        results = run(executor, *arguments)
        if next(parts) == "last":
            if error is ExecutionError:
                raise ExecutionError("it failed")
            cancellation.request()
            loop.call_soon_threadsafe(task.cancel)
        return results

    def remembered(self):
        nonlocal cancellation
        start(cancellation := self)

    eager, x, loop, cancellation = Summing(), torch.randn(3, WIDTH), asyncio.get_running_loop(), None
    model.run(x), eager(x)
    owner = EngineExecutor if "tensorrt_rtx" in model.providers else Executor
    before, parts, run, start = model.state, iter(["first", "last"]), owner.run_on_gpu, Cancellation.__init__
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(owner, "run_on_gpu", stopping)
        patch.setattr(Cancellation, "__init__", remembered)
        await (task := asyncio.create_task(model.run_async(x)))
    np.testing.assert_equal(model.state, before)
    np.testing.assert_allclose(only(model.run(x)), eager(x), **CLOSE)


def test_an_engine_that_writes_over_its_input_is_given_a_copy(saved, simulated):
    (part,) = (step.part for step in open_artifact(saved / "engines.tmk").route("peek").steps)
    signature = open_artifact(saved / "engines.tmk").parts[part].signature
    simulated.aliases = {(part, signature.outputs[0].name): "x"}
    x = simulated.array(torch.ones(2, WIDTH))
    assert (np.asarray(only(Model.open(saved / "engines.tmk")["peek"].run(x))) == 2).all() and (x.cpu() == 1).all()


def test_sessions_on_several_threads(model):
    def check(rows):
        session, (eager, x) = model.new_session(), cases[rows]
        for _ in range(4):
            np.testing.assert_allclose(only(session.run(x)), eager(x), **CLOSE)

    cases = {rows: (Summing(), torch.randn(rows, WIDTH)) for rows in range(1, 9)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, cases))


def test_calls_of_one_shape_soon_stop_asking_the_driver_for_memory(saved, simulated):
    model, counts = Model.open(saved / "engines.tmk"), []
    for _ in range(8):
        model.run(torch.ones(40, WIDTH))
        counts.append(simulated.allocations)
    assert counts[3] == counts[-1]


def test_without_cuda_bindings_a_provider_still_runs_and_says_what_that_costs(saved, simulated, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.warns(TracemarkWarning, match="to the host and back in each call, because the package cuda-bindings"):
        model = Model.open(saved / "provider.tmk", providers=[simulated.provider()])
    np.testing.assert_allclose(only(model.run(x := torch.ones(2, WIDTH))), Summing()(x), **CLOSE)


@needs_cuda_torch
def test_a_model_on_the_cpu_refuses_a_tensor_on_the_gpu(saved):
    with pytest.raises(InputError, match="it is on a GPU, but the model takes its inputs on the host"):
        Model.open(saved / "provider.tmk").run(torch.ones(2, WIDTH, device="cuda"))
