"""Internal: from `torch.export` programs to the IR, and from there to artifacts."""

from tracemark.dependencies import naming_missing_packages

with naming_missing_packages():
    from tracemark.converter.capture import export
    from tracemark.converter.checking.verdicts import CheckResult
    from tracemark.converter.converter import Converter
    from tracemark.converter.program import Program
    from tracemark.converter.saved_programs import load

__all__ = ["CheckResult", "Converter", "Program", "export", "load"]
