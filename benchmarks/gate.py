"""How often the gate's check of time fails an artifact against itself, and how often it finds a real slowdown.

The slower artifact is the same model with some more work after it, on a line of its own.
Each trial runs on a quiet machine, and again beside one process for each core that works in bursts of random length.
"""

import multiprocessing
import random
import time
from contextlib import contextmanager
from statistics import median

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.harness import THREADS, print_header, seconds, workloads
from tracemark import Converter
from tracemark.debugging import diff

TRIALS = 6
SIZES = {"minilm": (1, 32)}
"""Small inputs, whose times are the noisiest."""
EXTRA_WIDTH = 4096


class Slower(torch.nn.Module):
    def __init__(self, model, width):
        super().__init__()
        self.model, self.up, self.down = model, torch.nn.Linear(width, EXTRA_WIDTH), torch.nn.Linear(EXTRA_WIDTH, width)

    def forward(self, *inputs):
        return self.down(self.up(self.model(*inputs)).relu())


def work_in_bursts():
    while True:
        end = time.perf_counter() + random.expovariate(1 / 0.02)
        while time.perf_counter() < end:
            pass
        time.sleep(random.expovariate(1 / 0.02))


@contextmanager
def neighbours(count):
    processes = [multiprocessing.get_context("fork").Process(target=work_in_bursts, daemon=True) for _ in range(count)]
    for process in processes:
        process.start()
    try:
        yield
    finally:
        for process in processes:
            process.terminate()


def trials(old, new, inputs):
    checks = []

    def trial():
        checks.extend(diff(old, new, inputs=inputs, fail_on=["time"]).checks)

    taken = median(seconds(trial) for _ in range(TRIALS))
    changes, failed = [one.change for one in checks], [one for one in checks if not one.passed]
    named = sum("self.down(self.up(" in one.culprits[0].text for one in failed)
    return f"{len(failed)} of {TRIALS} | {named} | {min(changes):+.0%} to {max(changes):+.0%} | {taken:.1f}"


def main():
    print_header("Model", "New artifact", "Machine", "Failed", "With the line first", "Change in time", "Gate, s")
    for name, workload, folder in workloads(__doc__, default=tuple(SIZES)):
        inputs = workload.inputs(*SIZES.get(name, workload.timed))
        width = tree_leaves(workload.module(*inputs))[0].shape[-1]
        for title, module in {"itself": workload.module, "slower": Slower(workload.module, width)}.items():
            Converter().add_pytorch_module(module.eval(), inputs).convert(check=False).save_asset(folder / title)
        for machine, count in (("quiet", 0), ("busy", THREADS)):
            with neighbours(count):
                for title in ("itself", "slower"):
                    row = trials(folder / "itself", folder / title, list(map(np.asarray, tree_leaves(inputs))))
                    print(f"| {name} | {title} | {machine} | {row} |", flush=True)


if __name__ == "__main__":
    main()
