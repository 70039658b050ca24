"""Notices when a model's weights change between its conversion and a save.

A conversion folds some weights at once and refers to the rest, so a save after a change would mix two models. Copying
the weights would double the memory, and torch's version counters miss writes through `.data` and NumPy. So each
weight gets a checksum.
"""

from collections.abc import Iterable, Iterator

from tracemark.errors import ConversionError
from tracemark.ir import Module
from tracemark.ir.constants import Constant, Recipe, Stored, checksum
from tracemark.support.input_files import NO_FILES, InputFiles


class WeightChecksums:
    """The checksums of the tensors that a module refers to, as they are when this is made.

    `imported` has the weights from before any was folded or merged, which the check against eager PyTorch still reads.
    """

    def __init__(self, module: Module, files: InputFiles = NO_FILES, imported: Iterable[Constant] = ()) -> None:
        self.files = files
        """The files of the checkpoints that the other weights are read from, which no save may replace."""
        self._checksums: list[tuple[Stored, int]] = []
        for constant in _stored_constants(module, imported):
            # What folding leaves has no name to report, and may be a view of a weight.
            if constant.is_small and not constant.name:
                constant.keep_a_copy()
            else:
                self._checksums.append((constant, checksum(constant.tensor())))

    def check(self) -> None:
        """Raise a ConversionError that names the first weight that has changed."""
        for constant, recorded in self._checksums:
            if checksum(constant.tensor()) != recorded:
                raise changed_weight_error(constant.name or str(constant.type))


def changed_weight_error(name: str) -> ConversionError:
    return ConversionError(
        f"the weight {name!r} has changed since the conversion, so the result would mix two models; "
        "convert again, or save before changing the weights"
    )


def _stored_constants(module: Module, imported: Iterable[Constant]) -> Iterator[Stored]:
    """Yield each tensor in memory that was imported, that an op holds or that a recipe reads, once."""
    ops = module.walk()
    pending: list[Constant] = [*imported, *(op["value"] for op in ops if op.kind == "constant")][::-1]
    seen: set[int] = set()
    while pending:
        if id(constant := pending.pop()) not in seen:
            seen.add(id(constant))
            if isinstance(constant, Recipe):
                pending += constant.sources
            elif isinstance(constant, Stored):
                yield constant
