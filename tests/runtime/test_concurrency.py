import asyncio
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.runtime.accounting import held
from tracemark import Converter, ExecutionError, UsageError
from tracemark.formats import verification
from tracemark.formats.asset import container
from tracemark.runtime import Model
from tracemark.runtime import model as model_module
from tracemark.runtime.onnxruntime import executor
from tracemark.runtime.onnxruntime.executor import Executor
from tracemark.support.threads import Cancellation

PATIENCE = 120
CALLERS = 64


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.sum()
        x.neg_()
        return self.total + 0


class Double(nn.Module):
    def forward(self, x):
        return x * 2


class Count(nn.Module):
    def forward(self, limit):
        return torch.while_loop(lambda n: n < limit, lambda n: (n + 1,), (torch.tensor(0),))[0]


@pytest.fixture(scope="module")
def program():
    converter, sizes = Converter(), ({0: Dim("n")},)
    converter.add_pytorch_module(Tally(), (torch.ones(3),), dynamic_shapes=sizes)
    converter.add_pytorch_module(Double(), (torch.ones(3),), dynamic_shapes=sizes, entrypoint_name="double")
    return converter.add_pytorch_module(Count(), (torch.tensor(3),), entrypoint_name="count").convert()


@pytest.fixture
def path(program, tmp_path):
    program.save_asset(tmp_path / "m.tmk")
    return tmp_path / "m.tmk"


@pytest.fixture
def model(path):
    return Model.open(path, threads=1)


@pytest.fixture
def pause(monkeypatch):
    """Makes the first call of a function wait, before or after it does its work, and counts the calls."""

    class Pause:
        def __init__(self, owner, name, after=False):
            self.reached, self.resume, self.calls, self.failures = threading.Event(), threading.Event(), 0, []
            self._function, self._after = getattr(owner, name), after
            monkeypatch.setattr(owner, name, lambda *args, **kwargs: self._call(*args, **kwargs))

        def _call(self, *args, **kwargs):
            self.calls += 1
            waits = self.calls == 1
            if waits and not self._after:
                self._wait()
            try:
                result = self._function(*args, **kwargs)
            except Exception as error:
                self.failures.append(str(error))
                raise
            if waits and self._after:
                self._wait()
            return result

        def _wait(self):
            self.reached.set()
            assert self.resume.wait(PATIENCE)

        async def start(self, coroutine):
            task = asyncio.create_task(coroutine)
            while not self.reached.is_set() and not task.done():
                await asyncio.sleep(0.001)
            return task

    return Pause


def ones(count=3):
    return np.ones(count, np.float32)


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def workers_done():
    await asyncio.get_running_loop().shutdown_default_executor()


def test_threads_get_their_own_answers_and_state(model):
    def caller(number):
        own = model.new_session()
        for step in range(1, 11):
            x = ones(1 + (number + step) % 7) * number
            assert model["double"].run(x)["output"].tolist() == (x * 2).tolist()
            assert own.run(ones(1) * number)["output"] == number * step
            yield int(model.run(ones(1))["output"])

    with ThreadPoolExecutor(CALLERS) as pool:
        totals = [total for seen in pool.map(list, map(caller, range(CALLERS))) for total in seen]
    assert sorted(totals) == list(range(1, 10 * CALLERS + 1))


def test_tasks_of_several_loops_get_their_own_answers_and_state(model):
    async def caller(number):
        own, x = model.new_session(), ones(1 + number % 7) * number
        assert (await model["double"].run_async(x))["output"].tolist() == (x * 2).tolist()
        assert [(await own.run_async(ones(1) * number))["output"] for _ in range(2)] == [number, 2 * number]
        return int((await model.run_async(ones(1)))["output"]), int(model.run(ones(1))["output"])

    async def callers():
        return [total for pair in await asyncio.gather(*map(caller, range(CALLERS))) for total in pair]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(asyncio.run, [callers(), callers()])
    assert sorted(first + second) == list(range(1, 4 * CALLERS + 1))


async def test_tasks_wait_for_their_session_in_order_and_without_threads(model, pause):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
    engine = pause(Executor, "run")
    await cancel(await engine.start(model.run_async(ones())))
    waiting = [asyncio.create_task(model.run_async(ones(1))) for _ in range(CALLERS)]
    await asyncio.sleep(0)
    await cancel(waiting.pop(0))
    assert (await asyncio.wait_for(model.new_session().run_async(ones()), PATIENCE / 2))["output"] == 3
    engine.resume.set()
    assert [one["output"] for one in await asyncio.gather(*waiting)] == list(range(1, CALLERS))


async def test_cancelling_stops_the_engine(model, pause):
    engine = pause(Executor, "run")
    endless = await engine.start(model["count"].run_async(2**62))
    engine.resume.set()
    await asyncio.sleep(0.01)
    await cancel(endless)
    await workers_done()
    assert "terminate" in engine.failures[0]


