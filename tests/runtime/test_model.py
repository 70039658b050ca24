import asyncio
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
import torch
from torch import nn
from torch.export import Dim

from tracemark import ArtifactError, Converter, ExecutionError, InputError, UsageError
from tracemark.runtime import Model
from tracemark.runtime import model as model_module

IDS, WEIGHTS = np.array([[1, 2, 3]]), np.ones((1, 3), np.float32)


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.arange(4000.0).reshape(1000, 4))

    def forward(self, ids, weights):
        rows = self.table(ids)
        return {"total": (rows * weights[..., None]).sum(1), "rows": rows}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    axes = {0: Dim("batch"), 1: Dim("length", min=3, max=8)}
    example = torch.ones(2, 4, dtype=torch.int64), torch.ones(2, 4)
    path = tmp_path_factory.mktemp("runtime") / "scorer.tmk"
    Converter().add_pytorch_module(Scorer(), example, dynamic_shapes=(axes, axes)).convert().save_asset(path)
    return path


def test_inputs_and_outputs_are_described(path):
    with Model.open(path) as model:
        assert list(map(str, model.inputs)) == ["ids: int64[batch, length]", "weights: float32[batch, length]"]
        assert [(spec.name, spec.shape) for spec in model.outputs] == [
            ("total", ("batch", 4)),
            ("rows", ("batch", "length", 4)),
        ]


@pytest.mark.parametrize(
    "call",
    [
        lambda run: run(IDS, WEIGHTS),
        lambda run: run(weights=WEIGHTS, ids=IDS),
        lambda run: run([[1, 2, 3]], weights=[[1, 1, 1]]),
        lambda run: run(torch.tensor(IDS), torch.ones(1, 3, requires_grad=True)),
        lambda run: run(np.array([[3, 0, 2, 0, 1]])[:, ::-2], np.broadcast_to(np.float32(1), (1, 3))),
        lambda run: run(torch.tensor([[1, 0, 2, 0, 3]])[:, ::2], nn.Parameter(torch.ones(1)).expand(1, 3)),
        lambda run: run(IDS.astype(">i8"), WEIGHTS.astype(">f4")),
        lambda run: run(np.frombuffer(b"\0" + IDS.tobytes(), np.int64, offset=1)[None], [torch.ones(3)]),
    ],
)
def test_arrays_by_position_or_name(path, call):
    outputs = call(Model.open(path, threads=1).run)
    assert (list(outputs), outputs["total"].tolist()) == (["total", "rows"], [[24, 27, 30, 33]])


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((IDS,), {"weight": WEIGHTS}, "there is no input named 'weight'; the model takes 2: ids, weights"),
        ((IDS,), {}, "input 'weights' is missing; expected float32[batch, length]"),
        ((IDS, WEIGHTS, IDS), {}, "got 3 inputs, but the model takes 2: ids, weights"),
        ((IDS, WEIGHTS), {"ids": IDS}, "input 'ids' is given both by position and by name"),
        ((IDS.astype(np.int32), WEIGHTS), {}, "input 'ids' has dtype int32, but int64 is expected"),
        (([[1.5, 2, 3]], WEIGHTS), {}, "input 'ids' has dtype float64, but int64 is expected"),
        ((None, WEIGHTS), {}, "input 'ids' has dtype object, but int64 is expected"),
        ((IDS[0], WEIGHTS), {}, "input 'ids' has rank 1, with shape [3], but rank 2 is expected: [batch, length]"),
        (
            ([[1] * 9], [[1] * 9]),
            {},
            "input 'ids' has size 9 on axis 1, but the model was exported for length from 3 to 8",
        ),
        (
            ([[1] * 2], [[1] * 2]),
            {},
            "input 'ids' has size 2 on axis 1, but the model was exported for length from 3 to 8",
        ),
        (
            (IDS, [[1] * 4]),
            {},
            "input 'weights' has size 4 on axis 1, but 3 (length) is expected, as input 'ids' has size 3 on axis 1",
        ),
    ],
)
def test_a_wrong_input_gets_one_sentence(path, args, kwargs, message):
    model = Model.open(path)
    model.run(IDS, WEIGHTS)
    with pytest.raises(InputError) as caught:
        model.run(*args, **kwargs)
    assert str(caught.value) == message


@pytest.mark.parametrize(
    "make",
    [
        lambda: [[1], [2, 3]],
        lambda: [torch.ones(3, requires_grad=True)],
        lambda: torch.ones(1, 3, device="meta"),
        lambda: torch.ones(1, 3).to_sparse(),
    ],
)
def test_what_is_no_array_is_named(path, make):
    with pytest.raises(InputError, match="input 'weights' cannot be read as an array of float32: "):
        Model.open(path).run(IDS, make())


def test_writes_reach_the_callers_memory_or_are_refused_and_state_never_shares_it(tmp_path):
    class Swap(nn.Module):
        def forward(self, written, kept, state):
            written.add_(state + 1)
            return kept

    example = tuple(torch.ones(2) for _ in range(3))
    Converter().add_pytorch_module(Swap(), example, state_pairs={"state": "output"}).convert().save_asset(
        tmp_path / "m.tmk"
    )
    model, base, kept = Model.open(tmp_path / "m.tmk"), torch.zeros(4), np.ones(2, np.float32)
    model.run(base[::2], kept)
    kept[:] = 9
    assert (base.tolist(), model.state["state"].tolist()) == ([1, 0, 1, 0], [1, 1])
    for refused in ([1.0, 2.0], np.broadcast_to(kept, 2), kept.astype(">f4")):
        with pytest.raises(InputError, match="'written' is written to by the model"):
            model.run(refused, kept)


