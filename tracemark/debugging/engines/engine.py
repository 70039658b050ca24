"""Defines `Engine`, which takes an ONNX file and its inputs, and gives the outputs or raises a `Failure`."""

import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from enum import StrEnum
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from onnx import TensorProto, helper, save_model

from tracemark.debugging.engines import worker
from tracemark.errors import ExecutionError, UsageError
from tracemark.runtime.onnxruntime.executor import EngineOptions
from tracemark.support.arrays import Array, numpy_dtype
from tracemark.support.files import PathLike, reading

DRIVERS = Path(__file__).with_name("drivers")
ONNX_RUNTIME = "onnxruntime"

_PACKAGES = {
    ONNX_RUNTIME: "onnxruntime",
    "openvino": "openvino",
    "opencv": "opencv-python-headless",
    "tensorrt": "tensorrt-rtx cuda-bindings",
}
_ON_THE_CPU = (ONNX_RUNTIME, "openvino", "opencv")
"""The engines that run there unless they are given a device."""
_NAME = re.compile(r"(.+\.py|[^:]*)(?::(.*))?", re.DOTALL)
_DEFAULT_TIMEOUT = 600
_LEAST_SECONDS_TO_START = 120
_LOG_TAIL = 2000


class Stage(StrEnum):
    BUILD = "build"
    RUN = "run"


class Failure(ExecutionError):
    """An engine, or a user's test, failed on a model.

    `message` is its own account of the failure. `ending` says how its process ended, if it did. `aside` is what it
    happened to print last, before an end that it did not see coming.
    """

    def __init__(self, stage: Stage, message: str, ending: str = "", aside: str = "") -> None:
        self.stage, self.message, self.ending = stage, " ".join(message.split()), ending
        super().__init__(": ".join(filter(None, (ending, self.message, aside))))

    @staticmethod
    def of_process(stage: Stage, status: int, last_line: str) -> "Failure":
        if status >= 0:
            return Failure(stage, last_line, f"its process exited with status {status}")
        ending = f"its process was killed by {next((one.name for one in signal.Signals if one == -status), -status)}"
        return Failure(stage, last_line, ending) if -status == signal.SIGABRT else Failure(stage, "", ending, last_line)

    @staticmethod
    def of_silence(stage: Stage, timeout: float) -> "Failure":
        return Failure(stage, "", f"it gave no answer in {timeout:g} s")


