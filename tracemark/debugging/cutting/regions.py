"""Records the regions of a branch or a loop as graphs of their own, so that a search can go on inside them."""

from collections.abc import Iterator

import numpy as np

from tracemark.debugging.cutting.bench import Bench
from tracemark.debugging.cutting.graph import Op, Value, array_of, value_of
from tracemark.debugging.cutting.recording import Recording

MOST_TRIPS = 100


def recorded_regions(bench: Bench, recording: Recording, only_what_ran: bool) -> Iterator[Recording]:
    """Yield the branch that each `If` takes, and each trip of each `Loop`.

    Without `only_what_ran`, yield each region once, whether it runs or not.
    """
    for op in (op for op in recording.graph.ops if op.regions):
        operands = [recording.value(name) if name else None for name in op.node.input]
        if not all(map(recording.value, op.reads)):
            continue
        if op.node.op_type == "If":
            taken = "then_branch" if _item(operands[0], True) else "else_branch"
            for name in [taken] if only_what_ran else op.regions:
                yield bench.record(recording.graph.region(op.regions[name], (), recording.values))
        elif op.node.op_type == "Loop":
            yield from _trips(bench, recording, op, operands, only_what_ran)


def _trips(
    bench: Bench, recording: Recording, loop: Op, operands: list[Value | None], only_what_ran: bool
) -> Iterator[Recording]:
    body, (count, again, *carried) = loop.regions["body"], operands
    state = [again or value_of(np.array(True)), *carried]
    for trip in range(min(_item(count, MOST_TRIPS), MOST_TRIPS) if only_what_ran else 1):
        arguments = [value for value in state if value]
        if len(arguments) < len(state) or (only_what_ran and not _item(state[0], True)):
            return
        graph = recording.graph.region(body, [value_of(np.array(trip, np.int64)), *arguments], recording.values)
        yield (run := bench.record(graph))
        # The body may return one of its arguments, or a tensor from outside.
        given = dict(zip([one.name for one in body.input[1:]], arguments, strict=True))
        names = [one.name for one in body.output[: len(state)]]
        state = [run.value(name) or given.get(name) or recording.value(name) for name in names]


def _item(value: Value | None, default: int) -> int:
    return int(array_of(value).item()) if value else default
