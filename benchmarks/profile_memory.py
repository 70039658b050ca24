"""The peak of live activations that `profile` gives, beside the memory that the same call is measured to take.

The middle columns are read from the counters of ONNX Runtime's arena, which its profiler records after each kernel.
They add one cause of a gap at a time: tensors alone, then the dead buffers that a session keeps for later tensors,
then the working space inside kernels. The last two are the private memory that a loaded `Model` adds to the process,
on Linux. The benchmark fails if the peak differs from the arena's count of tensors.
"""

import sys

import numpy as np
from torch.utils._pytree import tree_leaves

import tracemark
from benchmarks.harness import THREADS, convert, print_header, resident_bytes, start_memory_peak, workloads
from tests.helpers.arena import arena_use
from tracemark.debugging import profile
from tracemark.runtime import Model

PROMPT = 512
CALLS = 4


def cases(name, workload):
    """Each is a title, a program and its inputs. The decoder also reads a prompt into caches that are its state."""
    program = workload.export(tracemark.export)
    yield name, convert(program), tree_leaves(workload.inputs(*workload.timed))
    if name == "smollm2":
        *prompt, past = workload.inputs(1, PROMPT, 0)
        pairs = {f"past_{index}": f"output_{index + 1}" for index in range(len(past))}
        converter = tracemark.Converter().add_exported_program(program, state_pairs=pairs)
        yield f"{name}, a prompt of {PROMPT} into its state", converter.convert(), prompt


def added_to_the_process(path, inputs):
    """After the first call and after the last. The arena gives nothing back, so each is also the peak so far."""
    with Model.open(path, threads=THREADS) as model:
        start_memory_peak()
        before, added = resident_bytes("RssAnon"), []
        for _ in range(CALLS):
            model.reset()
            model.run(*inputs)
            added.append(resident_bytes("RssAnon") - before)
    return added[0], added[-1]


def main():
    arena = "Arena: tensors", "with kept buffers", "with working space"
    print_header("Model, in MB", "`profile`", "State", *arena, "Process: first call", f"{CALLS} calls")
    wrong = []
    for name, workload, folder in workloads(__doc__):
        for title, program, tensors in cases(name, workload):
            path, inputs = folder / "model.tmk", list(map(np.asarray, tensors))
            program.save_asset(path)
            memory = profile(path, inputs, runs=1, warmup=0, threads=THREADS).memory
            alone, usual = (arena_use(path, inputs, keeps_buffers=keeps, threads=THREADS) for keeps in (False, True))
            figures = memory.peak.nbytes, memory.state_bytes, alone.peak, usual.peak, usual.highest
            cells = (f"{count / 1e6:.1f}" for count in (*figures, *added_to_the_process(path, inputs)))
            print(f"| {title} | {' | '.join(cells)} |", flush=True)
            wrong += [f"{title}: {memory.peak.nbytes:,} and not {alone.peak:,}"] * (memory.peak.nbytes != alone.peak)
    if wrong:
        sys.exit(f"the peak differs from the arena's for {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
