"""The JSON documents that Tracemark writes and reads back. Each starts by saying what it is, and in which version."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.json_text import parse_json
from tracemark.formats.versions import VERSION_KEY, check_version
from tracemark.support.json_files import from_json, member
from tracemark.support.limits import LARGEST_TEXT

_FORMAT_KEY = "format"

_Record = TypeVar("_Record")


@dataclass(frozen=True, slots=True)
class DocumentFormat:
    name: str
    version: int
    description: str
    """As in "FILE is not a precision plan"."""
    derived: Collection[str] = ()
    """The keys that are written for other readers, and follow from the rest."""
    largest: int = LARGEST_TEXT
    added: Collection[str] = ()
    """The fields that are newer than the version. They are stored under "x-" keys, which earlier releases pass over."""

    @property
    def header(self) -> dict[str, Any]:
        return {_FORMAT_KEY: self.name, VERSION_KEY: self.version}

    def encode(self, members: Mapping[str, Any]) -> dict[str, Any]:
        """The document with these members, as plain data."""
        return self.header | {f"x-{key}" if key in self.added else key: value for key, value in members.items()}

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
            fields = {f"x-{name}": name for name in self.added}
            return from_json(record_type, {fields.get(key, key): stored[key] for key in stored if key not in spent})
        except (ValueError, UsageError) as error:
            raise self.refusal(source, error) from error

    def refusal(self, source: str, cause: object) -> ArtifactError:
        return ArtifactError(f"{source} is not {self.description}: {cause}")
