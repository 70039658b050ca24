"""Runs every test that is marked `gpu`, and ends with a summary to paste into a bug report. See `make test-gpu`."""

import platform
import re
import shutil
import subprocess
import sys
from collections import Counter
from importlib.metadata import distributions

import pytest

from tracemark import ExecutionError
from tracemark.runtime.gpu.cuda import open_context
from tracemark.version import VERSION

_PACKAGES = re.compile(r"torch|numpy|onnx|onnxruntime.*|tensorrt([-_]rtx)?|cuda.bindings|cupy.*|jax|nvidia.cudnn.cu\d+")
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
    found = {f"{one.name} {one.version}" for one in distributions() if _PACKAGES.fullmatch(one.name or "")}
    yield f"Packages: tracemark {VERSION}, {', '.join(sorted(found))}"


def main(arguments):
    try:
        open_context(0)
    except ExecutionError as error:
        has_passed, results = False, [f"No test ran, because there is no GPU: {error}."]
    else:
        options, outcomes = ["-q", "-m", "gpu", "--tb=short", "--continue-on-collection-errors"], Outcomes()
        has_passed = pytest.main([*options, *arguments], [outcomes]) == pytest.ExitCode.OK and bool(outcomes.passed)
        results = outcomes.lines()
    print("", "Tracemark's GPU report", *machine(), *results, sep="\n")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
