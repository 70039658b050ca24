"""Runs a user's own test on a graph."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from tracemark.debugging.cutting.graph import Graph
from tracemark.debugging.engines.engine import Failure, Stage, checked_timeout, last_line
from tracemark.debugging.reducing.graph_files import INPUTS, MODEL, write_graph, write_one_op
from tracemark.errors import UsageError
from tracemark.support.files import PathLike, path_text, writing


@dataclass(frozen=True, slots=True)
class Command:
    words: tuple[str, ...]
    timeout: float

    @staticmethod
    def parse(given: str | Sequence[PathLike], timeout: float | None) -> "Command":
        """Take a list of words, or a line to split as a shell would. No shell is run, so nothing is expanded."""
        try:
            words = shlex.split(given) if isinstance(given, str) else given
        except ValueError as error:
            raise UsageError(f"the test {given!r} cannot be split into words: {str(error).lower()}") from error
        if not isinstance(words, Sequence) or not words:
            raise UsageError(f"a test is a command, as a string or a list of words, not {given!r}")
        return Command(tuple(map(path_text, words)), checked_timeout(timeout))

    def __str__(self) -> str:
        return shlex.join(self.words)

    @property
    def local_files(self) -> list[str]:
        """The words that name a file from the working directory."""
        return [word for word in self.words if not os.path.isabs(word) and os.path.isfile(word)]

    def run(self, graph: Graph, scratch: Path) -> None:
        """Run the test in the working directory, and raise a `Failure` with the last line of its errors if it fails."""
        self._run(partial(write_graph, graph), scratch)

    def run_on_one_op(self, kind: str, graph: Graph, scratch: Path) -> None:
        """Run the test on a model that shares only its versions of ONNX with `graph`."""
        self._run(partial(write_one_op, kind, graph.part.header), scratch)

    def _run(self, write: Callable[[Path], None], scratch: Path) -> None:
        with writing(scratch), tempfile.TemporaryDirectory(dir=scratch) as name:
            write(folder := Path(name))
            with (folder / "errors").open("x+b") as errors:
                if status := self._status([*self.words, folder / MODEL, folder / INPUTS], errors):
                    raise Failure.of_process(Stage.RUN, status, last_line(errors).replace(name + os.sep, ""))

    def _status(self, words: Sequence[PathLike], errors: IO[bytes]) -> int:
        quiet = subprocess.DEVNULL
        try:
            return subprocess.run(words, stdin=quiet, stdout=quiet, stderr=errors, timeout=self.timeout).returncode
        except subprocess.TimeoutExpired:
            raise Failure.of_silence(Stage.RUN, self.timeout) from None
        except OSError as error:
            raise UsageError(f"the test {self.words[0]!r} cannot be started: {error.strerror}") from error
