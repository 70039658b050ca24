"""How far and how fast `tracemark reduce` cuts down a model of 1,000 ops, with each kind of fault planted in it.

A time is that of the whole command, start-up included. The script in each folder must then show the fault.
"""

import json
import shlex
import subprocess
import sys
import time

import numpy as np

from benchmarks.harness import THREADS, print_header, scratch_folders
from tests.helpers import faulty_engine, long_models
from tests.helpers.planting import saved

LAYERS = 200
MOST_OPS, MOST_SECONDS = 5, 60
OWN_TEST = (
    "import sys, numpy, onnxruntime; onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))"
)
FAULTS = {
    "nan": (long_models.root_of_negatives, []),
    "failed-run": (long_models.beyond_the_last_row, []),
    "crash": (long_models.root_of_negatives, ["--engine", f"{faulty_engine.__file__}:crash,Sqrt"]),
    "mismatch": (long_models.negative_indices, ["--fault", "mismatch", "--engine", "opencv"]),
    "fusion": (long_models.cancelled_sum, ["--fault", "mismatch", "--engine", "openvino"]),
    "failed-build": (long_models.summed_rows, ["--fault", "build", "--engine", "tensorrt"]),
    "own-test": (long_models.beyond_the_last_row, ["--test", shlex.join([sys.executable, "-c", OWN_TEST])]),
}


def measure(name, folder):
    (fault, options), inputs = FAULTS[name], long_models.chain_inputs()
    saved(folder / "model.onnx", long_models.Chain(LAYERS, fault), *inputs)
    np.savez(folder / "x.npz", *inputs)
    command = ["reduce", "model.onnx", "--inputs", "x.npz", "-o", "bug", "--json", "--threads", str(THREADS), *options]
    start = time.perf_counter()
    result = json.loads(subprocess.check_output([sys.executable, "-m", "tracemark.cli", *command], cwd=folder))
    seconds = time.perf_counter() - start
    if not subprocess.run([sys.executable, folder / "bug/reproduce.py"], capture_output=True).returncode:
        sys.exit(f"the script for {name} does not show the fault")
    return result, seconds


def main():
    print_header("Fault", "Ops", "Ops left", "Real tensors", "Time, s")
    missed = []
    for name, folder in scratch_folders(__doc__, FAULTS):
        result, seconds = measure(name, folder)
        left, real = len(result["operations"]), len(result["real_inputs"] + result["real_weights"])
        print(f"| {name} | {result['original_ops']:,} | {left} | {real} | {seconds:.1f} |", flush=True)
        missed += [name] * (left > MOST_OPS or seconds >= MOST_SECONDS)
    sys.exit(f"Over {MOST_OPS} ops or {MOST_SECONDS} s: {', '.join(missed)}" if missed else None)


if __name__ == "__main__":
    main()
