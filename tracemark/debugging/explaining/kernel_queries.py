"""Looks up a name that ONNX Runtime made up."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tracemark.debugging.explaining.explanation import Match, Role
from tracemark.debugging.kernels.matching import RENUMBERED, Kernel
from tracemark.debugging.kernels.sessions import Setup, likely_setups, load_kernels
from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact


def kernel_matches(artifact: Artifact, part: str, name: str) -> list[Match]:
    """Return each meaning of a kernel's name. It may have several, as sessions number their kernels differently."""
    meanings: dict[Match, list[str]] = {}
    for setup, named in kernels_by_name(artifact, part):
        kernels = named.get(name, [])
        for kernel in (kernel for kernel in kernels if kernel.operations):
            role: Role = "inserted kernel" if kernel.is_inserted else "kernel"
            doubt = f"one of {len(kernels)} that the name may mean, " if len(kernels) > 1 else ""
            match = Match(role, kernel.name, part, kernel.operations, kernel.folded, kernel.kind, doubt)
            meanings.setdefault(match, []).append(setup.description)
    return [replace(match, note=f"{match.note}in {' and in '.join(setups)}") for match, setups in meanings.items()]


def kernels_by_name(artifact: Artifact, part: str) -> Iterator[tuple[Setup, dict[str, list[Kernel]]]]:
    """Yield each likely session that starts, with its kernels under their own names and those of their results."""
    for setup in likely_setups(artifact):
        try:
            kernels = load_kernels(artifact, part, setup)
        except ArtifactError:
            # The query may be the very error that loading gives.
            continue
        yield setup, _by_name(kernels)


def _by_name(kernels: Sequence[Kernel]) -> dict[str, list[Kernel]]:
    own, by_result = defaultdict(list), defaultdict(list)
    for kernel in kernels:
        own[kernel.name].append(kernel)
        for name in kernel.outputs:
            by_result[name].append(kernel)
    renumbered = [kernel for kernel in kernels if kernel.kind == RENUMBERED]
    return by_result | own | {one.name: [replace(other, name=one.name) for other in renumbered] for one in renumbered}
