"""Runs many programs, and shrinks each distinct failure among them."""

import multiprocessing
import random
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

import hypothesis
from hypothesis.errors import NoSuchExample

from tests.differential.judge import Verdict, judge, prepare_process
from tests.differential.programs import Program, programs

DRAWS_A_ROUND = 1000
SHRINKING_STEPS = 50


@dataclass
class Failure:
    program: Program
    verdict: Verdict
    found_after: int

    def explains(self, program, verdict):
        """Whether another program fails in this way, and has all the kinds of statement that this one needs."""
        return verdict.fault == self.verdict.fault and self.program.templates <= program.templates

    def __str__(self):
        notes = [f"Program {self.found_after}: {self.verdict.fault}", *self.verdict.detail.splitlines()]
        return "".join(f"# {line}\n" for line in notes) + self.program.source


@dataclass
class Findings:
    counts: Counter = field(default_factory=Counter)
    failures: list[Failure] = field(default_factory=list)

    def __str__(self):
        counts = self.counts
        return (
            f"{counts['converted']} of {counts['programs']} programs converted; {counts['compared']} calls were "
            f"compared with eager and {counts['refused']} refused; {counts['failed']} programs failed, "
            f"in {len(self.failures)} ways"
        )


class Worker:
    """Judges programs in another process, so that a crash or a hang is a verdict."""

    def __init__(self):
        self._pool = None

    def judge(self, source):
        if self._pool is None:
            # Shrinking a crash takes many processes, which should not each import torch.
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload([judge.__module__, "tracemark.converter.converter", "torch._dynamo"])
            self._pool = ProcessPoolExecutor(1, context, prepare_process)
        try:
            return self._pool.submit(judge, source).result()
        except BrokenProcessPool:
            self.close()
            return Verdict(fault="the process dies or hangs")

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def search(count, seed, jobs=1, report=lambda news: None):
    """No two of the programs have the same kinds of statement. `report` gets each new failure, and a running tally."""
    findings, seen = Findings(), set()

    def job(number):
        generator = random.Random(f"{seed} {number}")
        with closing(Worker()) as worker:
            while len(seen) < count:
                failure = _Round(worker, findings, seen, count).run(generator)
                if failure:
                    findings.failures.append(failure)
                report(failure or findings)

    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(jobs) as threads:
        list(threads.map(job, range(jobs)))
    return findings


class _Enough(BaseException):
    """Stops Hypothesis, which would take an ordinary exception for a failure."""


class _Round:
    """Draws programs until one fails in a new way, and shrinks that."""

    def __init__(self, worker, findings, seen, count):
        self._worker, self._findings, self._seen, self._count = worker, findings, seen, count
        self._failure, self._last = None, frozenset()
        self._still_fails = {}

    def run(self, generator):
        settings = hypothesis.settings(max_examples=DRAWS_A_ROUND, database=None, deadline=None, derandomize=False)
        with suppress(NoSuchExample, _Enough):
            hypothesis.find(programs(), self._fails, settings=settings, random=generator)
        return self._failure

    def _fails(self, program):
        if self._failure is None:
            return self._fails_in_a_new_way(program)
        if program not in self._still_fails:
            if len(self._still_fails) > SHRINKING_STEPS:
                raise _Enough
            verdict = self._worker.judge(program.source)
            # Shrinking must not slip into a failure that is already known.
            self._still_fails[program] = verdict.fault == self._failure.verdict.fault and self._is_new(program, verdict)
            if self._still_fails[program] and len(program.source) <= len(self._failure.program.source):
                self._failure = replace(self._failure, program=program, verdict=verdict)
        return self._still_fails[program]

    def _is_new(self, program, verdict):
        return not any(known.explains(program, verdict) for known in self._findings.failures)

    def _fails_in_a_new_way(self, program):
        if len(self._seen) >= self._count:
            raise _Enough
        # Hypothesis follows each draw with several near copies, which are not worth converting.
        if program.templates in self._seen or len(program.templates & self._last) > len(program.templates) / 2:
            return False
        self._last = program.templates
        self._seen.add(program.templates)
        verdict = self._worker.judge(program.source)
        self._findings.counts.update(verdict.counts, programs=1, failed=int(bool(verdict.fault)))
        if not verdict.fault or not self._is_new(program, verdict):
            return False
        self._failure, self._still_fails[program] = Failure(program, verdict, len(self._seen)), True
        return True
