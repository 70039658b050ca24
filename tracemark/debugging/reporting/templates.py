"""Reads the files in `page/`, and fills in those that are templates."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined


def page_file(name: str) -> str:
    return files(__package__).joinpath("page", name).read_text(encoding="utf-8")


def render(name: str, **values: object) -> str:
    """Fill in a template. Each value is escaped, unless the template says that it is safe."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string(page_file(name)).render(values)
