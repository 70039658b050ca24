"""Looks up a name that ONNX Runtime made up."""

from collections.abc import Sequence
from dataclasses import replace

from tracemark.debugging.explaining.explanation import Match, Role
from tracemark.debugging.kernels.matching import RENUMBERED, Kernel
from tracemark.debugging.kernels.sessions import likely_setups, load_kernels
from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact


def kernel_matches(artifact: Artifact, part: str, name: str) -> list[Match]:
    """Return each meaning of a kernel's name. It may have several, as sessions number their kernels differently."""
    meanings: dict[Match, list[str]] = {}
    for setup in likely_setups(artifact):
        try:
            kernels = _named(load_kernels(artifact, part, setup), name)
        except ArtifactError:
            # The query may be the very error that loading gives.
            continue
        for kernel in (kernel for kernel in kernels if kernel.operations):
            role: Role = "inserted kernel" if kernel.is_inserted else "kernel"
            doubt = f"one of {len(kernels)} that the name may mean, " if len(kernels) > 1 else ""
            match = Match(role, kernel.name, part, kernel.operations, kernel.folded, kernel.kind, doubt)
            meanings.setdefault(match, []).append(setup.description)
    return [replace(match, note=f"{match.note}in {' and in '.join(setups)}") for match, setups in meanings.items()]


def _named(kernels: Sequence[Kernel], name: str) -> list[Kernel]:
    found = [one for one in kernels if one.name == name] or [one for one in kernels if name in one.outputs]
    if any(one.kind == RENUMBERED and one.name == name for one in found):
        return [replace(one, name=name) for one in kernels if one.kind == RENUMBERED]
    return found
