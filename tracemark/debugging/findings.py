"""Turns the results of `check`, `compare` and `diff` into findings on lines of source."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tracemark.debugging.comparing.comparison import Comparison, OpCheck, error_text
from tracemark.debugging.diffing.changes import Difference
from tracemark.debugging.diffing.diff import read_both
from tracemark.debugging.reading import read_artifact
from tracemark.debugging.sarif import Finding, Rule, write_sarif
from tracemark.debugging.sources import Sources
from tracemark.debugging.text import tally
from tracemark.debuginfo.locations import Refusal, SourceLocation, innermost_location
from tracemark.debuginfo.source_files import SourceFile, files_named, text_digest
from tracemark.formats.debug_table import DebugTable
from tracemark.support.files import PathLike

_MOST_MESSAGES = 5

_REFUSED = Rule("refused-op", "An op cannot be converted", "Rewrite the expression as the message says, or lower it.")
_WRONG_OP = Rule("wrong-op", "An op differs from the model's", "`tracemark compare` prints its worst element.")
_GROWN_ERROR = Rule("grown-error", "Small errors grow large", "Keep the ops before this one in a wider precision.")
_WRONG_OUTPUT = Rule("wrong-output", "An output differs from the model's", "`tracemark compare` says what it knows.")
_CHANGED = Rule("changed", "The model has changed", "`tracemark diff` lists every change.", "warning")
_GATE = {
    "signature": Rule("changed-signature", "The signature has changed", "Undo the change, or update the callers."),
    "outputs": Rule("output-drift", "The outputs have drifted", "Undo the change, or raise the limit for outputs."),
    "size": Rule("size-growth", "The artifact has grown", "`tracemark inspect --by weight` lists its weights."),
    "time": Rule("time-growth", "The model has become slower", "`tracemark profile` shows where the time goes."),
}


def write_refusals(path: PathLike, refusals: Sequence[Refusal], model: str) -> None:
    texts = ((one.origin, f"{one.origin.torch_op} cannot be converted: {one.reason}") for one in refusals)
    findings = _by_expression(Finding(_REFUSED, text, origin.call_stack) for origin, text in texts)
    write_sarif(path, "check", findings, _present_sources(refusals), model.rpartition(":")[0] or model)


def write_comparison(
    path: PathLike, comparison: Comparison, artifact: PathLike, symbols: PathLike | None, roots: Sequence[PathLike]
) -> None:
    read = read_artifact(artifact, symbols, verify=False)
    write_sarif(path, "compare", _by_expression(_divergences(comparison)), Sources(read.table, roots), read.path)


def write_difference(
    path: PathLike, difference: Difference, symbols: Sequence[PathLike], roots: Sequence[PathLike]
) -> None:
    """Write the places behind the checks that failed or, if there is no gate, every change."""
    _, new = read_both((difference.old, difference.new), symbols)
    # A removed op's line is in the old source, which is not the one that a host shows.
    changes = (Finding(_CHANGED, str(one), one.new.call_stack if one.new else ()) for one in difference.changes)
    findings = _failures(difference) if difference.checks else _by_expression(changes)
    write_sarif(path, "diff", findings, Sources(new.table, roots), new.path)


def _present_sources(refusals: Sequence[Refusal]) -> Sources:
    """Refusals come with no digests. A file must have the lines that they quote, or else be the first of its name."""
    quotes: dict[str, dict[int, str]] = defaultdict(dict)
    for refusal in refusals:
        if refusal.source_line and (at := refusal.origin.source_location):
            quotes[at.file_name][at.line] = refusal.source_line
    names = {frame.file_name for refusal in refusals for frame in refusal.origin.call_stack}
    files = {name: SourceFile(text_digest(next(files_named(name), ()))) for name in names - quotes.keys()}
    return Sources(DebugTable(sources=files | {name: SourceFile("", lines) for name, lines in quotes.items()}))


def _divergences(comparison: Comparison) -> Iterator[Finding]:
    for one in comparison.faults:
        error = f"{_named(one)} makes an error of {error_text(one.local_error, one.tolerance)}"
        yield Finding(_WRONG_OP, "; ".join([error, *one.details]), one.origin.call_stack)
    if (first := comparison.first) is None:
        for output in (one for one in comparison.outputs if one.diverged):
            error = error_text(max(output.error, output.export_error), output.tolerance)
            yield Finding(_WRONG_OUTPUT, f"the output {output.name} has an error of {error}, but no op is wrong")
    elif not comparison.faults:
        text = f"no op is wrong, but errors have grown to {first.accumulated_error:.2g} at {_named(first)}"
        yield Finding(_GROWN_ERROR, text, first.origin.call_stack)


def _named(check: OpCheck) -> str:
    """Name an op with its module, since the line alone does not say which layer it is in."""
    return f"{check.name} in {path}" if (path := check.origin.module_path) else check.name


def _failures(difference: Difference) -> Iterator[Finding]:
    for check in (check for check in difference.checks if not check.passed):
        rule, summary = _GATE[check.name], f"The check of {check.name} failed: {check.summary}."
        found = [Finding(rule, f"{summary} Here: {one.detail}", one.call_stack) for one in check.culprits]
        yield from found or [Finding(rule, summary)]


def _by_expression(findings: Iterable[Finding]) -> list[Finding]:
    """Merge the findings of one rule on one expression, as those of a layer that repeats are."""
    groups: dict[tuple[Rule, SourceLocation | None], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.rule, innermost_location(finding.call_stack)), []).append(finding)

    def merged(group: list[Finding]) -> Finding:
        texts = tally(one.message for one in group)
        rest = [f"and {len(texts) - _MOST_MESSAGES} more"] * (len(texts) > _MOST_MESSAGES)
        return Finding(group[0].rule, " | ".join([*texts[:_MOST_MESSAGES], *rest]), group[0].call_stack)

    return list(map(merged, groups.values()))
