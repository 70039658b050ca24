"""Jobs that count what the runtime holds. Each runs in a new process, whose heap has no freed memory to hide in."""

import asyncio
import gc
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from tracemark.runtime import Model


def in_new_process(job, *args):
    command = [sys.executable, "-m", __spec__.name, job.__name__, json.dumps(args, default=str)]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


def held(path):
    """Sizes are in MiB."""
    regions = re.split(r"\n(?=[0-9a-f]+-[0-9a-f]+ )", Path("/proc/self/smaps").read_text())
    own = [region for region in regions if str(path) in region]

    def total(field, among):
        return sum(int(re.search(rf"\n{field}: +(\d+)", region)[1]) for region in among) / 1024

    return {
        "private": total("Anonymous", regions),
        "resident in mappings": total("Rss", own),
        "mappings": len(own),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }


def growth(before, path):
    return {name: value - before[name] for name, value in held(path).items()}


def ones(entry):
    return [np.ones(spec.shape, spec.dtype) for spec in entry.inputs]


def load_and_run(path, options, names=None):
    before, model = held(path), Model.open(path, threads=2, **options)
    for name in names or model.entrypoint_names:
        model[name].run(*ones(model[name]))
    return growth(before, path)


def soak(path, loads, runs):
    """The collector is off, so nothing may wait for it."""

    async def load_and_cancel(count):
        for index in range(count):
            loading = asyncio.create_task(Model.load(path, threads=2))
            await asyncio.sleep(index % 10 / 2000)
            if not loading.cancel():
                loading.result().close()
            await asyncio.wait([loading])

    async def run_on_workers(model, count):
        for _ in range(count):
            await model.new_session().run_async(np.ones(3, np.float32))

    def work(loads, runs):
        for _ in range(loads):
            with Model.open(path, threads=2) as model:
                model.run(np.ones(3, np.float32))
        asyncio.run(load_and_cancel(loads // 10))
        with Model.open(path, threads=2) as model:
            for index in range(runs):
                model.run(np.ones(1 + index % 2000, np.float32))
            asyncio.run(run_on_workers(model, runs // 100))

    gc.disable()
    work(loads // 10, runs // 10)
    before = held(path)
    work(loads, runs)
    return growth(before, path)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
