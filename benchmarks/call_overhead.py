"""What the runtime adds to a bare InferenceSession.run of the same graph, with all its checks of the inputs.

The two take turns, and each figure is the median of many batches of calls.
"""

import statistics
import tempfile
import timeit
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from torch.export import Dim

from tracemark import Converter
from tracemark.formats.opening import open_artifact
from tracemark.runtime import Model
from tracemark.runtime.onnxruntime.executor import EngineOptions, start_session

ROUNDS, CALLS = 21, 500
NAMES = "x", "y", "z"


class Sum(torch.nn.Module):
    def forward(self, *tensors):
        return sum(tensors[1:], tensors[0].relu())


def microseconds(*calls):
    rounds = [[timeit.timeit(call, number=CALLS) for call in calls] for _ in range(ROUNDS)]
    return [statistics.median(times) / CALLS * 1e6 for times in zip(*rounds, strict=True)]


def measure(path, names):
    graph = open_artifact(path).parts["main"].graph()
    session, model = start_session(graph, EngineOptions(1, None)), Model.open(path, threads=1)
    # Far more shapes than the runtime remembers having checked.
    arrays = [np.ones((rows, columns), np.float32) for rows in range(1, 51) for columns in range(1, 51)]
    feeds = [dict.fromkeys(names, array) for array in arrays]
    for case, count, call in (
        ("by position", 1, lambda feed: model.run(*feed.values())),
        ("by name", 1, lambda feed: model.run(**feed)),
        ('through `model["main"]`', 1, lambda feed: model["main"].run(**feed)),
        ("alternating shapes", 2, lambda feed: model.run(**feed)),
        ("a new shape each call", len(feeds), lambda feed: model.run(**feed)),
    ):
        ours, bare = cycle(feeds[:count]), cycle(feeds[:count])
        yield case, *microseconds(lambda c=call, f=ours: c(next(f)), lambda f=bare: session.run(None, next(f)))


def main():
    print("| Inputs | Call | Runtime, µs | Bare session, µs | Added, µs |\n" + "|---" * 5 + "|")
    axes = {0: Dim("rows"), 1: Dim("columns")}
    with tempfile.TemporaryDirectory() as folder:
        for names in (NAMES[:1], NAMES):
            path, example = Path(folder, f"{len(names)}.tmk"), tuple(torch.ones(2, 3) for _ in names)
            converter = Converter().add_pytorch_module(
                Sum(), example, dynamic_shapes=[(axes,) * len(names)], input_names=names
            )
            converter.convert().save_asset(path)
            for case, ours, bare in measure(path, names):
                print(f"| {len(names)} | {case} | {ours:.1f} | {bare:.1f} | {ours - bare:.1f} |", flush=True)


if __name__ == "__main__":
    main()
