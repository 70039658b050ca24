"""Defines a pass, and runs passes while verifying and timing each."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tracemark.errors import IRError
from tracemark.ir import Module, Rewriter, Rules
from tracemark.ir.refusals import refusal_error
from tracemark.ir.verifier import verify
from tracemark.support.stopwatch import step


@dataclass(frozen=True, slots=True)
class Pass:
    """A named transformation of a module. `run` makes its changes through the rewriter that it is given."""

    name: str
    run: Callable[[Module, Rewriter], None]

    @staticmethod
    def of_rules(name: str, rules: Rules) -> "Pass":
        """Make a pass that applies the rules to every graph until none matches."""

        def run(module: Module, rewriter: Rewriter) -> None:
            for graph in module.graphs():
                rewriter.apply(rules, graph)

        return Pass(name, run)


@dataclass
class PassManager:
    observer: Callable[[str, Module], None] | None = None
    """A function that is called after each pass, with the pass's name and the module."""
    timings: list[tuple[str, float]] = field(default_factory=list)
    """Seconds for each pass run so far, its verification included."""

    def run(self, module: Module, passes: Iterable[Pass]) -> None:
        for one in passes:
            start, rewriter = time.perf_counter(), Rewriter(one.name)
            try:
                with step(one.name):
                    one.run(module, rewriter)
                    if rewriter.refusals:
                        raise refusal_error(rewriter.refusals, module.sources)
                    if rewriter.changed:
                        verify(module)
            except IRError as error:
                raise IRError(f"the pass {one.name} made malformed IR, which is a bug in Tracemark: {error}") from error
            self.record(one.name, module, start)

    def record(self, name: str, module: Module, start: float) -> None:
        """Note a step that began at `start` on the `perf_counter` clock."""
        self.timings.append((name, time.perf_counter() - start))
        if self.observer:
            self.observer(name, module)
