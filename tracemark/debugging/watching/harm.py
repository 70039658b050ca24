"""Tells the NaNs and infinities that do harm from those that a model makes on purpose.

Each element that is not finite, or is finite but was spoiled by one that was not, is *blamed* on the place where that
arose. Blame follows the elements through elementwise ops, and whole tensors through the others. A place does *harm*
when its blame reaches an output, or makes an op fail.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from tracemark.debugging.attribution import main_origins, origins_of_tensor, plain_kind, working_kind
from tracemark.debugging.probing.subject import Execution, Role, Tensor
from tracemark.debugging.watching import non_finite
from tracemark.debugging.watching.non_finite import Cause, NonFinite
from tracemark.debuginfo.locations import Origin
from tracemark.debuginfo.records import OperationRecord
from tracemark.support.arrays import Array

_NO_BLAME = np.int32(np.iinfo(np.int32).max)
_ELEMENTWISE = re.compile(
    r"add|sub|mul|div|pow|mod|m(in|ax)(imum)?|clip|where|neg|abs|sign|sqrt|reciprocal|exp|log|a?(sin|cos|tan)h?|erf"
    r"|(hard)?sigmoid|softplus|(leaky|p)?relu|g?elu|floor|ceil|round|cast|identity|expand|is(nan|inf)"
    r"|equal|(less|greater)(or)?(equal)?|(logical)?(not|and|or|xor)"
)
_RESHAPES = re.compile(r"reshape|(un)?squeeze|flatten")
_SOFTMAXES = re.compile(r".*(softmax|attention)")
_RANKINGS = re.compile(r"arg(max|min)|topk|nonzero|.*quantize.*")
_TORCH_OPS_FOR_NAN = re.compile(r"aten\.(nan|isnan|isfinite|is(pos|neg)?inf|fmax|fmin)")
_LARGEST_LOGISTIC_NUMERATOR = 1e4

_Blame: TypeAlias = Array
"""For each element, the number of the place that it is blamed on. Earlier places have lower numbers."""


@dataclass(frozen=True, slots=True)
class Harm:
    """Where a NaN or an infinity arose, and what it did."""

    source: NonFinite
    reaches: str | None
    """The name of the output that it reaches, or None if it made an op fail."""
    changed_by: OperationRecord | None
    """The first op that turned it into another kind of value: a NaN, or a wrong finite number."""


class HarmTracker:
    """Follows blame through one run. It must see every op, in order."""

    def __init__(self) -> None:
        self._sources: list[NonFinite] = []
        self._blames: WeakKeyDictionary[Tensor, _Blame | None] = WeakKeyDictionary()
        self._nans_read: dict[tuple[Origin, ...], int] = {}
        self._changers: dict[int, OperationRecord] = {}
        self._reached: dict[int, str | None] = {}
        self._layers: dict[int, Origin] = {}

    @property
    def harm(self) -> Harm | None:
        """The earliest harm so far."""
        if (first := min(self._reached, default=None)) is None:
            return None
        source = self._sources[first]
        source = replace(source, origin=self._layers.get(first, source.origin))
        return Harm(source, self._reached[first], self._changers.get(first))

    def see(self, execution: Execution) -> None:
        """Pass blame through an op. One without results has failed, which a spoiled index or condition can cause."""
        if plain_kind(execution.operation.kind) in ("shape", "size"):
            return
        fill = non_finite.masked_row_fill(execution)
        blames = [None if operand is fill else self._blame_of(operand, execution) for operand in execution.operands]
        for operand, blame in zip(execution.operands, blames, strict=True):
            if blame is not None and operand.role is not Role.WEIGHT and (nans := np.isnan(operand.array)).any():
                self._nans_read.setdefault(execution.operation.origins, int(blame[nans].min()))
            if blame is not None and not execution.results and operand.array.dtype.kind in "biu":
                self._reached.setdefault(int(blame.min()), None)
        for result in execution.results:
            self._blames[result] = blame = self._trace(execution, blames, result)
            if blame is not None and result.delivers:
                self._reached.setdefault(int(blame.min()), result.delivers[0])
            if blame is not None and plain_kind(execution.operation.kind) == "slice":
                self._note_layer(int(blame.min()), execution.operation, result)

    def _note_layer(self, number: int, cut: OperationRecord, result: Tensor) -> None:
        """Record which of the layers in a packed product is at fault: the first whose slice of it is blamed."""
        source = self._sources[number].operation
        if source.origins == cut.origins:
            for origin in origins_of_tensor(cut, result.name):
                if origin in main_origins(source):
                    self._layers.setdefault(number, origin)

    def _blame_of(self, tensor: Tensor, reader: Execution) -> _Blame | None:
        if tensor not in self._blames:
            bad = ~np.isfinite(tensor.array)
            self._blames[tensor] = (
                np.where(bad, self._add_source(reader, tensor, bad), _NO_BLAME) if bad.any() else None
            )
        return self._blames[tensor]

    def _trace(self, execution: Execution, blames: list[_Blame | None], result: Tensor) -> _Blame | None:
        bad = ~np.isfinite(result.array) | non_finite.overflowed_inside(execution, result)
        if all(blame is None for blame in blames) and not bad.any():
            return None
        traced = np.full(result.array.shape, _NO_BLAME)
        for values, blame in _blamed_operands(execution, blames, result):
            for source in np.unique(blame[blame != _NO_BLAME]):
                passes = (blame == source) & self._passes(execution, int(source), values, result.array)
                np.minimum(traced, source, out=traced, where=passes)
                changes = np.isinf(values) & ~np.isinf(result.array) | np.isnan(values) & np.isfinite(result.array)
                if (passes & changes).any():
                    self._changers.setdefault(int(source), execution.operation)
        if (fresh := bad & (traced == _NO_BLAME)).any():
            traced[fresh] = self._add_source(execution, result, fresh)
        return traced if (traced != _NO_BLAME).any() else None

    def _add_source(self, execution: Execution, tensor: Tensor, where: Array) -> np.int32:
        source = non_finite.describe(execution, tensor, where)
        # A lowering may drop a NaN in one node and put it back in another, as that of `max` does.
        if math.isnan(source.value) and source.cause in (Cause.UNDEFINED, Cause.CONSTANT):
            earlier = self._nans_read.get(execution.operation.origins)
            if earlier is not None:
                return np.int32(earlier)
        self._sources.append(source)
        return np.int32(len(self._sources) - 1)

    def _passes(self, execution: Execution, number: int, values: Array, result: Array) -> Array:
        """Return a mask of where the result is the worse for these values, which are blamed on one source."""
        source, kind = self._sources[number], plain_kind(working_kind(execution.operation))
        is_cut_to_integer = kind == "cast" and result.dtype.kind in "iu"
        needs_numbers = (_ELEMENTWISE.fullmatch(kind) or _RANKINGS.fullmatch(kind)) and not (
            kind in ("where", "isnan", "isinf", "equal")
            or any(_TORCH_OPS_FOR_NAN.match(origin.torch_op) for origin in execution.operation.origins)
        )
        # A NaN that is made of a deliberate infinity arises where it is made.
        is_mask = (values < 0) & bool(_SOFTMAXES.fullmatch(kind)) & (source.cause is not Cause.OVERFLOW)
        infinity_passes = np.isinf(result) | np.isnan(result) & ~(is_mask | (source.cause is Cause.CONSTANT))
        if is_cut_to_integer or (kind in ("div", "reciprocal", "pow") and _spoils_quotient(source, execution)):
            infinity_passes = np.array(True)
        nan_passes = np.isnan(result) | bool(needs_numbers)
        return np.where(np.isnan(values), nan_passes, np.isfinite(values) | infinity_passes)


def _spoils_quotient(source: NonFinite, division: Execution) -> bool:
    """Return whether dividing by an infinity is wrong. It is right for a true one, and in `1 / (1 + exp(x))`."""
    if source.cause is not Cause.OVERFLOW:
        return False
    numerator = division.operands[0].array if plain_kind(division.operation.kind) == "div" else np.ones(())
    return plain_kind(source.operation.kind) != "exp" or bool((abs(numerator) > _LARGEST_LOGISTIC_NUMERATOR).any())


def _blamed_operands(
    execution: Execution, blames: list[_Blame | None], result: Tensor
) -> Iterator[tuple[Array, _Blame]]:
    """Yield the blamed values that the op read, with their blame, in shapes that broadcast to the result's."""
    kind, shape = plain_kind(execution.operation.kind), result.array.shape
    blamed = [
        (index, operand.array, blame)
        for index, (operand, blame) in enumerate(zip(execution.operands, blames, strict=True))
        if blame is not None
    ]
    mixed: dict[float | None, int] = {}
    for index, values, blame in blamed:
        if kind == "where" and index:
            yield values, np.where(execution.operands[0].array == (index == 1), blame, _NO_BLAME)
        elif _ELEMENTWISE.fullmatch(kind) and not (kind == "expand" and index):
            yield values, blame
        elif _RESHAPES.fullmatch(kind) and not index:
            yield values.reshape(shape), blame.reshape(shape)
        else:
            classes = {None: np.isnan(values), np.inf: values == np.inf, -np.inf: values == -np.inf}
            for value, members in (classes | {0.0: np.isfinite(values)}).items():
                if (first := int(blame.min(initial=_NO_BLAME, where=members))) != _NO_BLAME:
                    mixed[value] = min(first, mixed.get(value, first))
    # Beside a NaN or a +inf, the -inf of a mask is not why a result is NaN.
    if None in mixed or np.inf in mixed:
        masked = mixed.pop(-np.inf, None)
        if masked is not None:
            yield np.array(-np.inf), np.where(np.isinf(result.array), np.int32(masked), _NO_BLAME)
    for value, first in mixed.items():
        yield np.array(np.nan if value is None else value), np.array(first, np.int32)
