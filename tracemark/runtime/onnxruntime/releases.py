"""Compares the installed release of ONNX Runtime with the one that an artifact or a feature needs."""

import onnxruntime as ort

from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact


def is_before(release: str) -> bool:
    return _release(ort.__version__) < _release(release)


def check_release(artifact: Artifact) -> None:
    needed = artifact.oldest_onnxruntime
    if needed and is_before(needed):
        package = ort.package_name or "onnxruntime"
        raise ArtifactError(
            f"{artifact.path} needs ONNX Runtime {needed} or later, and {ort.__version__} is installed; "
            f'upgrade it with: pip install "{package}>={needed}"'
        )


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))
