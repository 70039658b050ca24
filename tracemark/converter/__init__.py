"""Internal: compiles PyTorch modules to the IR, and saves that as artifacts.

`Converter` takes a model through these stages, in this order:

1. `capture` exports the module, and records its source lines and what tracing would lose.
2. `shapes` turns the export's dynamic sizes into symbols, and its guards into conditions on them.
3. `importer` walks the exported graph and builds IR, with one function from `lowerings` for each torch operator.
4. `optimization` runs the passes that suit every target, and assigns the precision.
5. `program` holds the result. Each of its saves compiles the IR for one target and writes an artifact.
6. `checking` compares that artifact with eager PyTorch before the save puts it in place.

`weights` matches a checkpoint with the model before the import. `fx` has the helpers that all stages read torch with.
"""

from tracemark.support.dependencies import naming_missing_packages

with naming_missing_packages():
    from tracemark.converter.capture.export import export
    from tracemark.converter.capture.saved_programs import load
    from tracemark.converter.checking.verdicts import CheckResult
    from tracemark.converter.converter import Converter
    from tracemark.converter.program import Program

__all__ = ["CheckResult", "Converter", "Program", "export", "load"]
