"""The longest that loading a model keeps an event loop from running, beside a session made from the peer's file.

A task asks to wake every millisecond and notes how late it is. Each figure is the worst of five loads.
"""

import asyncio
import gc
import time

from benchmarks.harness import THREADS, convert, onnx_session, save_with_peer, workloads
from tracemark.runtime import Model

LOADS = 5
TICK = 0.001


async def watch(loading):
    """The seconds that a load took, and the longest stall during it."""
    start, longest = time.perf_counter(), 0.0
    task = asyncio.ensure_future(loading)
    while not task.done():
        asleep = time.perf_counter()
        await asyncio.sleep(TICK)
        longest = max(longest, time.perf_counter() - asleep - TICK)
    task.result()
    return time.perf_counter() - start, longest


def measure(load):
    totals, stalls = zip(*(asyncio.run(watch(load())) for _ in range(LOADS)), strict=True)
    return f"{max(totals) * 1000:.0f} | {max(stalls) * 1000:.0f}"


def main():
    print("| Model | Load, ms | Longest stall, ms | Peer's load, ms | Peer's stall, ms |\n" + "|---" * 5 + "|")
    for name, workload, folder in workloads(__doc__):
        program, asset, peer = workload.export(), folder / "ours.tmk", folder / "peer.onnx"
        convert(program).save_asset(asset)
        save_with_peer(program, peer)
        # An app has no torch, whose millions of objects would make each collection a stall of its own.
        gc.freeze()
        ours = measure(lambda asset=asset: Model.load(asset, threads=THREADS))
        print(f"| {name} | {ours} | {measure(lambda peer=peer: asyncio.to_thread(onnx_session, peer))} |", flush=True)
        gc.unfreeze()


if __name__ == "__main__":
    main()
