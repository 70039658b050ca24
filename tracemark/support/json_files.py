"""Reads and writes JSON files as dataclasses, and says what is wrong with one that does not fit."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from enum import EnumType
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from tracemark.errors import ArtifactError, UsageError
from tracemark.support.file_kinds import FileKind, kind_note
from tracemark.support.limits import DEEPEST_JSON, LARGEST_TEXT, check_size

VERSION_KEY = "format_version"
"""The key under which a JSON format stores its version."""
INFINITY = "inf"
"""The string that stands for infinity, for which JSON has no number."""

_FORMAT_KEY = "format"
_EXTENSION_PREFIX = "x-"
"""The start of a key that readers skip. It lets a user add a note, and a later release an optional field."""
_LEAST_LIKENESS = 0.7
_PART_OF_A_TOKEN = re.compile(r"\\?[\w.+-]*\s*")
"""What follows the fault in a file that ends inside a number, a keyword or an escape."""

_Record = TypeVar("_Record")
_JSON_NAMES: Mapping[type, str] = {
    str: "a string",
    int: "an integer",
    float: "a decimal number",
    bool: "true or false",
    NoneType: "null",
    list: "an array",
    dict: "an object",
}


@dataclass(frozen=True, slots=True)
class DocumentFormat:
    """A kind of JSON document that Tracemark writes and reads back, which starts with its name and version."""

    name: str
    version: int
    description: str
    """The words for it in a message, as in "FILE is not a precision plan"."""
    derived: Collection[str] = ()
    """The keys that are written for other readers, and follow from the rest."""
    largest: int = LARGEST_TEXT
    added: Collection[str] = ()
    """The fields that are newer than the version. They are stored under "x-" keys, which earlier releases pass over.

    A field of each record in a list is named as "list.field".
    """

    @property
    def header(self) -> dict[str, Any]:
        return {_FORMAT_KEY: self.name, VERSION_KEY: self.version}

    def encode(self, members: Mapping[str, Any]) -> dict[str, Any]:
        """Return the document with these members, as plain data."""
        return self.header | _respelt(members, self.added, "", _EXTENSION_PREFIX)

    def decode(self, record_type: type[_Record], text: bytes | memoryview, source: str) -> _Record:
        try:
            stored = parse_json(text, self.largest)
        except ValueError as error:
            raise self.refusal(source, error) from error
        return self.convert(record_type, stored, source)

    def convert(self, record_type: type[_Record], stored: Any, source: str) -> _Record:
        try:
            if (found := member(stored, _FORMAT_KEY)) != self.name:
                raise ValueError(f"its format is {found!r:.40}, not {self.name!r}")
            check_version(source, member(stored, VERSION_KEY), self.version)
            spent = {*self.header, *self.derived}
            members = {key: stored[key] for key in stored if key not in spent}
            return from_json(record_type, _respelt(members, self.added, _EXTENSION_PREFIX, ""))
        except (ValueError, UsageError) as error:
            raise self.refusal(source, error) from error

    def refusal(self, source: str, cause: object) -> ArtifactError:
        return ArtifactError(f"{source} is not {self.description}: {cause}")


def parse_json(text: bytes | memoryview, largest: int = LARGEST_TEXT) -> Any:
    """Parse JSON. Raise ValueError also for deep nesting, and for repeated keys, which readers disagree about."""
    if note := kind_note(text, FileKind.JSON):
        raise ValueError(note.removeprefix(": "))
    check_size("it", len(text), largest)
    too_deep = ValueError(f"it is nested more than {DEEPEST_JSON} levels deep")
    try:
        parsed = json.loads(bytes(text), object_pairs_hook=_without_repeats)
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError as error:
        fault = "cut short" if error.reason == "unexpected end of data" else "not UTF-8 text,"
        raise ValueError(f"it is {fault} at byte {error.start:,}") from None
    except json.JSONDecodeError as error:
        raise ValueError(_syntax_fault(error)) from None
    level = [parsed]
    for _ in range(DEEPEST_JSON):
        containers = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        if not (level := [item for container in containers for item in container]):
            return parsed
    raise too_deep


def from_json(record_type: type[_Record], stored: Any) -> _Record:
    """Build a dataclass from parsed JSON, undoing `asdict`. Raise a ValueError that says where it does not fit."""
    record: _Record = _convert(record_type, stored, "")
    return record


def member(stored: Any, key: str) -> Any:
    """Return one value of a JSON object, ignoring its other keys. Raise ValueError if it is absent."""
    if not isinstance(stored, dict):
        raise ValueError(f"it must be an object, not {_name_of(stored)}")
    if key not in stored:
        written = _nearest(key, stored)
        raise ValueError(_misspelt(written, key) if written else f"the key {key!r} is absent")
    return stored[key]


def check_version(name: str, found: object, newest: int, is_foreign: bool = False) -> None:
    """Refuse a format version newer than `newest`. Call this first, since a newer format may differ in all else."""
    if type(found) is not int or found < 1:
        raise ArtifactError(f"{name} is damaged: {found!r:.40} is not a format version")
    if found > newest:
        advice = "a later Tracemark may read it, so try to upgrade" if is_foreign else "upgrade Tracemark to open it"
        raise ArtifactError(f"{name} has format version {found}, and this Tracemark reads {newest}; {advice}")


def _respelt(members: Mapping[str, Any], names: Collection[str], old: str, new: str) -> dict[str, Any]:
    """Replace the prefix `old` of the named keys with `new`."""

    def within(key: str, value: Any) -> Any:
        inner = [name.partition(".")[2] for name in names if name.startswith(f"{key}.")]
        if not inner or not isinstance(value, list | tuple):
            return value
        return [_respelt(one, inner, old, new) if isinstance(one, dict) else one for one in value]

    keys = {old + name: new + name for name in names}
    return {keys.get(key, key): within(key, value) for key, value in members.items()}


def _convert(annotation: Any, value: Any, where: str) -> Any:
    if annotation is Any:
        return value
    choices = _choices(annotation)
    if (chosen := choices.get(type(value))) is None:
        if float in choices and (value == INFINITY or (type(value) is int and abs(value) < 2**63)):
            return math.inf if value == INFINITY else float(value)
        wanted = " or ".join(_JSON_NAMES[one] for one in choices)
        raise ValueError(f"{where or 'the whole'} must be {wanted}, not {_name_of(value)}")
    if isinstance(value, list):
        return _items(get_args(chosen), value, where)
    if isinstance(value, dict):
        if is_dataclass(chosen):
            return _record(chosen, value, f"{where}." if where else "")
        return {key: _convert(get_args(chosen)[1], item, f"{where}[{key[:80]!r}]") for key, item in value.items()}
    return chosen(value) if isinstance(chosen, EnumType) else value


@cache
def _choices(annotation: Any) -> dict[type, Any]:
    """Return the alternatives of an annotation, by the type that JSON has for each."""
    return {
        _json_type(one): one for one in (get_args(annotation) if isinstance(annotation, UnionType) else [annotation])
    }


def _json_type(annotation: Any) -> Any:
    if is_dataclass(annotation) or get_origin(annotation) is Mapping:
        return dict
    return list if get_origin(annotation) is tuple else str if isinstance(annotation, EnumType) else annotation


def _items(annotations: tuple[Any, ...], stored: list[Any], where: str) -> tuple[Any, ...]:
    if annotations[-1] is Ellipsis:
        annotations = annotations[:1] * len(stored)
    if len(annotations) != len(stored):
        raise ValueError(f"{where} must have {len(annotations)} items, not {len(stored)}")
    return tuple(_convert(annotations[index], item, f"{where}[{index}]") for index, item in enumerate(stored))


def _record(record_type: Any, stored: dict[str, Any], prefix: str) -> Any:
    annotations = _annotations(record_type)
    for key in (key for key in stored if key not in annotations and not key.startswith(_EXTENSION_PREFIX)):
        meant = _nearest(key, annotations.keys() - stored.keys()) or _nearest(key, annotations)
        unknown = f"the key {prefix + key[:80]!r} is unknown; the keys are {', '.join(annotations)}"
        raise ValueError(_misspelt(prefix + key[:80], meant) if meant else unknown)
    if absent := [key for key in _required(record_type) if key not in stored]:
        raise ValueError(f"the key {prefix + absent[0]!r} is absent")
    given = (key for key in annotations if key in stored)
    return record_type(**{key: _convert(annotations[key], stored[key], prefix + key) for key in given})


@cache
def _annotations(record_type: Any) -> dict[str, Any]:
    hints = get_type_hints(record_type)
    return {one.name: hints[one.name] for one in fields(record_type)}


@cache
def _required(record_type: Any) -> list[str]:
    return [one.name for one in fields(record_type) if one.default is MISSING and one.default_factory is MISSING]


def _nearest(key: str, others: Collection[str]) -> str | None:
    # The runtime should not wait for this import.
    from difflib import get_close_matches

    by_folded = {other.lower(): other for other in others}
    return next(map(by_folded.get, get_close_matches(key[:80].lower(), by_folded, 1, _LEAST_LIKENESS)), None)


def _misspelt(written: str, meant: str) -> str:
    return f"the key {written!r} is unknown; did you mean {meant!r}?"


def _name_of(value: object) -> str:
    return _JSON_NAMES.get(type(value), type(value).__name__)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0][:80]!r} is repeated")
    return found


def _syntax_fault(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "it is empty"
    has_begun = error.doc[: error.pos].strip() and error.msg != "Extra data"
    if error.msg.startswith("Unterminated") or (has_begun and _PART_OF_A_TOKEN.fullmatch(error.doc, error.pos)):
        return f"it is cut short at line {error.lineno}"
    return f"{error.msg[0].lower()}{error.msg[1:].removesuffix(' at')} at line {error.lineno}, column {error.colno}"
