"""Chooses the providers that an artifact runs on, and reports the ops that they leave to the CPU.

ONNX Runtime gives each node to the first provider that has a kernel for it, and the rest to the CPU without a word.
Each of those copies its tensors from the device and back in every call.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnxruntime as ort

from tracemark.debuginfo.node_names import Names
from tracemark.errors import warn
from tracemark.formats.artifact import Artifact
from tracemark.formats.providers import CPU, CUDA, provider_named
from tracemark.runtime.onnxruntime.executor import Provider

_ARITHMETIC_ON_SIZES = (
    "Shape Size Cast Identity Reshape Squeeze Unsqueeze Expand Concat Slice Gather Add Sub Mul Div Mod Neg Abs Min Max "
    "Equal Less LessOrEqual Greater GreaterOrEqual Not And Or Where If"
)
_LIGHT = frozenset(_ARITHMETIC_ON_SIZES.split())
"""The operators that ONNX Runtime keeps on the CPU on purpose when they compute sizes. Any other counts as heavy."""
_MOST_PLACES = 3


class Node(NamedTuple):
    name: str
    kind: str


def with_full_names(providers: Sequence[Provider] | None) -> Sequence[Provider] | None:
    """Replace each short name, such as "cuda", with ONNX Runtime's. All else is left for the executor to judge."""

    def full(name: str) -> str:
        return provider_named(name, ort.get_all_providers()) or name

    if not isinstance(providers, list | tuple):
        return providers
    return [(full(one[0]), one[1]) if isinstance(one, tuple) else full(one) for one in providers]


def own_providers(artifact: Artifact) -> list[Provider]:
    """Return the providers for an artifact whose user has named none."""
    if artifact.provider == CUDA:
        # By default the provider rounds the factors of a float32 product to 10 bits.
        return [(CUDA, {"use_tf32": "0"})]
    return [artifact.provider or CPU]


def record_placement(settings: ort.SessionOptions) -> None:
    """Have a session that starts with these settings remember which provider got each node."""
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")


def nodes_on_cpu(session: ort.InferenceSession) -> list[Node]:
    """Return the nodes that went to the CPU, in a session that has recorded its placement."""
    groups = (group for group in session.get_provider_graph_assignment_info() if group.ep_name == CPU)
    return [Node(node.name, node.op_type) for group in groups for node in group.get_nodes()]


def warn_of_heavy_ops(artifact: Artifact, provider: str, sessions: Mapping[str, ort.InferenceSession]) -> None:
    """Give one warning for the sessions of all the parts, with the kinds and source lines of heavy ops on the CPU."""
    places: defaultdict[str, list[str]] = defaultdict(list)
    for part, session in sessions.items():
        heavy = [node for node in nodes_on_cpu(session) if node.kind not in _LIGHT]
        for node, place in _located(artifact, part, heavy):
            places[node.kind].append(place)
    if not places:
        return
    lines = [f"{artifact.path} has ops that {provider} cannot run, so each call moves their tensors to the CPU:"]
    lines += [f"  {len(found)} {kind}{_listed(found)}" for kind, found in sorted(places.items())]
    if provider == CUDA and artifact.provider != CUDA:
        lines += ['It was not compiled for this provider. Save it as an asset with provider="cuda" (--provider cuda).']
    warn("\n".join(lines))


def _located(artifact: Artifact, part: str, nodes: Sequence[Node]) -> Iterator[tuple[Node, str]]:
    """Yield each node with its source line, or with "" if it has no record. A fused node keeps the name of one."""
    records = artifact.table.records if nodes else ()
    named = {op.name: op for record in records if record.identifier == part for op in record.operations}
    names = Names(named)
    for node in nodes:
        stem = names.stem(node.name)
        origin = named[stem].origins[-1] if stem and named[stem].origins else None
        yield node, str(origin.source_location or origin) if origin else ""


def _listed(places: Sequence[str]) -> str:
    distinct = list(filter(None, dict.fromkeys(places)))
    more = f" and {len(distinct) - _MOST_PLACES} more" if len(distinct) > _MOST_PLACES else ""
    return f" at {', '.join(distinct[:_MOST_PLACES])}{more}" if distinct else ""
