"""Writes findings as SARIF 2.1.0, the format in which code hosts and editors take the results of an analysis."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from tracemark.debugging.sources import INSTALLED, Sources
from tracemark.debuginfo.locations import SourceLocation, innermost_location
from tracemark.support.files import PathLike, replacing
from tracemark.support.terminal import escaped
from tracemark.version import VERSION

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_ROOT = "SRCROOT"

_Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Rule:
    """A kind of finding."""

    id: str
    title: str
    advice: str
    level: Literal["error", "warning"] = "error"


@dataclass(frozen=True, slots=True)
class Finding:
    rule: Rule
    message: str
    call_stack: tuple[SourceLocation, ...] = ()


def write_sarif(path: PathLike, command: str, findings: Iterable[Finding], sources: Sources, subject: str) -> None:
    """Write a log, even if it is empty. A finding without a call stack is put on the file `subject`."""
    findings, log = list(findings), _Log(sources, subject)
    rules = list(dict.fromkeys(finding.rule for finding in findings))
    run = {
        # A host replaces the findings of one tool with its next ones, so each command is a tool of its own.
        "tool": {"driver": {"name": f"tracemark {command}", "version": VERSION, "rules": list(map(_rule, rules))}},
        "originalUriBaseIds": {_ROOT: {"uri": log.root.as_uri().removesuffix("/") + "/"}},
        "columnKind": "utf16CodeUnits",
        "results": [log.result(finding) | {"ruleIndex": rules.index(finding.rule)} for finding in findings],
    }
    with replacing(path) as file:
        file.write(json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=1).encode())


class _Log:
    def __init__(self, sources: Sources, subject: str) -> None:
        here = Path.cwd().resolve()
        self.root = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
        self._sources = sources
        self._subject = SourceLocation(self._within_root(Path(subject)) or Path(subject).name, 1)
        self._seen: Counter[str] = Counter()

    def result(self, finding: Finding) -> _Json:
        """Put a finding on its innermost frame in the repository, as a host shows nothing on a library's files."""
        innermost = innermost_location(finding.call_stack)
        own = [frame for frame in finding.call_stack if self._path(frame)]
        first, *callers = own or [innermost or self._subject]
        remarks = [f"This is at {innermost}, which this line leads to."] * (bool(own) and first != innermost)
        if innermost and self._sources[first.file_name].has_changed:
            remarks.append("The file has changed since the conversion.")
        return {
            "ruleId": finding.rule.id,
            "level": finding.rule.level,
            "message": _message(finding.message, *remarks),
            "locations": [self._location(first)],
            "relatedLocations": [
                self._location(frame) | {"id": index, "message": _message(f"Called from {frame.function}.")}
                for index, frame in enumerate(callers, 1)
            ],
            "partialFingerprints": {"ruleAndCode/v1": self._fingerprint(finding.rule, first)},
        }

    def _location(self, frame: SourceLocation) -> _Json:
        # A name comes from an artifact, and must stay a path below the root.
        steps = (step for step in (self._path(frame) or frame.file_name).split("/") if step not in ("", ".", ".."))
        uri = quote("/".join(steps) or "unknown", errors="backslashreplace")
        place = {"artifactLocation": {"uri": uri, "uriBaseId": _ROOT}, "region": dict(self._region(frame))}
        return {"physicalLocation": place}

    def _region(self, frame: SourceLocation) -> Iterator[tuple[str, int]]:
        """Records count columns in characters, and editors in UTF-16 units. To convert them takes the text."""
        source, start = self._sources[frame.file_name], max(frame.line, 1)
        lines = source.lines if source.path else {}
        end = max(start, frame.end_line)
        yield from (("startLine", start), ("endLine", end))
        for key, line, column in (("startColumn", start, frame.column), ("endColumn", end, frame.end_column)):
            if column > 0 and start in lines and end in lines:
                yield key, len(lines[line][: column - 1].encode("utf-16-le", "surrogatepass")) // 2 + 1

    def _fingerprint(self, rule: Rule, frame: SourceLocation) -> str:
        """Identify a finding without its line number or its figures, so that it stays the same when those change."""
        code = self._sources.line_text(frame.file_name, frame.line)
        digest = hashlib.sha256(json.dumps([rule.id, frame.file_name, frame.function, code]).encode()).hexdigest()[:32]
        self._seen[digest] += 1
        return f"{digest}:{self._seen[digest]}"

    def _path(self, frame: SourceLocation) -> str | None:
        found = self._sources[frame.file_name].path
        return self._within_root(found) if found else None

    def _within_root(self, file: Path) -> str | None:
        if not (file := file.resolve()).is_relative_to(self.root):
            return None
        relative = file.relative_to(self.root)
        return relative.as_posix() if INSTALLED.isdisjoint(relative.parts) else None


def _rule(rule: Rule) -> _Json:
    texts = {"shortDescription": rule.title, "fullDescription": f"{rule.title}.", "help": rule.advice}
    described = {key: {"text": text} for key, text in texts.items()}
    return {"id": rule.id, **described, "defaultConfiguration": {"level": rule.level}}


def _message(*paragraphs: str) -> _Json:
    """Keep text as text. In a message, braces make a placeholder and `[text](target)` makes a link."""
    text = "\n".join(map(escaped, paragraphs))
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "] (")}
