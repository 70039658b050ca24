"""Gives the tensors inside a run: the first that a predicate picks, or those of chosen lines and modules."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace

import numpy as np

from tracemark.debugging.attribution import main_origin, origins_of_tensor
from tracemark.debugging.feeding import Inputs
from tracemark.debugging.probing.probe import open_probe
from tracemark.debugging.probing.subject import Subject
from tracemark.debugging.selection import picks_origin, select
from tracemark.debugging.text import Printed, as_text
from tracemark.debuginfo.locations import Origin, Position
from tracemark.debuginfo.records import DebugInfoRecord, OperationRecord
from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.debug_table import DebugTable, decode_debug_table, encode_debug_table
from tracemark.support.arrays import Array, describe_array, read_arrays, write_arrays
from tracemark.support.files import PathLike, path_text
from tracemark.support.json_files import DocumentFormat

_INDEX, _RECORDS = "tracemark.index", "tracemark.records"
_FORMAT = DocumentFormat("capture", 1, "a file that was written by Capture.save")


@dataclass(frozen=True, slots=True)
class _Index:
    tensors: tuple[tuple[str, int, str, str], ...]
    """The part, the op's id, the name and the dtype of each tensor."""


@dataclass(frozen=True, slots=True)
class Intermediate(Printed):
    """A tensor that one op computed during a run."""

    part: str
    """The name of the graph that the op is in."""
    operation: OperationRecord
    """The op's record."""
    tensor: str
    """The tensor's name in the graph."""
    array: Array = field(repr=False, compare=False)
    """The tensor's values, as a NumPy array."""

    @property
    def origin(self) -> Origin | None:
        """The torch call that the tensor is mainly the work of, among those that were fused into the op."""
        return main_origin(self.operation, self.tensor)

    def __str__(self) -> str:
        return as_text([describe_array(self.tensor, self.array) + (f"  at {self.origin}" if self.origin else "")])


@dataclass(frozen=True, slots=True)
class Capture(Printed):
    """The result of `capture`: a collection of `Intermediate` tensors, which can be indexed by a query."""

    intermediates: tuple[Intermediate, ...]
    """The tensors, in the order in which they were computed."""

    def __iter__(self) -> Iterator[Intermediate]:
        return iter(self.intermediates)

    def __len__(self) -> int:
        return len(self.intermediates)

    def __getitem__(self, query: str) -> Array:
        """Return the tensor of that name, or the last one of a line, a module or a kind of op, which is its result.

        A result that was fused away has no tensor. Asking for it raises `UsageError`, which names the nearest.
        """
        found = [one for one in self if query == one.tensor or select([one.operation], query)]
        if not found:
            raise UsageError(f"nothing that was captured matches {query!r}")
        if exact := _exact_result(found, query):
            return exact.array
        own = [one for one in found if one.origin and picks_origin(query, one.operation, one.origin)]
        nearest = (own or found)[-1]
        raise UsageError(
            f"{query} was fused with other code, so no tensor is known to be its result; "
            f"the nearest is {nearest.tensor!r}, which you can ask for by that name"
        )

    def __str__(self) -> str:
        return "\n".join(map(str, self.intermediates))

    def save(self, path: PathLike) -> None:
        """Write an `.npz` file that holds each array under the key `part/tensor`, and the ops' records."""
        index = _Index(tuple((one.part, one.operation.op_id, one.tensor, one.array.dtype.name) for one in self))
        operations = tuple(replace(one.operation, op_id=number) for number, one in enumerate(self))
        extras = {
            _INDEX: json.dumps(_FORMAT.header | asdict(index)).encode(),
            _RECORDS: encode_debug_table(DebugTable((DebugInfoRecord("", operations),))),
        }
        arrays = {f"{one.part}/{one.tensor}": one.array for one in self}
        write_arrays(path, arrays | {name: np.frombuffer(data, np.uint8) for name, data in extras.items()})

    @staticmethod
    def load(path: PathLike) -> "Capture":
        """Read a file that `save` wrote."""
        _, arrays = read_arrays(path)
        if _INDEX not in arrays:
            raise ArtifactError(f"{path_text(path)} was not written by Capture.save")
        index = _FORMAT.decode(_Index, arrays[_INDEX].tobytes(), path_text(path))
        try:
            (record,) = decode_debug_table(arrays[_RECORDS].tobytes()).records
            intermediates = tuple(
                Intermediate(part, replace(op, op_id=op_id), tensor, arrays[f"{part}/{tensor}"].view(dtype))
                for op, (part, op_id, tensor, dtype) in zip(record.operations, index.tensors, strict=True)
            )
            return Capture(intermediates)
        except (KeyError, ValueError, TypeError, ArtifactError) as error:
            raise ArtifactError(f"{path_text(path)} is damaged: {error}") from error


