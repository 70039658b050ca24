"""Takes values from a file that may be damaged, and says what is wrong with the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tracemark.errors import ArtifactError
from tracemark.support.limits import MOST_AXES, check_count


@contextmanager
def parsing(name: str, form: str) -> Iterator[None]:
    """Report any error in the block as damage to the file. Parsers trust their input, so damage can raise anything."""
    try:
        yield
    except ArtifactError:
        raise
    except Exception as error:
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise ArtifactError(f"{name} is damaged or cut short: it cannot be read as {form} ({cause:.300})") from error


def brief(value: Any) -> str:
    """Return a short text of a value for a message. A value from a pickle can be too large to spell out."""
    items = value if isinstance(value, list | tuple) else [value]
    is_small = len(items) <= MOST_AXES and all(isinstance(one, int | float | str | None) for one in items)
    return repr(value)[:80] if is_small else "a long or nested value"


def counts(values: Any) -> tuple[int, ...]:
    """Return sizes or offsets from a file as a tuple. Raise ValueError unless they are ints of at least 0."""
    if not isinstance(values, list | tuple) or not all(type(one) is int and 0 <= one < 2**63 for one in values):
        raise ValueError(f"{brief(values)} is not a list of sizes")
    check_count("axes", len(values), MOST_AXES)
    return tuple(values)
