"""Traces through scripted, traced and loaded TorchScript, by running its graphs in Python.

torch's own executor takes every size as a plain number and follows only one side of each test. Importing this package
registers the interpreter as the substitute for a call of TorchScript.
"""

from tracemark.converter.capture.torchscript.calls import as_plain_module

__all__ = ["as_plain_module"]
