"""The IR as text. The form is a subset of Python's syntax, which is parsed but never run."""

from tracemark.ir.text.parser import parse_module
from tracemark.ir.text.printer import print_module, weights_by_label

__all__ = ["parse_module", "print_module", "weights_by_label"]