async def test_a_call_cancelled_while_a_thread_has_the_state_never_starts(model, pause):
    engine = pause(Executor, "run")
    thread = await engine.start(asyncio.to_thread(model.run, ones()))
    waiting = asyncio.create_task(model.run_async(ones()))
    await asyncio.sleep(0.01)
    await cancel(waiting)
    engine.resume.set()
    await thread
    await workers_done()
    assert (engine.calls, model.state["total"]) == (1, 3)


@pytest.mark.parametrize("entry", [lambda model: model, lambda model: model.together("main", "double")])
async def test_a_call_cancelled_as_the_engine_ends_changes_nothing(model, pause, entry, caplog):
    engine, x = pause(Executor, "run", after=True), ones()
    await cancel(await engine.start(entry(model).run_async(x)))
    engine.resume.set()
    await workers_done()
    gc.collect(0)
    assert (model.state["total"], x.tolist(), caplog.text) == (0, [1, 1, 1], "")


async def test_a_call_cancelled_too_late_returns_and_the_task_still_ends(model, pause):
    commit, seen = pause(Cancellation, "commit", after=True), []

    async def for_ever():
        while True:
            seen.append(await model.run_async(ones()))

    task = await commit.start(for_ever())
    asyncio.get_running_loop().call_later(0.01, commit.resume.set)
    await cancel(task)
    assert (seen, model.state["total"], task.cancelling()) == ([{"output": 3}], 3, 1)


async def test_a_timeout_that_comes_too_late_cancels_nothing_after_it(model, pause):
    commit, timeout = pause(Cancellation, "commit", after=True), asyncio.timeout(None)

    async def two_calls():
        async with timeout:
            await model.run_async(ones())
        return await model.run_async(ones())

    task = await commit.start(two_calls())
    timeout.reschedule(0)
    await asyncio.sleep(0.01)
    commit.resume.set()
    assert (await task, timeout.expired()) == ({"output": 6}, True)


@pytest.mark.parametrize(("owner", "name", "counts"), [(Executor, "run", False), (np, "copyto", True)])
def test_an_interrupted_call_counts_whole_or_not_at_all(model, monkeypatch, owner, name, counts):
    def interrupt(*args):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, name, interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.run(x := ones())
    assert (x[0], model.run(ones())["output"]) == ((-1, 6) if counts else (1, 3))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
class TestWhatIsLeft:
    @pytest.fixture(autouse=True)
    def no_collector(self):
        gc.disable()
        yield
        gc.enable()

    async def test_calls_that_have_started_outlive_closing(self, model, path, pause):
        engine = pause(Executor, "run")
        calls = await engine.start(model.run_async(ones())), asyncio.create_task(model.run_async(ones()))
        await asyncio.sleep(0)
        model.close()
        with pytest.raises(UsageError, match="closed"):
            model.run(ones())
        engine.resume.set()
        assert [one["output"] for one in await asyncio.gather(*calls)] == [3, 6]
        await workers_done()
        assert held(path)["mappings"] == 0

    async def test_a_failed_call_does_not_keep_the_model(self, model, path, monkeypatch):
        monkeypatch.setattr(ort.InferenceSession, "run", lambda *args: 1 / 0)
        try:
            await model.run_async(ones())
        except ExecutionError:
            model.close()
        await workers_done()
        assert held(path)["mappings"] == 0

    @pytest.mark.parametrize(
        ("owner", "name", "after", "failure"),
        [
            (container.Asset, "read", True, ""),
            (executor.ort, "InferenceSession", False, "cancel"),
            (executor.ort, "InferenceSession", True, None),
            (model_module, "_executors", True, None),
            (Cancellation, "commit", True, None),
        ],
        ids=["verifying", "in the engine", "between parts", "at the end", "after the end"],
    )
    async def test_a_cancelled_load_stops_and_leaves_nothing(self, path, pause, owner, name, after, failure):
        before, step = held(path), pause(owner, name, after)
        await cancel(await step.start(Model.load(path, threads=2, verify=True)))
        step.resume.set()
        await workers_done()
        assert [failure in one.lower() for one in step.failures] == [True] * (failure is not None)
        assert step.calls == 1 + (name == "read")
        left = held(path)
        assert left["mappings"] == 0 and left["descriptors"] <= before["descriptors"]


async def test_a_cancelled_load_stops_hashing_a_bundle(program, tmp_path, pause):
    program.save_bundle(tmp_path / "bundle")
    hashing = pause(verification, "file_sha256")
    await cancel(await hashing.start(Model.load(tmp_path / "bundle")))
    hashing.resume.set()
    await workers_done()
    assert (hashing.calls, len(hashing.failures)) == (1, 1)
