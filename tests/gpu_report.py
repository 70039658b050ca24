"""Runs every test that is marked `gpu`, and ends with a summary to paste into a bug report. See `make test-gpu`."""

import platform
import shutil
import subprocess
import sys
from collections import Counter
from importlib.metadata import distributions

import pytest

from tests.helpers import gpu
from tracemark.version import VERSION

_PACKAGES = "torch", "numpy", "onnx", "onnxruntime", "tensorrt", "cuda-bindings", "cupy", "jax"
_MOST_FAILURES_SHOWN = 20
_LONGEST_CAUSE = 200


class Outcomes:
    """A plugin for pytest. A test counts once, and as failed if any of its setup, call and teardown did."""

    def __init__(self):
        self.passed, self.failed, self.skipped = set(), {}, {}

    def pytest_collectreport(self, report):
        if report.failed:
            self.failed[report.nodeid] = _cause(report)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.passed.discard(report.nodeid)
            self.failed.setdefault(report.nodeid, _cause(report))
        elif report.skipped:
            reason = report.wasxfail if hasattr(report, "wasxfail") else report.longrepr[2]
            self.skipped[report.nodeid] = reason.removeprefix("Skipped: ")
        elif report.when == "call":
            self.passed.add(report.nodeid)

    def lines(self):
        yield f"Tests: {len(self.passed)} passed, {len(self.failed)} failed, {len(self.skipped)} skipped"
        for name, cause in list(self.failed.items())[:_MOST_FAILURES_SHOWN]:
            yield f"Failed: {name}: {cause}"
        for reason, count in Counter(self.skipped.values()).most_common():
            yield f"Skipped {count}: {reason}"
        if not self.passed and not self.failed:
            yield "No test ran, so this shows nothing."


def _cause(report):
    crash = getattr(report.longrepr, "reprcrash", None)
    text = crash.message if crash else report.longreprtext.splitlines()[-1]
    return " ".join(text.split())[:_LONGEST_CAUSE]


def machine():
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,compute_cap,memory.total,driver_version", "--format=csv,noheader"]
        for line in subprocess.run(query, capture_output=True, text=True).stdout.splitlines():
            yield f"GPU, compute capability, memory, driver: {line}"
    yield f"System: {platform.platform()}, Python {platform.python_version()}"
    found = {f"{one.name} {one.version}" for one in distributions() if _is_listed(one.name)}
    yield f"Packages: tracemark {VERSION}, {', '.join(sorted(found))}"


def _is_listed(name):
    """Whether this is one of the packages, or a build of one, as onnxruntime-gpu is."""
    return any(f"{name}-".lower().replace("_", "-").startswith(f"{one}-") for one in _PACKAGES)


def main(arguments):
    outcomes, status = Outcomes(), 1
    if not gpu.NO_GPU:
        status = pytest.main(
            ["-q", "-m", "gpu", "--tb=short", "--continue-on-collection-errors", *arguments], [outcomes]
        )
    results = [f"No test ran, because {gpu.NO_GPU}."] if gpu.NO_GPU else outcomes.lines()
    print("", "Tracemark's GPU report", *machine(), *results, sep="\n")
    return 0 if status == 0 and outcomes.passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
