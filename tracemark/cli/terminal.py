"""Prints to a terminal, which text from a model or an artifact must not be able to drive."""

import json
import sys
from dataclasses import asdict
from typing import Any, Protocol

from tracemark.debuginfo.locations import Refusal
from tracemark.support.terminal import escaped


class Result(Protocol):
    """The result of a debugging call, which prints with its text already escaped."""

    def to_json(self) -> object: ...


def printable(text: str, multiline: bool = False) -> str:
    """Return the text with its control characters spelled as escapes."""
    return "\n".join(map(escaped, text.split("\n") if multiline else [text]))


def show(line: str = "") -> None:
    print(printable(line))


def show_error(error: Exception) -> None:
    print(f"error: {printable(str(error), multiline=True)}", file=sys.stderr)


def show_json(report: object) -> None:
    """Print JSON. It is indented only on a terminal, since indenting takes json's slow encoder."""
    print(json.dumps(report, indent=2 if sys.stdout.isatty() else None))


def refusal_as_json(refusal: Refusal) -> dict[str, Any]:
    return asdict(refusal) | {"location": str(refusal.origin.source_location or "")}


def show_result(result: Result, as_json: bool) -> None:
    if as_json:
        show_json(result.to_json())
    else:
        print(result)