class Engine:
    """An engine in a process that starts on first use, and again after it has died or has been killed for hanging.

    `name` is that of a driver or the path of a file like one, with any device after a colon. `python` is the
    interpreter of the process, and `options` are further arguments for the driver.
    """

    def __init__(
        self,
        name: PathLike,
        threads: int | None = None,
        timeout: float | None = None,
        python: str = sys.executable,
        **options: object,
    ) -> None:
        if not isinstance(name, str | os.PathLike) or not (found := _NAME.fullmatch(os.fspath(name))):
            raise UsageError(f"an engine is given by its name or the path of its driver, not {name!r}")
        self.name, self._kind, self.device = found[0], found[1], found[2] or ""
        self.driver = _driver(self._kind)
        self.threads, self.timeout = EngineOptions(threads, None).threads or 0, checked_timeout(timeout)
        self._is_on_cpu = self._kind in _ON_THE_CPU and not self.device
        self._python, self._options = python, options
        self._process: _Process | None = None
        self._version = ""
        self._has_reached: set[Stage] = set()
        """The stages that some model has got through, which shows that the engine is set up for them."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.close()

    @property
    def version(self) -> str:
        if not self._has_reached:
            self._started()
        return self._version

    def __str__(self) -> str:
        return f"{self.name} {self.version}".rstrip()

    def build(self, path: PathLike, inputs: Mapping[str, Array], outputs: Sequence[str]) -> None:
        """Have the engine load the file, and not run it."""
        self._call(path, inputs, outputs, Stage.BUILD)

    def run(self, path: PathLike, inputs: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        return dict(zip(outputs, self._call(path, inputs, outputs, Stage.RUN), strict=True))

    def _call(self, path: PathLike, inputs: Mapping[str, Array], outputs: Sequence[str], last: Stage) -> list[Array]:
        try:
            return self._request(path, inputs, outputs, last)
        except Failure as failure:
            if failure.stage not in self._has_reached:
                self._check_setup(failure.stage)
            raise

    def _request(self, path: PathLike, inputs: Mapping[str, Array], outputs: Sequence[str], last: Stage) -> list[Array]:
        process, runs = self._started(), last is Stage.RUN
        request = {"path": os.fspath(path), "inputs": list(inputs), "outputs": list(outputs), "runs": runs}
        settings = {"device": self.device, "threads": self.threads, "options": self._options}
        try:
            _, arrays = process.reply(
                Stage.BUILD, self.timeout, request | settings, list(map(as_bits, inputs.values()))
            )
            self._has_reached.add(Stage.BUILD)
            if runs:
                _, arrays = process.reply(Stage.RUN, self.timeout)
                self._has_reached.add(Stage.RUN)
        except BaseException as error:
            # After a fault in one kernel, a GPU fails every later call of the process in the same way.
            if not isinstance(error, Failure) or error.ending or (error.stage is Stage.RUN and not self._is_on_cpu):
                self.close()
            raise
        return [one.view(numpy_dtype("bfloat16")) if one.dtype == "V2" else one for one in arrays]

    def _started(self) -> "_Process":
        if self._process is None:
            self._process = _Process([self._python, "-P", worker.__file__, str(self.driver)])
            try:
                greeting, _ = self._process.reply(Stage.BUILD, max(self.timeout, _LEAST_SECONDS_TO_START))
            except Failure as failure:
                self.close()
                advice = f"; it needs pip install {_PACKAGES[self._kind]}" if self._kind in _PACKAGES else ""
                raise UsageError(f"the engine {self.name} cannot start ({failure}){advice}") from None
            self._version = greeting["version"]
        return self._process

    def _check_setup(self, stage: Stage) -> None:
        """Raise a `UsageError` if the simplest of models fails too. A missing device is then no fault of a graph."""
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 4)) for name in "xy")
        graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
        with tempfile.TemporaryDirectory(prefix="tracemark-") as folder:
            path = Path(folder, "relu.onnx")
            save_model(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)
            try:
                self._request(path, {"x": np.ones((1, 4), np.float32)}, ["y"], stage)
            except Failure as failure:
                raise UsageError(
                    f"the engine {self.name} cannot {failure.stage} even a model of one op on this machine: {failure}"
                ) from None


class _Process:
    def __init__(self, command: Sequence[str]) -> None:
        with ExitStack() as held:
            self._log = held.enter_context(tempfile.TemporaryFile("a+b"))
            pipe = subprocess.PIPE
            self._child = held.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log))
            self._held = held.pop_all()

    def reply(
        self, stage: Stage, timeout: float, request: dict[str, Any] | None = None, arrays: Sequence[Array] = ()
    ) -> tuple[dict[str, Any], list[Array]]:
        """Send the request, if there is one, and return the next reply. Raise a `Failure` for an error or for none."""
        assert self._child.stdin and self._child.stdout
        is_late = threading.Event()

        def give_up() -> None:
            is_late.set()
            self._child.kill()

        watchdog = threading.Timer(timeout, give_up)
        watchdog.start()
        try:
            if request:
                self._log.truncate(0)
                worker.send(self._child.stdin, request, arrays)
            message, results = worker.receive(self._child.stdout)
        except (EOFError, OSError):
            status = self._child.wait()
            if not is_late.is_set():
                raise Failure.of_process(stage, status, last_line(self._log)) from None
        finally:
            watchdog.cancel()
        if is_late.is_set():
            raise Failure.of_silence(stage, timeout)
        if "error" in message:
            raise Failure(stage, message["error"])
        return message, results

    def close(self) -> None:
        self._child.kill()
        # The rest of a request may still be in the pipe's buffer.
        with suppress(OSError):
            self._held.close()


def as_bits(array: Array) -> Array:
    """Return the array as a driver takes it."""
    return array.view("V2") if array.dtype.name == "bfloat16" else array


def checked_timeout(seconds: float | None) -> float:
    if seconds is None:
        return _DEFAULT_TIMEOUT
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise UsageError(f"the timeout is a positive number of seconds, not {seconds!r}")
    return min(seconds, threading.TIMEOUT_MAX)


def last_line(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL))
    return log.read().decode(errors="backslashreplace").strip().rpartition("\n")[2]


def _driver(kind: str) -> Path:
    if kind in _PACKAGES:
        return DRIVERS / f"{kind}.py"
    if not kind.endswith(".py"):
        raise UsageError(
            f"the engine {kind!r} is unknown; choose one of: {', '.join(_PACKAGES)}. A provider of ONNX Runtime is "
            f"named as in {ONNX_RUNTIME}:cuda, and a driver of your own by its .py file"
        )
    with reading(kind):
        return Path(kind).absolute()
