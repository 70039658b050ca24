"""For each page: the names and files that its examples take for granted, and then what they must have done."""

from tests.docs.preludes import clusters, converting, guides, other_runtimes, running, serving, text  # noqa: F401
from tests.docs.preludes.registry import PRELUDES

__all__ = ["PRELUDES"]
