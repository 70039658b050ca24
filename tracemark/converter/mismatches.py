"""Says in one error all that keeps a checkpoint from fitting a model."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from heapq import nlargest
from itertools import islice

from tracemark.ir import TensorType

_MOST_MATCHED = 500
_SHORTLIST = 8


@dataclass
class Mismatches:
    missing: dict[str, TensorType] = field(default_factory=dict)
    unexpected: list[str] = field(default_factory=list)
    mistyped: dict[str, tuple[TensorType, TensorType]] = field(default_factory=dict)
    """The checkpoint's type and the model's."""
    untied: dict[tuple[str, str], None] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.mistyped or self.untied)

    def describe(self, source: str) -> str:
        near = _near_matches(self.missing, self.unexpected)
        sections = {
            "missing": [
                f"{name}: {type}" + (f"; nearest is {near[name]}" if name in near else "")
                for name, type in self.missing.items()
            ],
            "unexpected": self.unexpected,
            "of the wrong shape or kind": [
                f"{key}: {found}, where the model has {wanted}" for key, (found, wanted) in self.mistyped.items()
            ],
            "tied in the model, but different": [f"{first} and {second}" for first, second in self.untied],
        }
        lines = [f"{source} do not fit the model"]
        for title, items in sections.items():
            lines += ["", f"{len(items)} {title}:", *(f"  {item}" for item in items)] if items else []
        if advice := self._advice(near):
            lines += ["", advice]
        return "\n".join(lines)

    def _advice(self, near: Mapping[str, str]) -> str:
        for (old, new), count in Counter(_prefixes(key, name) for name, key in near.items()).most_common(1):
            if count > max(1, len(near) // 2):
                return f"rename_prefix({old!r}, {new!r}), or --rename {old}={new}, would match most of them"
        if self.unexpected and not self.missing:
            return "leave out what the model does not need with keys= or drop(), or with --key or --drop"
        return ""


def _near_matches(names: Iterable[str], keys: list[str]) -> dict[str, str]:
    """Comparing letters is slow, so shared words draw up a shortlist first."""
    words = {key: _words(key) for key in keys}
    near = {}
    for name in islice(names, _MOST_MATCHED):
        ours = _words(name)
        overlap = {key: len(ours & theirs) / len(ours | theirs) for key, theirs in words.items()}
        shortlist = nlargest(_SHORTLIST, overlap, key=overlap.__getitem__)
        prefixed = [key for key in shortlist if key.endswith(f".{name}") or name.endswith(f".{key}")]
        if matches := prefixed or get_close_matches(name, shortlist, n=1):
            near[name] = matches[0]
    return near


def _words(key: str) -> set[str]:
    return set(re.split(r"[._]", key))


def _prefixes(key: str, name: str) -> tuple[str, str]:
    """What is left of each without the components that both end in."""
    old, new = key.split("."), name.split(".")
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    return ".".join(old), ".".join(new)
