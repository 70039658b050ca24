"""Output to a terminal, on which text from a model or an artifact must stay text."""

import json
import sys
from typing import Protocol

from tracemark.support.terminal import escaped


class Result(Protocol):
    """What a debugging call returns. It prints with its text already escaped."""

    def to_json(self) -> object: ...


def printable(text: str, multiline: bool = False) -> str:
    """The text with control characters, which could drive the terminal, spelled as escapes."""
    return "\n".join(map(escaped, text.split("\n") if multiline else [text]))


def show(line: str = "") -> None:
    print(printable(line))


def show_json(report: object) -> None:
    """Indented only on a terminal, since indenting takes json's slow encoder."""
    print(json.dumps(report, indent=2 if sys.stdout.isatty() else None))


def show_result(result: Result, as_json: bool) -> None:
    if as_json:
        show_json(result.to_json())
    else:
        print(result)
