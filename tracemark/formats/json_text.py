"""Parses JSON as editors save it, and says what is wrong with what is not JSON."""

import json
from collections import Counter
from typing import Any

from tracemark.support.file_kinds import JSON, kind_note
from tracemark.support.limits import DEEPEST_JSON, LARGEST_TEXT, check_size


def parse_json(text: bytes | memoryview, largest: int = LARGEST_TEXT) -> Any:
    """Raises ValueError, also for repeated keys, which readers disagree about, and for deep nesting."""
    if note := kind_note(text, JSON):
        raise ValueError(note.removeprefix(": "))
    check_size("it", len(text), largest)
    too_deep = ValueError(f"it is nested more than {DEEPEST_JSON} levels deep")
    try:
        parsed = json.loads(bytes(text), object_pairs_hook=_without_repeats)
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 text, at byte {error.start:,}") from None
    except json.JSONDecodeError as error:
        raise ValueError(_syntax_fault(error)) from None
    level = [parsed]
    for _ in range(DEEPEST_JSON):
        containers = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        if not (level := [item for container in containers for item in container]):
            return parsed
    raise too_deep


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0][:80]!r} is repeated")
    return found


def _syntax_fault(error: json.JSONDecodeError) -> str:
    if not (length := len(error.doc.rstrip())):
        return "it is empty"
    if error.pos >= length or error.msg.startswith("Unterminated"):
        return f"it is cut short at line {error.lineno}"
    return f"{error.msg[0].lower()}{error.msg[1:].removesuffix(' at')} at line {error.lineno}, column {error.colno}"
