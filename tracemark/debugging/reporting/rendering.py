"""Puts the page's markup, style, script and data into one file."""

import base64
import hashlib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

# They share one scope, and each uses those before it.
_SCRIPTS = ("elements", "list", "model", "syntax", "state", "sidebar", "source", "operations", "details", "main")


def render_page(title: str, data: Mapping[str, Any]) -> bytes:
    style, script = _read("page.css"), "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    # Only this script and this style run, nothing is fetched, and no string can become markup.
    policy = (
        f"default-src 'none'; script-src '{_digest(script)}'; style-src '{_digest(style)}'; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    template = environment.from_string(_read("page.html"))
    page = template.render(title=title, policy=policy, style=style, script=script, data=data)
    return page.encode(errors="backslashreplace")


def _read(name: str) -> str:
    return files(__package__).joinpath("page", name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
