"""Computes symbolic sizes at run time from the shapes of tensors, each size once."""

from collections.abc import Callable, Iterator, Set
from functools import reduce
from itertools import groupby

from tracemark.ir import Dim, Shape, Symbol, SymDim, dims
from tracemark.ir.dims import Atom


class SizeWriter:
    """A writer of the nodes that compute sizes. Each is a one-element int64 vector, so a shape is a plain Concat."""

    def __init__(
        self, node: Callable[..., str], constant: Callable[[tuple[int, ...]], str], outer: "SizeWriter | None"
    ) -> None:
        self._node = node
        self._constant = constant
        self._axes: dict[Dim, tuple[str, int]] = dict(outer._axes) if outer else {}
        self._spare: dict[tuple[str, int], tuple[str, int]] = outer._spare if outer else {}
        self._scalars: dict[Dim, str] = dict(outer._scalars) if outer else {}
        self._defined: set[Symbol] = set()
        """The sizes that are the values of tensors, such as of a 0-d input."""
        self._vectors: dict[Shape, str] = dict(outer._vectors) if outer else {}
        self.names_read: set[str] = outer.names_read if outer else set()
        """The symbols whose values the graph has needed so far."""

    def offer(self, tensor: str, shape: Shape) -> None:
        """Let sizes be read from this tensor."""
        for axis, size in enumerate(shape):
            if isinstance(size, SymDim):
                self._axes.setdefault(size, (tensor, axis))

    def leave_out(self, tensor: str, axis: int, counts: str, index: int) -> None:
        """Record that an axis of the tensor ends in `counts[index]` spare positions, which its size excludes."""
        self._spare[tensor, axis] = counts, index

    def define(self, size: Symbol, scalar: str) -> None:
        self._scalars[size.dim] = scalar
        self._defined.add(size)

    def unchecked_axes(self, tensor: str, shape: Shape, exempt: Set[str]) -> Iterator[tuple[int, int, str]]:
        """Yield each range of an input's axes that no size is read from, with the lengths that it must have."""
        repeated = []
        for axis, size in enumerate(shape):
            if (tensor, axis) in self._spare:
                break
            if not isinstance(size, SymDim) or {symbol.name for symbol in size.symbols} <= exempt:
                continue
            if self._axes[size] != (tensor, axis):
                repeated.append(axis)
            elif dims.as_atom(size) in self._defined:
                yield axis, axis + 1, self._node("Unsqueeze", self._scalars[size], self._constant((0,)))
            elif self._follows_from_others(size):
                yield axis, axis + 1, self._arithmetic(size)
        if repeated:
            yield repeated[0], repeated[-1] + 1, self.vector(shape[repeated[0] : repeated[-1] + 1])

    def _follows_from_others(self, size: SymDim) -> bool:
        """Return whether only some lengths are valid for the size. Any is for `n + 1`, if nothing else gives `n`."""
        if atom := dims.as_atom(size):
            return not isinstance(atom, Symbol) and all(
                one in self._defined or one.dim in self._axes for one in size.symbols
            )
        solved = dims.solve(size)
        if not solved or solved[1] != 1 or solved[0] in self._defined:
            return True
        return any(solved[0] in dims.symbols(one) for one in self._axes if one != size)

    def scalar(self, size: SymDim) -> str:
        if size not in self._scalars:
            self._scalars[size] = self._node("Squeeze", self.vector((size,)), self._constant((0,)))
        return self._scalars[size]

    def vector(self, shape: Shape) -> str:
        numbers = tuple(size for size in shape if isinstance(size, int))
        if len(numbers) == len(shape):
            return self._constant(numbers)
        if shape not in self._vectors:
            self._vectors[shape] = self._concatenate(shape) if len(shape) > 1 else self._compute(shape[0])
        return self._vectors[shape]

    def _concatenate(self, shape: Shape) -> str:
        if (axes := self._neighbouring_axes(shape)) and any((size,) not in self._vectors for size in shape):
            self.names_read.update(symbol.name for size in shape for symbol in dims.symbols(size))
            return self._node("Shape", axes[0], start=axes[1], end=axes[1] + len(shape))
        parts: list[Shape] = []
        for static, run in groupby(shape, lambda size: isinstance(size, int)):
            sizes = tuple(run)
            parts += [sizes] if static else [(size,) for size in sizes]
        return self._node("Concat", *map(self.vector, parts), axis=0)

    def _neighbouring_axes(self, shape: Shape) -> tuple[str, int] | None:
        """Return the tensor and the first axis, if the sizes are read from axes that follow each other."""
        tensor, first = self._axes.get(shape[0], ("", 0))
        places = [(tensor, first + index) for index in range(len(shape))]
        follow = [self._axes.get(size) for size in shape] == places and self._spare.keys().isdisjoint(places)
        return (tensor, first) if follow else None

    def _one(self, size: Dim) -> str:
        return self.vector((size,))

    def _compute(self, size: Dim) -> str:
        self.names_read.update(symbol.name for symbol in dims.symbols(size))
        if size in self._axes:
            tensor, axis = self._axes[size]
            length = self._node("Shape", tensor, start=axis, end=axis + 1)
            if (tensor, axis) not in self._spare:
                return length
            counts, index = self._spare[tensor, axis]
            # With a GPU, ONNX Runtime keeps on the CPU only the nodes that descend from a Shape.
            return self._node("Gather", self._node("Sub", length, counts), self._constant((index,)))
        if size in self._scalars:
            return self._node("Unsqueeze", self._scalars[size], self._constant((0,)))
        return self._arithmetic(size)

    def _arithmetic(self, size: Dim) -> str:
        if atom := dims.as_atom(size):
            return self._atom(atom)
        *others, (monomial, factor) = dims.terms_of(size)
        if others:
            last = dims.product(atom.dim for atom in monomial) * factor
            if monomial and factor < 0:
                return self._node("Sub", self._one(size - last), self._one(-last))
            return self._node("Add", self._one(size - last), self._one(last))
        factors = [self._one(atom.dim) for atom in monomial] + ([self._one(factor)] if factor != 1 else [])
        return reduce(lambda left, right: self._node("Mul", left, right), factors)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            # It occurs only inside a derived dimension, such as 2*n + 1.
            size, (_, scale, offset) = next((one, s) for one in self._axes if (s := dims.solve(one)) and s[0] == atom)
            return self._node("Div", self._node("Sub", self._one(size), self._one(offset)), self._one(scale))
        left, right = self._one(atom.left), self._one(atom.right)
        if atom.function in ("min", "max"):
            return self._node(atom.function.capitalize(), left, right)
        if atom.function == "%":
            return self._node("Mod", left, right)
        if not (dims.at_most(0, atom.left) and dims.at_most(0, atom.right)):
            # Div rounds towards zero.
            left = self._node("Sub", left, self._node("Mod", left, right))
        return self._node("Div", left, right)
