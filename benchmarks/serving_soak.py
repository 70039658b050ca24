"""100,000 requests to `tracemark serve` from 32 clients, while its artifact is replaced again and again.

The model looks words up in a table of 16 MB, and each version has its own scale. So an answer shows both whose request
it is for and which version gave it. One request in 500 has a word that makes the model fail, and must fail alone.
"""

import asyncio
import json
import os
import random
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.harness import print_header
from benchmarks.load import connected, started
from tests.serving.models import Lookup, converted, request

REQUESTS, CLIENTS, RELOAD_EVERY, REPORT_EVERY = 100_000, 32, 2_500, 10_000
WORDS, SCALES = 2**20, (1, 2)


async def soak(port, process, folder):
    waiting, seen = iter(range(REQUESTS)), Counter()
    serving = SCALES[0]

    async def client():
        nonlocal serving
        async with connected(port) as post:
            for number in waiting:
                words = [random.randrange(1, WORDS) for _ in range(number % 3)]
                words.append(WORDS if number % 500 == 499 else number + 1)
                body = json.dumps(request([words]) | {"id": str(number)}).encode()
                status, reply = await post("/v2/models/m/infer", body)
                if WORDS in words:
                    assert (status, f"(request {number})".encode() in reply) == (500, True), reply
                    seen["failed"] += 1
                else:
                    scale = scale_of(json.loads(reply), number, words)
                    seen["answered"] += 1
                    if scale == wanted() != serving:
                        serving, seen["reloads"] = scale, seen["reloads"] + 1
                after(seen["answered"] + seen["failed"])

    def wanted():
        return SCALES[seen["replaced"] % 2]

    def after(done):
        if done % RELOAD_EVERY == 0 and serving == wanted():
            seen["replaced"] += 1
            os.replace(shutil.copy(folder / f"{wanted()}.tmk", folder / "next"), folder / "m.tmk")
        if done % REPORT_EVERY == 0:
            resident = int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024
            print(f"| {seen['answered']:,} | {seen['failed']} | {seen['reloads']} | {resident:.0f} |", flush=True)

    print_header("Answered", "Failed as they should", "Reloads", "Resident, MB")
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    assert seen["answered"] + seen["failed"] == REQUESTS


def scale_of(reply, number, words):
    """Of the version that answered, having checked that the whole answer is this request's."""
    vectors = reply["outputs"][0]["data"]
    scale = vectors[0] / words[0]
    assert (reply["id"], scale in SCALES) == (str(number), True)
    assert vectors == [word * scale for word in words for _ in range(4)]
    return scale


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for scale in SCALES:
            converted(Lookup(scale, 4, WORDS)).save_asset(folder / f"{scale}.tmk")
        path = shutil.copy(folder / f"{SCALES[0]}.tmk", folder / "m.tmk")
        with started("tracemark.cli", "serve", path, "--port", 0, "--threads", 1) as (port, process):
            asyncio.run(soak(port, process, folder))


if __name__ == "__main__":
    main()
