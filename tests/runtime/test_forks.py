"""A model in the child of a fork, where the threads that served it are gone."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers.interruptions import in_child
from tracemark import Converter
from tracemark.runtime import Model
from tracemark.runtime.onnxruntime import executor

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")

X = np.ones((64, 256), np.float32)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(256, 256), nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.layer(x) * self.calls


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    module, path = Counting(), tmp_path_factory.mktemp("forks") / "m.tmk"
    Converter().add_pytorch_module(module, (torch.from_numpy(X),)).convert().save_asset(path)
    return path, module.layer(torch.from_numpy(X)).detach().numpy()


def ends_in_child(work):
    def in_time():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        work()

    return in_child(in_time) == 0


def assert_call(number, outputs, saved):
    np.testing.assert_allclose(outputs["output"], saved[1] * number, atol=1e-4)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_child_can_run_close_and_drop_a_model(saved, threads):
    held = [Model.open(saved[0], threads=threads) for _ in range(3)]
    assert_call(1, asyncio.run(held[0].run_async(X)), saved)
    time.sleep(0.1)  # Its threads go to sleep.

    def work():
        assert_call(2, held[0].run(X), saved)
        assert_call(3, asyncio.run(held[0].run_async(X)), saved)
        assert ends_in_child(lambda: assert_call(4, held[0].run(X), saved))
        held[1].close()
        held.clear()
        gc.collect(0)

    assert ends_in_child(work)
    assert_call(2, held[0].run(X), saved)


def test_a_model_of_one_thread_is_not_loaded_again(saved, monkeypatch):
    model = Model.open(saved[0], threads=1)
    monkeypatch.setattr(executor.ort, "InferenceSession", None)
    assert ends_in_child(lambda: assert_call(1, model.run(X), saved))


def test_a_fork_in_the_middle_of_another_threads_call(saved, monkeypatch):
    model, run, local = Model.open(saved[0], threads=1), executor.Executor._run, threading.local()
    inside, forked = threading.Event(), threading.Event()

    def paused(*arguments):
        if threading.current_thread() is caller:
            local.model = Model.open(saved[0], threads=2)
            inside.set()
            forked.wait()
        return run(*arguments)

    monkeypatch.setattr(executor.Executor, "_run", paused)
    (caller := threading.Thread(target=model.run, args=[X])).start()
    inside.wait()
    try:
        assert ends_in_child(lambda: assert_call(1, model.run(X), saved))
    finally:
        forked.set()
        caller.join()
    assert model.state["calls"] == 1


@pytest.mark.parametrize("first", ["tracemark", "onnxruntime"])
def test_a_childs_interpreter_exits(saved, first, monkeypatch):
    script = f"""
import os, signal, time, {first}
from tracemark.runtime import Model
model = Model.open({str(saved[0])!r}, threads=2)
time.sleep(0.1)
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(20)
print("the child's output")
raise SystemExit(7)
"""
    if first == "tracemark":
        monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    else:
        # The telemetry stays off, but Tracemark takes it to be on.
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
        script = script.replace("from tracemark", "del os.environ['ORT_DISABLE_TELEMETRY']\nfrom tracemark")
    done = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)
    assert (done.returncode, done.stdout) == (7, "the child's output\n")