def capture(
    artifact: PathLike,
    inputs: Inputs,
    at: str | Sequence[str],
    *,
    entrypoint: str | None = None,
    symbols: PathLike | None = None,
    threads: int | None = None,
) -> Capture:
    """Run an artifact one op at a time, and keep the results of the ops that `at` picks.

    `at` is a line such as `"model.py:42"`, a module's path, a kind of op or a tensor's name, or a list of them.
    `inputs` are tensors or arrays, in a tuple or a dict, or the path of an `.npz` or `.npy` file. `entrypoint` names
    the entry point, if there are several. `symbols` is the symbol file of a stripped artifact. `threads` limits the
    threads that one op may use.
    """
    return Capture(tuple(_results(open_probe(artifact, inputs, entrypoint, symbols, threads), at)))


def find_first(
    artifact: PathLike,
    inputs: Inputs,
    predicate: Callable[[Array], object],
    *,
    at: str | Sequence[str] | None = None,
    entrypoint: str | None = None,
    symbols: PathLike | None = None,
    threads: int | None = None,
) -> Intermediate | None:
    """Run an artifact one op at a time, and return the first result that satisfies `predicate`, or `None`.

    `predicate` is given each non-empty result as a NumPy array, and returns a bool or a mask, of which any true element
    counts. `at` limits the search to some ops. It and the other arguments are as for `capture`.
    """
    if not callable(predicate):
        raise UsageError(f"the predicate is a function of an array, not {type(predicate).__name__}")
    results = _results(open_probe(artifact, inputs, entrypoint, symbols, threads), "" if at is None else at)
    return next((one for one in results if one.array.size and np.any(np.asarray(predicate(one.array)))), None)


def _exact_result(found: Sequence[Intermediate], query: str) -> Intermediate | None:
    """Return the query's own result, if known. In a fusion of several layers, the last tensor can be another's."""
    last, op = found[-1], found[-1].operation
    picked = [origin for origin in op.origins if picks_origin(query, op, origin)]
    fused = (one for one in found if one.operation.origins == op.origins)
    holders = {origin: one for one in fused for origin in origins_of_tensor(one.operation, one.tensor)}
    held = (holders[origin] for origin in reversed(picked) if origin in holders)
    return next(held, last if query == last.tensor or len(picked) == len(op.origins) else None)


def _results(subject: Subject, at: str | Sequence[str]) -> Iterator[Intermediate]:
    """Yield the results of the ops that `at` picks, running no further than the last of them."""
    queries = [at] if isinstance(at, str) else at
    if not isinstance(queries, Sequence) or not queries or not all(isinstance(one, str) for one in queries):
        raise UsageError(f"`at` takes a line, a module, a kind or a tensor's name, or a list of them, not {at!r}")
    wanted = {id(op) for query in queries for op in _chosen(subject.operations, query)}
    for execution in subject.executions():
        if id(execution.operation) in wanted:
            wanted.remove(id(execution.operation))
            for tensor in execution.results:
                view = tensor.array.view()
                view.flags.writeable = False
                yield Intermediate(execution.part, execution.operation, tensor.name, view)
        if not wanted:
            return


def _chosen(operations: Sequence[OperationRecord], query: str) -> list[OperationRecord]:
    """Return the ops that a query picks. Arithmetic on sizes is left out, unless there is nothing else."""
    picked = [op for op in operations if query in (op.name, *op.outputs)] or select(operations, query)
    if not picked:
        raise UsageError(f"no op outside control flow is at {query!r}; `tracemark inspect` lists lines and modules")
    return [op for op in picked if any(one.position is not Position.DERIVED for one in op.origins)] or picked
