"""Lets a command take related options as one dataclass. Typer itself knows only flat parameters."""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Each parameter whose type is a dataclass shows as that class's fields, which are declared as options are."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {one.name: one.annotation for one in parameters if is_dataclass(one.annotation)}
    flat = [
        inner.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for one in parameters
        for inner in (inspect.signature(one.annotation).parameters.values() if one.name in groups else [one])
    ]

    @wraps(command)
    def run(**given: Any) -> None:
        made = {name: group(*(given.pop(one.name) for one in fields(group))) for name, group in groups.items()}
        command(**given, **made)

    vars(run)["__signature__"] = inspect.Signature(flat)
    run.__annotations__ = {one.name: one.annotation for one in flat}
    return run
