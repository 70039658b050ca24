"""Collects what cannot be converted, so that one error can list it all."""

import linecache
import os
import sys
from collections import Counter
from dataclasses import dataclass

from tracemark.errors import ConversionError
from tracemark.formats.locations import Origin, SourceLocation

_MOST_PLACES_SHOWN = 5


class Unsupported(Exception):
    """Raised while lowering a node, with a clause that says why it cannot be converted and, if known, what to do."""


@dataclass(frozen=True, slots=True)
class Refusal:
    origin: Origin
    reason: str


def refusal_error(refusals: list[Refusal]) -> ConversionError:
    groups: dict[tuple[str, str], list[Origin]] = {}
    for refusal in refusals:
        groups.setdefault((refusal.origin.torch_op, refusal.reason), []).append(refusal.origin)
    lines = [f"{len(groups)} kind{'s' * (len(groups) > 1)} of op cannot be converted:"]
    for (torch_op, reason), origins in groups.items():
        lines += ["", f"{torch_op}: {reason}"]
        places = Counter(origin.source_location or origin.fx_node for origin in origins)
        first = {origin.source_location or origin.fx_node: origin for origin in reversed(origins)}
        for place, times in list(places.items())[:_MOST_PLACES_SHOWN]:
            module = first[place].module_path or first[place].module_class or "the root module"
            lines.append(f"  {place} in {module}" + (f" ({times} times)" if times > 1 else ""))
            if isinstance(place, SourceLocation) and (text := _source_text(place)):
                lines.append(f"    {text}")
        if len(places) > _MOST_PLACES_SHOWN:
            lines.append(f"  and {len(places) - _MOST_PLACES_SHOWN} more places")
    return ConversionError("\n".join(lines))


def _source_text(location: SourceLocation) -> str:
    for root in ("", *sys.path):
        if text := linecache.getline(os.path.join(root, location.file_name), location.line).strip():
            return text
    return ""
