"""Keeps one driver in a process of its own, and builds and runs each ONNX file that it is sent.

It runs as a script, with the driver's path as its argument, and imports nothing from Tracemark.
"""

import json
import math
import os
import runpy
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import IO, Any

import numpy as np


def send(stream: IO[bytes], message: dict[str, Any], arrays: Iterable[Any] = ()) -> None:
    """Write a line of JSON, and then the bytes of the arrays."""
    dense = [np.asarray(array, order="C") for array in arrays]
    stream.write(json.dumps([message, [(array.dtype.str, array.shape) for array in dense]]).encode() + b"\n")
    for array in dense:
        stream.write(array.reshape(-1).view(np.uint8).data)
    stream.flush()


def receive(stream: IO[bytes]) -> tuple[dict[str, Any], list[Any]]:
    """Read what `send` wrote. Raise `EOFError` if the other process ended first."""
    if not (line := stream.readline()).endswith(b"\n"):
        raise EOFError
    message, types = json.loads(line)
    arrays = []
    for dtype, shape in types:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if len(data := stream.read(nbytes)) < nbytes:
            raise EOFError
        arrays.append(np.frombuffer(data, dtype).reshape(shape).copy())
    return message, arrays


def _answer(build: Callable[..., Any], request: dict[str, Any], arrays: list[Any], reply: Callable[..., None]) -> None:
    """Reply once when the model is built, and again with its outputs, if those are wanted."""
    inputs, outputs = dict(zip(request["inputs"], arrays, strict=True)), request["outputs"]
    run = build(request["path"], inputs, outputs, request["device"], request["threads"], **request["options"])
    reply({})
    if request["runs"]:
        results = [np.asarray(one) for one in run()]
        if len(results) != len(outputs) or any(one.dtype.hasobject for one in results):
            raise RuntimeError(f"it did not return an array for each of {len(outputs)} outputs")
        reply({}, results)


def _main() -> None:
    # An engine may print, and must not disturb the replies.
    reply = partial(send, os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)
    try:
        driver = runpy.run_path(sys.argv[1])
    except Exception as error:
        reply({"error": f"{type(error).__name__}: {error}"})
        return
    if not callable(build := driver.get("build")):
        reply({"error": "it has no function named build"})
        return
    reply({"version": str(driver.get("VERSION", ""))})
    while True:
        try:
            request, arrays = receive(sys.stdin.buffer)
        except EOFError:
            return
        try:
            _answer(build, request, arrays, reply)
        except Exception as error:  # Each engine has errors of its own.
            reply({"error": str(error).strip() or type(error).__name__})


if __name__ == "__main__":
    _main()
