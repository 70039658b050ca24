"""Says which vector's sign each element of a tensor carries, in the way that strides say where each element is."""

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field, replace

from tracemark.debuginfo.locations import Origin
from tracemark.ir import Dim, Shape, Value, dims


@dataclass(frozen=True, slots=True)
class Index:
    """A number for each element of a tensor: `offset + sum(stride * position)` over the axes."""

    offset: Dim
    strides: tuple[Dim, ...]

    @staticmethod
    def counting(shape: Shape, axes: Container[int]) -> "Index":
        """Return the index that numbers the positions along these axes, and ignores the others."""
        sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        return Index(0, tuple(0 if size == 1 else dims.product(sizes[axis + 1 :]) for axis, size in enumerate(sizes)))

    def broadcast(self, shape: Shape) -> "Index":
        """Return the index for a shape that may have more axes in front. An axis of 1 always has a stride of 0."""
        strides = (0,) * (len(shape) - len(self.strides)) + self.strides
        return Index(self.offset, tuple(0 if size == 1 else one for one, size in zip(strides, shape, strict=True)))

    def permuted(self, order: Sequence[int | None]) -> "Index":
        """Return the index with these of its axes. None adds an axis along which it does not vary."""
        return Index(self.offset, tuple(0 if axis is None else self.strides[axis] for axis in order))

    def sliced(self, axis: int, start: Dim, step: int) -> "Index":
        strides = tuple(one * step if other == axis else one for other, one in enumerate(self.strides))
        return Index(self.offset + start * self.strides[axis], strides)

    def merged(self, axis: int, into: int) -> "Index":
        """Return the index where the position along `axis` equals that along `into`."""
        strides = list(self.strides)
        strides[axis], strides[into] = 0, strides[into] + strides[axis]
        return Index(self.offset, tuple(strides))

    def reshaped(self, old: Shape, new: Shape) -> "Index | None":
        """Return the index after a reshape, or None if no strides can express it."""
        runs: list[tuple[Dim, Dim]] = []  # the size and stride of each group of axes that steps evenly, innermost first
        for size, stride in zip(reversed(old), reversed(self.strides), strict=True):
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = runs[-1][0] * size, runs[-1][1]
            elif size != 1:
                runs.append((size, stride))
        strides: list[Dim] = []
        covered: Dim = 1
        for size in reversed(new):
            strides.append(covered * runs[0][1] if runs and size != 1 else 0)
            covered *= size
            if runs and covered == runs[0][0]:
                runs, covered = runs[1:], 1
        return None if runs else Index(self.offset, tuple(reversed(strides)))

    def highest(self, shape: Shape) -> Dim:
        steps = (dims.maximum(stride, 0) * (size - 1) for stride, size in zip(self.strides, shape, strict=True))
        return sum(steps, start=self.offset)


@dataclass(frozen=True, slots=True, eq=False)
class Decomposition:
    """One call of `svd` or `eigh`."""

    origin: Origin
    paired: Dim
    """How many vectors belong to a singular value or an eigenvalue."""
    count: Dim
    """How many vectors there are at most. Those that are not paired are any basis of a null space."""


@dataclass(frozen=True, slots=True)
class Sign:
    """An unknown factor of 1 or -1 in each element: the sign of the vector `vector` of the matrix `matrix`."""

    source: Decomposition
    matrix: Index
    vector: Index
    derivation: tuple[Hashable, ...] = ()
    """If not empty, the indices number other signs, such as products, that are made from the vectors' in this way."""

    def moved(self, move: Callable[[Index], Index]) -> "Sign":
        return replace(self, matrix=move(self.matrix), vector=move(self.vector))

    def varies_along(self, axis: int) -> bool:
        return self.matrix.strides[axis] != 0 or self.vector.strides[axis] != 0


@dataclass(slots=True)
class SignSources:
    """What the lowerings of one entry point tell the proof."""

    vectors: dict[Value, Sign] = field(default_factory=dict)
    determinants: dict[Value, Value] = field(default_factory=dict)
    """The matrix of each determinant, whose own ops are a loop that the proof cannot follow."""

    def add_vectors(self, source: Decomposition, matrices: Value) -> None:
        """Note that the columns of these matrices are a decomposition's vectors."""
        batch = Index.counting(matrices.shape, range(matrices.rank - 2))
        self.vectors[matrices] = Sign(source, batch, Index.counting(matrices.shape, [matrices.rank - 1]))