def test_an_engine_failure_gives_the_line_the_module_and_the_shapes(path):
    line = Scorer.forward.__code__.co_firstlineno + 1
    with pytest.raises(ExecutionError) as caught:
        Model.open(path).run([[1, 2, 5000]], WEIGHTS)
    for part in (f"test_model.py:{line}:16", "in table)", "5000", "ids [1, 3], weights [1, 3]"):
        assert part in str(caught.value)


async def test_loading_leaves_the_event_loop_free(path, monkeypatch):
    loop_ran, open_artifact = threading.Event(), model_module.open_artifact
    monkeypatch.setattr(
        model_module, "open_artifact", lambda path, **options: loop_ran.wait(60) and open_artifact(path)
    )
    loading = asyncio.create_task(Model.load(path))
    await asyncio.sleep(0)
    assert not loading.done()
    loop_ran.set()
    assert (await loading).run(IDS, WEIGHTS)["total"].shape == (1, 4)


async def test_concurrent_calls_and_closing(path):
    async with Model.load(path, threads=1) as model:
        results = await asyncio.gather(*(model.run_async([[n, 0, 0]], WEIGHTS) for n in range(16)))
        assert [result["total"][0, 0] for result in results] == [4 * n for n in range(16)]
        entry, session = model["main"], model.new_session()
    model.close()
    for closed in (model, entry, session):
        with pytest.raises(UsageError, match="closed"):
            await closed.run_async(IDS, WEIGHTS)


def test_providers_are_passed_through_and_never_swapped(path):
    assert Model.open(path, providers=[("CPUExecutionProvider", {})]).providers == ["CPUExecutionProvider"]
    with pytest.raises(UsageError, match="'AbacusExecutionProvider' is not available"):
        Model.open(path, providers=["AbacusExecutionProvider"])


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("others", [[], ["CPUExecutionProvider"]])
@pytest.mark.parametrize("provider", ["CUDAExecutionProvider", ("CUDAExecutionProvider", {"device_id": 99})])
async def test_a_provider_that_is_listed_but_cannot_start_is_refused(path, monkeypatch, provider, others):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"])
    with pytest.raises(UsageError, match="'CUDAExecutionProvider' cannot start"):
        await Model.load(path, providers=[provider, *others])


def test_a_provider_that_fails_in_a_call_is_not_replaced(path, monkeypatch):
    model, replaced = Model.open(path), []
    monkeypatch.setattr(ort.InferenceSession, "set_providers", lambda *given: replaced.append(given))

    def fail(*arguments):
        raise ort.capi._pybind_state.EPFail("the device was lost")

    monkeypatch.setattr(ort.capi._pybind_state.InferenceSession, "run", fail)
    with pytest.raises(ExecutionError, match="the device was lost"):
        model.run(
            *(np.ones([one if isinstance(one, int) else 4 for one in spec.shape], spec.dtype) for spec in model.inputs)
        )
    assert not replaced


async def test_a_missing_file_is_named():
    with pytest.raises(ArtifactError, match=r"cannot read absent\.tmk"):
        await Model.load("absent.tmk")


def test_running_and_inspecting_need_neither_torch_nor_onnx(path):
    script = """
import asyncio, sys
sys.modules.update(torch=None, onnx=None, sympy=None)
import tracemark, tracemark.cli
from tracemark.debugging import parse_debug_infos, read_debug_infos
from tracemark.runtime import Model

model = asyncio.run(Model.load(sys.argv[1]))
assert parse_debug_infos(model.debug_infos) == read_debug_infos(sys.argv[1])
try:
    model.run([[1, 2, 5000]], [[1, 1, 1]])
except tracemark.TracemarkError as error:
    print(model.run([[1, 2, 3]], [[1, 1, 1]])["total"][0, 0], "test_model.py" in str(error))
"""
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "24.0 True\n"


def test_bfloat16_inputs_and_outputs(tmp_path):
    class Scale(nn.Module):
        def forward(self, x, count):
            return x * count, count + 1

    example = torch.ones(2, 3).bfloat16(), torch.tensor(1)
    Converter().add_pytorch_module(Scale(), example).convert().save_asset(tmp_path / "m.tmk")
    x = np.arange(6).reshape(3, 2).astype(ml_dtypes.bfloat16).T
    scaled, count = Model.open(tmp_path / "m.tmk").run(x, 3).values()
    assert Model.open(tmp_path / "m.tmk").run(*example)["output_0"].astype(int).tolist() == [[1] * 3] * 2
    assert (scaled.dtype, scaled.astype(int).tolist(), count) == (x.dtype, [[0, 6, 12], [3, 9, 15]], 4)


async def test_loading_verifies_every_byte(path, tmp_path):
    damaged, data = tmp_path / "damaged.tmk", path.read_bytes()
    weights = np.arange(4000, dtype=np.float32).tobytes()
    damaged.write_bytes(data.replace(weights, weights[::-1]))
    Model.open(damaged, verify=False).close()
    with pytest.raises(ArtifactError, match=r"table\.weight"):
        await Model.load(damaged)
    with pytest.raises(ArtifactError, match="0" * 64):
        Model.open(path, digest="0" * 64)
