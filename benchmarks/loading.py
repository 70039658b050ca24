"""What loading costs an app: the longest that its event loop is kept from running, and memory. Linux only.

Each way of loading gets a new process without torch. A task asks to wake every millisecond and notes how late it is.
Memory is what the load and the calls added. Mapped pages are shared between processes, and private ones are not.
The cost of verifying is the time of a load over that of one with `verify=False`. The two take turns, each gets its
least time, and the file is in the system's cache.
"""

import asyncio
import multiprocessing
import statistics
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import onnxruntime as ort

from tracemark.runtime import Model

CALLS = 9
LOADS = 7
TICK = 0.001
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def memory():
    """Private and mapped, in MiB."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return [int(status[field].split()[0]) / 1024 for field in ("RssAnon", "RssFile")]


async def load_asset(path, threads, arrays, low_memory=False):
    return partial((await Model.load(path, threads=threads, low_memory=low_memory)).run, *arrays)


async def load_decoder(path, threads, tokens, low_memory):
    model = await Model.load(path, threads=threads, low_memory=low_memory)
    return lambda: model.new_session().run([[5] * tokens], [[1] * tokens])


async def load_onnx(path, threads, arrays):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = await asyncio.to_thread(ort.InferenceSession, path, options, ["CPUExecutionProvider"])
    return partial(session.run, None, dict(zip([one.name for one in session.get_inputs()], arrays, strict=True)))


async def watch(loading):
    """Its result, and the longest stall in seconds."""
    task, longest = asyncio.create_task(loading), 0.0
    while not task.done():
        asleep = time.perf_counter()
        await asyncio.sleep(TICK)
        longest = max(longest, time.perf_counter() - asleep - TICK)
    return task.result(), longest


def measure(load, *arguments):
    before = memory()
    run, stall = asyncio.run(watch(load(*arguments)))
    call = statistics.median(timeit.repeat(run, number=1, repeat=CALLS))
    return stall * 1000, *(now - then for now, then in zip(memory(), before, strict=True)), call * 1000


def load_seconds(path, threads, verify):
    start = time.perf_counter()
    with Model.open(path, threads=threads, verify=verify):
        return time.perf_counter() - start


def in_new_process(job, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(job, *arguments).result()


def cost_of_verifying(path, threads):
    turns = [[in_new_process(load_seconds, path, threads, verify) for verify in (None, False)] for _ in range(LOADS)]
    verified, unverified = map(min, zip(*turns, strict=True))
    return f"{verified * 1000:.0f} | {unverified * 1000:.0f} | {verified / unverified:.2f}"


def print_row(name, way, figures):
    print(f"| {name} | {way} | {' | '.join(f'{one:.0f}' for one in figures)} |", flush=True)


def print_int8_rows(threads):
    """With `low_memory`, a call of a few tokens multiplies by the codes where they lie, and a long one expands them."""
    from tracemark.huggingface import from_pretrained

    with tempfile.TemporaryDirectory() as folder:
        from_pretrained(DECODER).convert(precision="int8", check=False).save_asset(path := Path(folder, "int8.tmk"))
        for tokens, low_memory in product((1, 64), (False, True)):
            figures = in_new_process(measure, load_decoder, path, threads, tokens, low_memory)
            print_row(f"smollm2, int8, call of {tokens}", f"an asset{', `low_memory`' * low_memory}", figures)


def main():
    # These import torch, which the new processes must not.
    from torch.utils._pytree import tree_leaves

    from benchmarks.harness import THREADS, convert, save_with_peer, workloads

    costs = []
    print("| Model | Loaded as | Longest stall, ms | Private, MiB | Mapped, MiB | Call, ms |\n" + "|---" * 6 + "|")
    for name, workload, folder in workloads(__doc__, default=["distilgpt2", "resnet50"]):
        program, asset, int8, peer = workload.export(), folder / "ours.tmk", folder / "int8.tmk", folder / "peer.onnx"
        convert(program).save_asset(asset)
        convert(program, "int8").save_asset(int8)
        save_with_peer(program, peer)
        arrays = [tensor.numpy() for tensor in tree_leaves(workload.inputs(*workload.timed))]
        for label, way, load, path in (
            (name, "an asset", load_asset, asset),
            (name, "an asset, `low_memory`", partial(load_asset, low_memory=True), asset),
            (name, "the peer's ONNX", load_onnx, peer),
            (f"{name}, int8", "an asset", load_asset, int8),
            (f"{name}, int8", "an asset, `low_memory`", partial(load_asset, low_memory=True), int8),
        ):
            print_row(label, way, in_new_process(measure, load, path, THREADS, arrays))
        costs.append(f"| {name} | {cost_of_verifying(asset, THREADS)} |")
    print_int8_rows(THREADS)
    print("\n| Model | Load, ms | With `verify=False`, ms | Ratio |\n" + "|---" * 4 + "|", *costs, sep="\n")


if __name__ == "__main__":
    main()
