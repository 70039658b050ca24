"""Peak memory and time of `compare` and `run --check-finite` on a long prompt, beside one plain eager run.

Each job runs in a process of its own, on Linux. Its memory is the most that it adds to the process after the model
is loaded, leaving out the artifact's mapped pages, which the system can drop. "All results" is what keeping every
op's result would take.
"""

import ctypes
import multiprocessing
import threading
import time

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import tracemark
from benchmarks.harness import THREADS, convert, print_header, resident_bytes, workloads
from tracemark.debugging import check_finite, compare
from tracemark.debugging.probing.probe import open_probe

LONG_PROMPT = (1, 1024, 0)
SAMPLE_SECONDS = 0.005


def private_mebibytes():
    return resident_bytes("RssAnon") / 2**20


def measure(name, job):
    samples, done = [private_mebibytes()], threading.Event()

    def sample():
        while not done.wait(SAMPLE_SECONDS):
            samples.append(private_mebibytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    start, cpu_start = time.perf_counter(), time.process_time()
    try:
        outcome = job()
    finally:
        done.set()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    print(f"| {name} | {max(samples) - samples[0]:.0f} | {seconds:.1f} | {cpu_seconds:.1f} | {outcome} |", flush=True)


def report(name, workload, folder):
    program, asset = workload.export(tracemark.export), folder / "model.tmk"
    convert(program).save_asset(asset)
    inputs = workload.inputs(*(LONG_PROMPT if name == "smollm2" else workload.timed))
    arrays = [np.asarray(leaf) for leaf in tree_leaves(inputs)]

    @torch.no_grad()
    def eager():
        return f"{len(tree_leaves(workload.module(*inputs)))} outputs"

    def all_results():
        executions = open_probe(asset, arrays, None, None, THREADS).executions()
        return f"all results: {sum(one.array.nbytes for step in executions for one in step.results) >> 20} MiB"

    jobs = {
        "eager": eager,
        "op by op": all_results,
        "check-finite": lambda: check_finite(asset, arrays, threads=THREADS),
        "compare": lambda: str(compare(program, asset, arrays, threads=THREADS)).splitlines()[0],
    }
    for job, work in jobs.items():
        child = multiprocessing.get_context("fork").Process(target=in_child, args=(f"{name} | {job}", work))
        child.start()
        child.join()


def in_child(name, job):
    torch.set_num_threads(THREADS)
    # Otherwise the job would reuse, uncounted, what the export has freed.
    ctypes.CDLL(None).malloc_trim(0)
    measure(name, job)


def main():
    print_header("Model", "Job", "Added memory, MiB", "Time, s", "CPU time, s", "Outcome")
    for name, workload, folder in workloads(__doc__, default=("smollm2",)):
        # A process that has started OpenMP's threads cannot fork.
        torch.set_num_threads(1)
        report(name, workload, folder)


if __name__ == "__main__":
    main()
