"""How much of each model the debugger traces to source, and how long its commands take to answer.

A command's time is the best of five whole processes, start-up included.
"""

import subprocess
import sys

from torch.utils._pytree import tree_leaves

import tracemark
from benchmarks.harness import THREADS, convert, print_header, seconds, workloads
from tracemark.debugging import profile, read_debug_infos
from tracemark.debugging.kernels.sessions import likely_setups, load_kernels
from tracemark.debugging.reading import read_artifact

TRIES = 5
LIMIT = 1.0


def coverage(path, inputs):
    """An ONNX file's kernels are those of a default session and of the runtime's."""
    artifact = read_artifact(path)
    kernels = [kernel for setup in likely_setups(artifact) for kernel in load_kernels(artifact, "main", setup)]
    resolved = sum(bool(kernel.operations) for kernel in kernels) / len(kernels)
    return f"{resolved:.2%} | {profile(path, inputs, runs=3, warmup=1, threads=THREADS).attributed:.2%}"


def answer_times(path):
    operations = read_debug_infos(path)[0].operations
    op = operations[len(operations) // 2]
    place = f"{op.source_locations[0].file_name}:{op.source_locations[0].line}"
    module = next(one.origins[0].module_path for one in operations[op.op_id :] if one.origins[0].module_path)
    commands = [["inspect", path], *(["explain", path, query] for query in (op.name, place, module))]
    return [min(seconds(run, command) for _ in range(TRIES)) for command in commands]


def run(arguments):
    subprocess.run([sys.executable, "-m", "tracemark.cli", *arguments], check=True, stdout=subprocess.DEVNULL)


def main():
    commands = "inspect, s", "explain a node, s", "a line, s", "a module, s"
    print_header("Model", "Format", "Kernels resolved", "Time attributed", *commands)
    slowest = 0.0
    for name, workload, folder in workloads(__doc__):
        program, inputs = convert(workload.export(tracemark.export)), tree_leaves(workload.inputs(*workload.timed))
        program.save_asset(folder / "model.tmk")
        program.save_onnx(folder / "model.onnx")
        for kind, path in (("asset", folder / "model.tmk"), ("ONNX", folder / "model.onnx")):
            times = answer_times(path)
            slowest = max(slowest, *times)
            cells = " | ".join(f"{time:.2f}" for time in times)
            print(f"| {name} | {kind} | {coverage(path, inputs)} | {cells} |", flush=True)
    if slowest >= LIMIT:
        sys.exit(f"the slowest answer took {slowest:.2f} s, and the limit is {LIMIT:.0f} s")


if __name__ == "__main__":
    main()
