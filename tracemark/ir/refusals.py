"""Collects what cannot be converted, so that one error can list it all."""

import linecache
import os
import sys
from collections.abc import Iterable, Iterator

from tracemark.errors import ConversionError
from tracemark.formats.locations import Origin, Refusal, SourceLocation


class Unsupported(Exception):
    """Raised by a lowering or a rule, with a clause that says why its op cannot be converted and what to do."""


def summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def refusal_error(refusals: Iterable[Refusal]) -> ConversionError:
    distinct = tuple(dict.fromkeys(refusals))
    groups: dict[tuple[str, str], list[Origin]] = {}
    for refusal in distinct:
        groups.setdefault((refusal.origin.torch_op, refusal.reason), []).append(refusal.origin)
    lines = [f"{len(groups)} kind{'s' * (len(groups) > 1)} of op cannot be converted:"]
    for (torch_op, reason), origins in groups.items():
        lines += ["", f"{torch_op}: {reason}", *_places(origins)]
    error = ConversionError("\n".join(lines))
    error.refusals = distinct
    return error


def _places(origins: Iterable[Origin]) -> Iterator[str]:
    modules: dict[SourceLocation | str, dict[str, None]] = {}
    for origin in origins:
        place = origin.source_location or f"FX node {origin.fx_node}"
        modules.setdefault(place, {})[origin.module_path or origin.module_class or "the root module"] = None
    for place, (first, *others) in modules.items():
        yield f"  {place} in {first}" + (f" and {len(others)} more" if others else "")
        if isinstance(place, SourceLocation) and (text := _source_text(place)):
            yield f"    {text}"


def _source_text(location: SourceLocation) -> str:
    """The name is relative to an import root, so look for it among the loaded modules and then on the path."""
    for module in list(sys.modules.values()):
        path = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        if isinstance(path, str) and path.replace(os.sep, "/").endswith(f"/{location.file_name}"):
            return linecache.getline(path, location.line).strip()
    return linecache.getline(location.file_name, location.line).strip()
