"""Ops that make a tensor from constants, sizes or random numbers, and the op that reads a size from a tensor."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from tracemark.ir.constants import Constant
from tracemark.ir.definition import define
from tracemark.ir.dims import Dim
from tracemark.ir.types import Shape, TensorType, check

INDEX_SCALAR = TensorType(torch.int64, ())
_RELATIONS = {"<=": operator.le, "==": operator.eq, "!=": operator.ne}


@define("constant")
class ConstantOp:
    @staticmethod
    def infer(*, value: Constant) -> TensorType:
        return value.type

    @staticmethod
    def evaluate(*, value: Constant) -> Tensor:
        return value.tensor()


@define("size")
class Size:
    """A dimension as a 0-d tensor."""

    @staticmethod
    def infer(*, value: Dim) -> TensorType:
        return INDEX_SCALAR

    @staticmethod
    def evaluate(*, value: int) -> Tensor:
        return torch.tensor(value)


@define("kept_positions", unfolded=True)
class KeptPositions:
    """How many of a decoder's last positions give a row of its output. It is 1 unless the runtime asks for more.

    `steady` promises that the number of tokens in a call changes that output only by the rounding of float32.
    """

    @staticmethod
    def infer(*, steady: bool) -> TensorType:
        return INDEX_SCALAR

    @staticmethod
    def evaluate(*, steady: bool) -> Tensor:
        return torch.tensor(1)


@define("bind_size")
class BindSize:
    """Gives the value of a 0-d tensor to a size, so that later shapes can depend on it."""

    @staticmethod
    def infer(x: TensorType, *, binds: tuple[Dim]) -> TensorType:
        check(x == INDEX_SCALAR, "a size comes from a 0-d int64 tensor")
        return x

    @staticmethod
    def evaluate(x: Tensor) -> Tensor:
        return x


@define("require_shapes", has_effect=True)
class RequireShapes:
    """Fails the run unless the inputs have the shapes that their types declare.

    A size named in `unless_unread` is checked only if the back end reads it from one of them.
    """

    @staticmethod
    def infer(*inputs: TensorType, unless_unread: tuple[str, ...]) -> tuple[()]:
        return ()

    @staticmethod
    def evaluate(*inputs: Tensor, unless_unread: tuple[str, ...]) -> tuple[()]:
        # The interpreter checks every value against its type.
        return ()


@define("require_sizes", has_effect=True)
class RequireSizes:
    """Fails the run unless each size in `left` has the `relation` to its partner in `right`.

    The sizes' ranges never simplify it, so it can check those too. `expected` says the same for people.
    """

    @staticmethod
    def infer(*, left: Shape, relation: str, right: Shape, expected: str, reason: str) -> tuple[()]:
        check(len(left) == len(right) and relation in _RELATIONS, "it compares pairs of sizes by <=, == or !=")
        return ()

    @staticmethod
    def evaluate(*, left: Sequence[int], relation: str, right: Sequence[int], expected: str, reason: str) -> tuple[()]:
        if not all(map(_RELATIONS[relation], left, right)):
            raise RuntimeError(f"expected {expected}, as {reason}")
        return ()


@define("range")
class Range:
    """`length` int64 numbers from `start`, `step` apart."""

    @staticmethod
    def infer(*, start: Dim, step: int, length: Dim) -> TensorType:
        check(step != 0, "the step is zero")
        return TensorType(torch.int64, (length,))

    @staticmethod
    def evaluate(*, start: int, step: int, length: int) -> Tensor:
        return torch.arange(length) * step + start


@define("random_uniform", random=True)
class RandomUniform:
    """Independent draws from [0, 1). It is the one source of randomness: every distribution is a formula in it."""

    @staticmethod
    def infer(*, shape: Shape, dtype: torch.dtype) -> TensorType:
        check(dtype in (torch.float32, torch.float64), "it gives float32 or float64")
        return TensorType(dtype, shape)

    @staticmethod
    def evaluate(*, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.rand(shape, dtype=dtype)
