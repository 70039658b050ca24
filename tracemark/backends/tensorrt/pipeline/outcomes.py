"""What became of each component of a pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import indent
from typing import Literal

from tracemark.errors import ConversionError

_SHORTFALLS = {"failed": "failed", "missing": "had no ONNX input"}


@dataclass(frozen=True, slots=True)
class ComponentResult:
    name: str
    status: Literal["built", "unchanged", "failed", "missing"]
    onnx: str | None = None
    """The alternative that was chosen."""
    engine: str | None = None
    precision: str | None = None
    """The one that its graph was checked against, if any was stated."""
    precision_source: Literal["metadata", "file name", "default"] | None = None
    error: str | None = None


class PipelineError(ConversionError):
    """Some components have no engine. `components` has the results of all of them."""

    def __init__(self, folder: str, components: Sequence[ComponentResult]) -> None:
        groups = {words: [one for one in components if one.status == key] for key, words in _SHORTFALLS.items()}
        counts = (
            f"{len(group)}/{len(components)} {words} ({', '.join(one.name for one in group)})"
            for words, group in groups.items()
            if group
        )
        causes = (indent(f"{one.name}: {one.error}", "  ") for group in groups.values() for one in group)
        super().__init__("\n".join([f"{folder} is incomplete: {', '.join(counts)}", *causes]))
        self.components = tuple(components)
        self._folder = folder

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._folder, self.components)
