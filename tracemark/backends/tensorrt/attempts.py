"""Runs `library.py` on one model, and collects what it says."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from tracemark.backends.tensorrt import build_worker


@dataclass(slots=True)
class Attempt:
    stage: str = "setup"
    """How far it came: "setup", "parse", "build" or "done"."""
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    nodes: list[tuple[str, str]] = field(default_factory=list)
    """The parser's own errors, each as a node's name, which may be empty, and a message."""
    signal: str = ""
    """The name of the signal that ended the process, if one did."""

    @property
    def succeeded(self) -> bool:
        return self.stage == "done"


def attempt(request: build_worker.Request, advance: Callable[[float], None]) -> Attempt:
    result, pipe = Attempt(), subprocess.PIPE
    command = [sys.executable, "-P", build_worker.__file__]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True) as process:
        assert process.stdin and process.stdout
        try:
            with suppress(BrokenPipeError), process.stdin:
                json.dump(asdict(request), process.stdin)
            for line in process.stdout:
                # A crash can cut the last line short.
                if line.endswith("]\n"):
                    _take(result, advance, *json.loads(line))
        except BaseException:
            process.kill()
            raise
    if process.returncode < 0:
        result.signal = signal.Signals(-process.returncode).name
    return result


def _take(result: Attempt, advance: Callable[[float], None], kind: str, value: object) -> None:
    match kind, value:
        case "stage", str(stage):
            result.stage = stage
        case "progress", float(share):
            advance(share)
        case "node", [str(name), str(message)]:
            result.nodes.append((name, message))
        case "errno", int(code):
            raise OSError(code, os.strerror(code))
        case _:
            (result.warnings if kind == "warning" else result.errors).append(str(value))
