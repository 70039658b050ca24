"""Joins concurrent calls of an entry point into one, where the compiler has proved that their rows cannot meet.

Whenever the model is free it takes the oldest call, with every waiting one that can join it. So a lone caller waits for
nothing, and batches grow with the load.
"""

import asyncio
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from tracemark.errors import InputError
from tracemark.runtime.entry_points import EntryPoint, Outputs
from tracemark.signatures.signature import ORDINARY_SIZE, Rows
from tracemark.signatures.size_checker import SizeChecker
from tracemark.support.arrays import Array

MOST_ROWS = 64
MOST_BYTES = 1 << 22
"""The limits on the inputs of a batch, padding included. Larger ones gain no speed on a CPU, and take memory."""
_LULL_SECONDS = 0.001


@dataclass(eq=False, slots=True)
class _Call:
    inputs: Mapping[str, Array]
    kind: Hashable
    """Equal for calls that can be joined."""
    rows: int
    positions: int
    """The length of its rows, or 0 if they may not be padded."""
    answer: asyncio.Future[Outputs]


class Batcher:
    """Runs the calls of an entry point whose `rows` are isolated. `observe` is told how many each batch has."""

    def __init__(self, entry: EntryPoint, rows: Rows, observe: Callable[[int], None]) -> None:
        self._entry, self._padding, self._observe = entry, rows.padding, observe
        signature = entry._interface.signature
        self._sizes = SizeChecker(signature)
        self._row_axes = {spec.name: axis for spec in entry.inputs if (axis := rows.axis(spec)) is not None}
        self._output_axes = {spec.name: rows.axis(spec) or 0 for spec in entry.outputs}
        padded = ((spec.name, rows.padding.axis(spec)) for spec in entry.inputs if rows.padding)
        self._position_axes = {name: axis for name, axis in padded if axis is not None}
        self._waiting: list[_Call] = []
        self._running: Sequence[_Call] = ()
        self._worker: asyncio.Task[None] | None = None

    async def run(self, inputs: Mapping[str, Array]) -> Outputs:
        """Do what `EntryPoint.run_async` does. A batch is stopped once all of its calls are cancelled."""
        self._waiting.append(call := self._call(self._entry._interface.checker.check((), inputs)))
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            return await call.answer
        except asyncio.CancelledError:
            if call in self._waiting:
                self._waiting.remove(call)
            elif self._running and all(one.answer.done() for one in self._running):
                self._worker.cancel()
                self._running, self._worker = (), asyncio.create_task(self._work())
            raise

    def _call(self, inputs: Mapping[str, Array]) -> _Call:
        answer = asyncio.get_running_loop().create_future()
        counts = {inputs[name].shape[axis] for name, axis in self._row_axes.items()}
        if len(counts) != 1 or 0 in counts:
            return _Call(inputs, object(), 0, 0, answer)
        rows, positions = counts.pop(), self._positions(inputs)
        # An input that all rows share must be the same in each call.
        shared = [array.tobytes() for name, array in inputs.items() if name not in self._row_axes]
        kind = bool(positions), *shared, *self._shapes(inputs, 0, 1 if positions else 0).values()
        return _Call(inputs, kind, rows, positions, answer)

    def _positions(self, inputs: Mapping[str, Array]) -> int:
        """Return the length of a call's rows if the proof lets more padding follow each of them, and otherwise 0."""
        if not self._padding or not self._position_axes.keys() <= self._row_axes.keys():
            return 0
        floats = (inputs[name] for name in self._position_axes if inputs[name].dtype.kind not in "biu")
        if not all(float(np.abs(array).max(initial=0)) <= ORDINARY_SIZE for array in floats):
            return 0
        lengths = {inputs[name].shape[axis] for name, axis in self._position_axes.items()}
        return lengths.pop() if len(lengths) == 1 and self._padding.lengths(inputs[self._padding.mask]).all() else 0

    def _shapes(self, inputs: Mapping[str, Array], rows: int, positions: int) -> dict[str, tuple[int, ...]]:
        """Return the shapes that the inputs would have with this many rows, and with these positions unless 0."""
        shapes = {name: list(array.shape) for name, array in inputs.items()}
        for name, axis in self._row_axes.items():
            shapes[name][axis] = rows
        for name, axis in self._position_axes.items() if positions else ():
            shapes[name][axis] = positions
        return {name: tuple(shape) for name, shape in shapes.items()}

    async def _work(self) -> None:
        while self._waiting:
            batch = self._take()
            if not await self._answer(batch):
                # Only the call at fault is to fail.
                for call in batch:
                    await self._answer([call])
            self._running = ()
            await self._gather(len(batch) + len(self._waiting))

    async def _gather(self, callers: int) -> None:
        """Wait for so many calls, until none has come for a moment.

        Callers often ask again as soon as they have their answers. The first to do so would otherwise run alone.
        """
        seen = -1
        while callers > 1 and seen < len(self._waiting) < min(callers, MOST_ROWS):
            seen = len(self._waiting)
            await asyncio.sleep(_LULL_SECONDS)

    def _take(self) -> list[_Call]:
        """Remove the oldest call from those that wait, with as many of its kind as fit into a batch."""
        alike = [call for call in self._waiting if call.kind == self._waiting[0].kind]
        batch = alike[: sum(rows <= MOST_ROWS for rows in accumulate(call.rows for call in alike)) or 1]
        while len(batch) > 1 and not self._fits(batch):
            batch.pop()
        self._waiting = [call for call in self._waiting if call not in batch]
        self._running = batch
        return batch

    def _fits(self, batch: Sequence[_Call]) -> bool:
        """Return whether the joined calls are small enough, and within the model's ranges and conditions."""
        inputs = batch[0].inputs
        shapes = self._shapes(inputs, sum(call.rows for call in batch), max(call.positions for call in batch))
        try:
            self._sizes.check(shapes, {name: inputs[name].item() for name in self._sizes.sizes_by_value})
        except InputError:
            return False
        return sum(math.prod(shapes[name]) * inputs[name].itemsize for name in self._row_axes) <= MOST_BYTES

    async def _answer(self, batch: Sequence[_Call]) -> bool:
        """Run the calls that are still awaited as one. Return False, with none answered, if several failed together."""
        if not (batch := [call for call in batch if not call.answer.done()]):
            return True
        self._observe(len(batch))
        try:
            outputs = await self._entry.run_async(**self._joined(batch))
        except Exception as error:
            if len(batch) == 1 and not batch[0].answer.done():
                batch[0].answer.set_exception(error)
            return len(batch) == 1
        for call, own in zip(batch, self._split(outputs, batch), strict=True):
            if not call.answer.done():
                call.answer.set_result(own)
        return True

    def _joined(self, batch: Sequence[_Call]) -> Mapping[str, Array]:
        if len(batch) == 1:
            return batch[0].inputs
        positions = max(call.positions for call in batch)
        return {**batch[0].inputs} | {
            name: np.concatenate([self._padded(call, name, positions) for call in batch], axis)
            for name, axis in self._row_axes.items()
        }

    def _padded(self, call: _Call, name: str, positions: int) -> Array:
        """Lengthen an input's rows. The last position is repeated, since 0 may not be a value that the model takes."""
        if not self._padding or call.positions == positions or name not in self._position_axes:
            return call.inputs[name]
        padded = call.inputs[name].take(np.arange(positions), self._position_axes[name], mode="clip")
        if name == self._padding.mask:
            padded[:, call.positions :] = self._padding.marker
        return padded

    def _split(self, outputs: Outputs, batch: Sequence[_Call]) -> Iterator[Outputs]:
        if len(batch) == 1:
            yield outputs
            return
        for start, end in pairwise(accumulate((call.rows for call in batch), initial=0)):
            yield {
                name: outputs[name][(slice(None),) * axis + (slice(start, end),)]
                for name, axis in self._output_axes.items()
            }
