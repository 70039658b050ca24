"""Internal: from `torch.export` programs to the IR, and from there to artifacts."""

from tracemark.support.dependencies import naming_missing_packages

with naming_missing_packages():
    from tracemark.converter.capture.export import export
    from tracemark.converter.capture.saved_programs import load
    from tracemark.converter.checking.verdicts import CheckResult
    from tracemark.converter.converter import Converter
    from tracemark.converter.program import Program

__all__ = ["CheckResult", "Converter", "Program", "export", "load"]
