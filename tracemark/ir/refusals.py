"""Collects refusals, the ops that cannot be converted and the reasons, so that one error can list them all."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from tracemark.debuginfo.locations import Refusal, SourceLocation
from tracemark.debuginfo.source_files import SourceFile
from tracemark.errors import ConversionError

OBSERVER_IS_ON = (
    "it runs a fake quantiser whose observer is on, so every call would change the scales. Calibrate the model, then "
    "call model.apply(disable_observer), from torch.ao.quantization or, for PT2E, from torchao.quantization.pt2e"
)


class Unsupported(Exception):
    """Raised by a lowering or a rule, with a clause that says why its op cannot be converted and what to do."""


def error_summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def with_source_lines(refusals: Iterable[Refusal], sources: Mapping[str, SourceFile]) -> list[Refusal]:
    """Give each refusal its line from the text that was exported. A file's name alone could mean another file."""

    def quoted(refusal: Refusal) -> Refusal:
        at = refusal.origin.source_location
        text = sources[at.file_name].lines.get(at.line) if at and at.file_name in sources else None
        return replace(refusal, source_line=text.strip()) if text else refusal

    return list(map(quoted, refusals))


def refusal_error(refusals: Iterable[Refusal], sources: Mapping[str, SourceFile] | None = None) -> ConversionError:
    """Build one error that lists the refusals. `sources` gives the source lines of those that lack theirs."""
    distinct = tuple(dict.fromkeys(with_source_lines(refusals, sources or {})))
    groups: dict[tuple[str, str], list[Refusal]] = {}
    for refusal in distinct:
        groups.setdefault((refusal.origin.torch_op, refusal.reason), []).append(refusal)
    lines = [f"{len(groups)} kind{'s' * (len(groups) > 1)} of op cannot be converted:"]
    for (torch_op, reason), group in groups.items():
        lines += ["", f"{torch_op}: {reason}", *_places(group)]
    error = ConversionError("\n".join(lines))
    error.refusals = distinct
    return error


def _places(refusals: Iterable[Refusal]) -> Iterator[str]:
    modules: dict[tuple[SourceLocation | str, str], dict[str, None]] = {}
    for refusal in refusals:
        origin = refusal.origin
        key = origin.source_location or f"FX node {origin.fx_node}", refusal.source_line
        modules.setdefault(key, {})[origin.module_path or origin.module_class or "the root module"] = None
    for (place, text), (first, *others) in modules.items():
        yield f"  {place} in {first}" + (f" and {len(others)} more" if others else "")
        if text:
            yield f"    {text}"
