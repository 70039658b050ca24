"""Orders tagged ops into few runs of one tag."""

from bisect import bisect_left
from collections import Counter

from tracemark.ir import Op
from tracemark.passes.partitioning.flow import Flow
from tracemark.passes.partitioning.tags import Tag, Tags


def schedule(flow: Flow, tags: Tags) -> list[tuple[Tag, list[Op]]]:
    """Runs that depend only on earlier ones. With two tags, no order has fewer."""
    tags = dict.fromkeys(flow.placed, Tag()) | tags
    sources = flow.sources_among(tags)
    runs = _as_late_as_possible(sources, tags)
    latest = {op: index for index, (_, ops) in enumerate(runs) for op in ops}
    indices: dict[Tag, list[int]] = {}
    for index, (tag, ops) in enumerate(runs):
        indices.setdefault(tag, []).append(index)
        ops.clear()
    # Work on the graph's inputs alone waits until it is needed, and other work stays near what it reads.
    chosen: dict[Op, int] = {}
    for op, before in sources.items():
        possible = indices[tags[op]]
        chosen[op] = possible[bisect_left(possible, max((chosen[one] for one in before), default=latest[op]))]
        runs[chosen[op]][1].append(op)
    return [(tag, ops) for tag, ops in runs if ops]


def _as_late_as_possible(sources: dict[Op, set[Op]], tags: Tags) -> list[tuple[Tag, list[Op]]]:
    """From the end, take a tag that can be finished, or else the one with the most switches before it."""
    urgency: dict[Op, tuple[int, int]] = {}
    for position, (op, before) in enumerate(sources.items()):
        urgency[op] = max((urgency[one][0] + (tags[one] != tags[op]) for one in before), default=0), position
    readers = Counter(one for before in sources.values() for one in before)
    foreign_readers = Counter(tags[one] for op, before in sources.items() for one in before if tags[one] != tags[op])
    ready: dict[Tag, list[Op]] = {}
    for op in sources:
        if not readers[op]:
            ready.setdefault(tags[op], []).append(op)
    runs = []
    while ready:
        tag = max(ready, key=lambda one: (not foreign_readers[one], max(urgency[op] for op in ready[one])))
        for op in ready[tag]:  # which grows along the way
            for source in sources[op]:
                readers[source] -= 1
                foreign_readers[tags[source]] -= tags[source] != tag
                if not readers[source]:
                    ready.setdefault(tags[source], []).append(source)
        runs.append((tag, ready.pop(tag)))
    return runs[::-1]
