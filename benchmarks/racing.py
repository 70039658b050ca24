"""Times several ways of running one model against each other."""

import statistics
import time
from functools import partial

import numpy as np

from benchmarks.harness import onnx_session, seconds

ROUNDS = 9


def race(runners):
    """The runners take turns, so that they meet the same machine, and each gets its median."""
    times = {name: [] for name in runners}
    for _ in range(ROUNDS):
        for name, run in runners.items():
            time.sleep(0.1)  # lets the last runner's threads stop spinning
            run()
            times[name] += [seconds(run) for _ in range(3)]
    return {name: statistics.median(measured) for name, measured in times.items()}


def assert_close(got, want):
    for actual, expected in zip(got, want, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=5e-4 * max(1, np.abs(want[0]).max()))


def session_runner(session, arrays):
    return partial(session.run, None, dict(zip([one.name for one in session.get_inputs()], arrays, strict=True)))


def onnx_runner(path, arrays):
    return session_runner(onnx_session(path), arrays)
