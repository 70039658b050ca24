"""The version that every stored format carries."""

from tracemark.errors import ArtifactError

VERSION_KEY = "format_version"
"""Where a JSON format has it."""


def check_version(name: str, found: object, newest: int, is_foreign: bool = False) -> None:
    """Comes before any other check, since a newer format may differ in all else."""
    if type(found) is not int or found < 1:
        raise ArtifactError(f"{name} is damaged: {found!r:.40} is not a format version")
    if found > newest:
        advice = "a later Tracemark may read it, so try to upgrade" if is_foreign else "upgrade Tracemark to open it"
        raise ArtifactError(f"{name} has format version {found}, and this Tracemark reads {newest}; {advice}")
