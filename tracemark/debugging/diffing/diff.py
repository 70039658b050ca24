"""Finds what changed between two artifacts."""

import hashlib
from collections.abc import Iterator, Sequence

from tracemark.debugging.dataflow import initial_value, recorded_dataflow, route_dataflow
from tracemark.debugging.diffing.blaming import Lineage
from tracemark.debugging.diffing.changes import Change, Difference
from tracemark.debugging.diffing.gate import Gate
from tracemark.debugging.diffing.graphs import GraphDiff, weight_change
from tracemark.debugging.diffing.interfaces import Renaming, interface_changes, item_changes
from tracemark.debugging.diffing.verdicts import RUNNING_CHECKS, FailOn, chosen_limits
from tracemark.debugging.feeding import Inputs
from tracemark.debugging.reading import path_list, read_artifact
from tracemark.debugging.sources import Sources
from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.artifact import Artifact
from tracemark.runtime.onnxruntime.executor import EngineOptions
from tracemark.signatures.signature import Route
from tracemark.support.files import PathLike

_ENGINE_NOTE = "an engine keeps no graph, so ops are compared only by kind and place, and weights only as whole plans"


def diff(
    old: PathLike,
    new: PathLike,
    *,
    symbols: Sequence[PathLike] = (),
    source_roots: Sequence[PathLike] = (),
    inputs: Inputs | None = None,
    fail_on: FailOn | None = None,
    entrypoint: str | None = None,
    threads: int | None = None,
) -> Difference:
    """Find the inputs, outputs, ops, shapes, dtypes and weights that differ between the artifacts at two paths.

    The numbering of nodes, and a line that only moved, do not count. `symbols` has the symbol file of each artifact
    that is stripped, in any order. `source_roots` are more folders to search for source files.

    With `inputs` or `fail_on` it is also a gate, whose outcome is in the result's `failed` and `checks`. `fail_on`
    chooses among the checks `"signature"`, `"outputs"`, `"size"` and `"time"`, and by default has them all. As a dict
    it also gives their limits, as in `{"signature": None, "time": 0.25}`. The checks of outputs and time run the
    `entrypoint` of both artifacts on `inputs`, which are as for `compare`. An op uses one thread unless `threads` says
    otherwise, because on a busy machine the time of several says little.
    """
    limits = chosen_limits(fail_on, inputs is not None)
    options = EngineOptions(1 if threads is None else threads, None)
    if limits.keys().isdisjoint(RUNNING_CHECKS) and any(one is not None for one in (inputs, entrypoint, threads)):
        raise UsageError("inputs, an entry point and threads are only for the checks of outputs and of time")
    before, after = read_both((old, new), symbols)
    sources = Sources(before.table, source_roots), Sources(after.table, source_roots)
    plans = _plans(before), _plans(after)
    signature = list(item_changes("", _entry_points(before), _entry_points(after)))
    changes, lineages = [*signature, *_state_changes(before, after), *item_changes("", *plans)], {}
    for ours, theirs in _route_pairs(before, after):
        name, renaming = theirs.signature.name, Renaming(ours.signature, theirs.signature)
        read = recorded_dataflow if any(plans) else route_dataflow
        graphs = GraphDiff(name, read(before, ours), read(after, theirs), sources, renaming)
        outer, inner = list(interface_changes(ours, theirs, renaming)), list(graphs.changes())
        signature += outer
        changes += [*outer, *item_changes(name, _parts(before, ours), _parts(after, theirs)), *inner]
        lineages[name] = Lineage(graphs, inner, theirs.signature)
    gate = Gate(before, after, sources[1], signature, lineages, () if inputs is None else inputs, entrypoint, options)
    checks = tuple(gate.check(name, limit) for name, limit in limits.items())
    notes = [_ENGINE_NOTE] if any(plans) else []
    return Difference(before.path, after.path, tuple(changes), (*notes, *_caveats(changes, *sources)), checks)


def read_both(paths: Sequence[PathLike], symbols: Sequence[PathLike]) -> list[Artifact]:
    artifacts = [read_artifact(path) for path in paths]
    for file in path_list(symbols, "symbols"):
        refusals = []
        for side, path in enumerate(paths):
            try:
                artifacts[side] = read_artifact(path, file)
            except ArtifactError as error:
                refusals.append(str(error))
        if len(refusals) == len(paths):
            raise ArtifactError("\n".join(dict.fromkeys(refusals)))
    return artifacts


def _route_pairs(old: Artifact, new: Artifact) -> list[tuple[Route, Route]]:
    if len(old.routes) == len(new.routes) == 1:
        return [(old.routes[0], new.routes[0])]
    return [(ours, one) for ours in old.routes for one in new.routes if ours.signature.name == one.signature.name]


def _parts(artifact: Artifact, route: Route) -> dict[str, str]:
    """Describe the route's parts by the names that they had before any stripping."""
    names = [artifact.table.hidden.get(step.part, step.part) for step in route.steps]
    return {"parts": ", ".join(names)} if len(names) > 1 else {}


def _plans(artifact: Artifact) -> dict[str, str]:
    plans = {name: part.engine.plan() for name, part in artifact.parts.items() if part.engine}
    return {f"plan of {name}": f"SHA-256 {hashlib.sha256(plan).hexdigest()[:12]}" for name, plan in plans.items()}


def _entry_points(artifact: Artifact) -> dict[str, str]:
    return {f"entry point {route.signature.name}": "" for route in artifact.routes}


def _state_changes(old: Artifact, new: Artifact) -> Iterator[Change]:
    olds, news = ({state.spec.name: initial_value(state) for state in one.states} for one in (old, new))
    for name in olds | news:
        yield from weight_change("", olds.get(name), news.get(name), None, None)


def _caveats(changes: Sequence[Change], old: Sources, new: Sources) -> Iterator[str]:
    """Yield a warning for each file that the text of the difference would quote, but cannot in full."""
    shown = (("new", new, one.new) if one.new else ("old", old, one.old) for one in changes)
    places = ((side, sources, site.source_location) for side, sources, site in shown if site)
    files = {(side, at.file_name): sources for side, sources, at in places if at}
    for (side, name), sources in files.items():
        if caveat := sources[name].caveat:
            yield f"{name} ({side}): {caveat}"
