"""Reads the forms of text that several options take."""

import re
from collections.abc import Sequence

import typer

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}


def parse_pairs(texts: Sequence[str] | None, flag: str) -> dict[str, str]:
    """The values of a repeated option, each written as KEY=VALUE."""
    pairs: dict[str, str] = {}
    for key, equals, value in (text.partition("=") for text in texts or ()):
        if not equals or key in pairs:
            raise typer.BadParameter(f"{key!r} {'is given twice' if equals else 'has no = in it'}", param_hint=flag)
        pairs[key] = value
    return pairs


def parse_bytes(text: str | None, flag: str) -> int | None:
    """The units are powers of 1024."""
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmg])i?)?b?", text, re.IGNORECASE)):
        raise typer.BadParameter(f"{text!r} is not a size such as 1000, 512M or 4G", param_hint=flag)
    return int(float(found[1]) * _UNITS[(found[2] or "").lower()])
