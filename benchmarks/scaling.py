"""Processor time and peak memory of a conversion for each FX node, as programs of several shapes grow.

A conversion goes from an ExportedProgram to a file, in a forked process, so that none inherits another's free memory.
Each shape takes about half a minute, so only some run unless others are named. Linux only.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.harness import convert, resident_bytes, start_memory_peak
from tests.helpers.large_programs import STEPS, exported_step, grow

SIZES = (2_000, 20_000, 100_000)
USUAL_SHAPES = ("transformer", "writes-through-views", "fan-out", "equal-subexpressions")
SAVES = ("save_onnx", "save_asset")


def in_child(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def costs(name, size):
    """For each node: the seconds of the conversion with each of the saves, then the bytes that the peak added."""
    program = exported_step(STEPS[name]())
    with tempfile.TemporaryDirectory() as folder:
        for save in SAVES:  # pays for imports and caches
            getattr(convert(program), save)(Path(folder, "warm"))
        program = grow(program, size)
        before, start = start_memory_peak(), time.process_time()
        converted = convert(program)
        converting = time.process_time() - start
        seconds = []
        for save in SAVES:
            start = time.process_time()
            getattr(converted, save)(Path(folder, save))
            seconds.append(converting + time.process_time() - start)
    return [cost / len(program.graph.nodes) for cost in (*seconds, resident_bytes("VmHWM") - before)]


def series(values, scale, digits):
    growth = max(later / earlier for index, earlier in enumerate(values) for later in values[index + 1 :])
    return f"{', '.join(f'{value * scale:.{digits}f}' for value in values)} | {growth:.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"any of: {', '.join(STEPS)}")
    names = parser.parse_args().shapes or USUAL_SHAPES
    if unknown := set(names) - set(STEPS):
        parser.error(f"unknown shape {min(unknown)}")
    torch.set_num_threads(1)
    exported_step(STEPS["fan-out"]())  # so that the children need not import the tracer
    print(f"At {', '.join(f'{size:,}' for size in SIZES)} nodes. Growth is the most from any size to a larger one.\n")
    print("| Shape | To ONNX, µs a node | Growth | To an asset | Growth | Peak memory, kB a node | Growth |")
    print("|---" * 7 + "|")
    for name in names:
        onnx, asset, memory = zip(*(in_child(costs, name, size) for size in SIZES), strict=True)
        print(f"| {name} | {series(onnx, 1e6, 0)} | {series(asset, 1e6, 0)} | {series(memory, 1e-3, 1)} |", flush=True)


if __name__ == "__main__":
    main()
