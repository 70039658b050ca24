"""Reads JSON into frozen dataclasses, refusing whatever their annotations do not allow."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

DEEPEST_NESTING = 32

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


def parse_json(text: bytes) -> Any:
    """Raises ValueError, also for repeated keys, which readers disagree about, and for deep nesting."""
    too_deep = ValueError(f"it is nested more than {DEEPEST_NESTING} levels deep")
    try:
        parsed = json.loads(text.decode("utf-8-sig"), object_pairs_hook=_without_repeats)
    except RecursionError:
        raise too_deep from None
    level = [parsed]
    for _ in range(DEEPEST_NESTING):
        containers = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        level = [item for container in containers for item in container]
    if level:
        raise too_deep
    return parsed


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0][:80]!r} is repeated")
    return found


def from_json(record_type: type[_Record], stored: Any) -> _Record:
    """The inverse of `dataclasses.asdict`. Raises a ValueError that says where `stored` does not fit."""
    record: _Record = _convert(record_type, stored, "")
    return record


def _convert(annotation: Any, value: Any, where: str) -> Any:
    if annotation is Any:
        return value
    choices = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    by_json_type = {_json_type(choice): choice for choice in choices}
    if type(value) not in by_json_type:
        wanted = " or ".join(_JSON_NAMES[one] for one in by_json_type)
        raise ValueError(f"{where or 'the whole'} must be {wanted}, not {_JSON_NAMES[type(value)]}")
    chosen = by_json_type[type(value)]
    if isinstance(value, list):
        return tuple(_convert(get_args(chosen)[0], item, f"{where}[{index}]") for index, item in enumerate(value))
    if is_dataclass(chosen):
        return _record(chosen, value, f"{where}." if where else "")
    if isinstance(value, dict):
        return {key: _convert(get_args(chosen)[1], item, f"{where}[{key[:80]!r}]") for key, item in value.items()}
    return value


def _json_type(annotation: Any) -> Any:
    if is_dataclass(annotation) or get_origin(annotation) is Mapping:
        return dict
    return list if get_origin(annotation) is tuple else annotation


def _record(record_type: Any, stored: dict[str, Any], prefix: str) -> Any:
    annotations = _annotations(record_type)
    if unknown := [key for key in stored if key not in annotations]:
        raise ValueError(f"the key {prefix + unknown[0][:80]!r} is unknown")
    for one in fields(record_type):
        if one.name not in stored and one.default is MISSING and one.default_factory is MISSING:
            raise ValueError(f"the key {prefix + one.name!r} is absent")
    return record_type(**{key: _convert(annotations[key], item, prefix + key) for key, item in stored.items()})


_annotations = cache(get_type_hints)
