"""Constants, and helpers for their bytes. Weights are held by reference, and work on them waits until the save."""

import math
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch._subclasses import FakeTensor

from tracemark.ir.types import TensorType

Number = bool | int | float | complex

SMALL_ELEMENTS = 1024
"""A constant up to this size is cheap to compute, inspect and store twice."""

_FINGERPRINT_ELEMENTS = 64
_LARGE_BYTES = 1 << 22
_MOST_SHUFFLED_BYTES = 1 << 24


class Constant(ABC):
    """A tensor known at compile time. Constants are equal only if their contents are, so a dict holds each once."""

    def __init__(self, type: TensorType, name: str) -> None:
        self.type = type
        self.name = name
        self.numel = math.prod(size for size in type.shape if isinstance(size, int))

    @property
    def nbytes(self) -> int:
        return self.numel * self.type.dtype.itemsize

    @property
    def is_small(self) -> bool:
        return self.numel <= SMALL_ELEMENTS

    @abstractmethod
    def tensor(self) -> torch.Tensor:
        """Return the value, on the CPU. It may be the user's own weight, so it must not be written to."""

    def data(self) -> memoryview:
        """Return the elements' bytes in row-major order."""
        return bytes_of(self.tensor()).numpy().data

    @cached_property
    def peak(self) -> float:
        """A bound on the magnitudes of the elements. It is infinite if one of them is not finite."""
        tensor = self.tensor()
        is_plain = tensor.is_floating_point() and tensor.itemsize > 1
        low, high = map(float, (tensor if is_plain else tensor.double()).aminmax()) if self.numel else (0.0, 0.0)
        return math.inf if math.isnan(low) else max(-low, high)

    @cached_property
    def uniform_value(self) -> Number | None:
        """The value that every element of a small constant has, if there is one."""
        if not 0 < self.numel <= SMALL_ELEMENTS:
            return None
        data, width = bytes(self.data()), self.type.dtype.itemsize
        return self.tensor().reshape(-1)[0].item() if data == data[:width] * self.numel else None


class Stored(Constant):
    """A constant that is a tensor in memory."""

    def __init__(self, tensor: torch.Tensor, name: str = "") -> None:
        super().__init__(TensorType.of(tensor), name)
        self._tensor = tensor.detach()

    def tensor(self) -> torch.Tensor:
        return self._tensor.cpu()

    def keep_a_copy(self) -> None:
        """Stop sharing memory with the tensor that was given, so that later writes to it do not show."""
        with torch.inference_mode(False):
            self._tensor = self._tensor.clone()

    @cached_property
    def _fingerprint(self) -> int:
        sample = self._tensor
        if not self.is_small:
            sample = sample.reshape(-1)[:: self.numel // _FINGERPRINT_ELEMENTS + 1]
        return hash((self.type, bytes_of(sample.cpu()).numpy().tobytes()))

    def __hash__(self) -> int:
        return self._fingerprint

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stored) or self.type != other.type or self._fingerprint != other._fingerprint:
            return False
        is_tied = memory_key(self._tensor) == memory_key(other._tensor)
        return is_tied or same_bytes(self.tensor(), other.tensor())


class Deferred(Constant):
    """A constant that is read each time it is asked for. Comparing reads nothing: `identity` stands for its source."""

    def __init__(self, type: TensorType, name: str, identity: Hashable, read: Callable[[], torch.Tensor]) -> None:
        super().__init__(type, name)
        self._read = read
        self._key = type, identity
        self._hash = hash(self._key)

    def tensor(self) -> torch.Tensor:
        return self._read()

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Deferred) and self._key == other._key


class Recipe(Constant):
    """A constant that is computed from others each time it is asked for. `step` identifies the computation.

    `bound` takes the peaks of the sources and gives the recipe's own, which spares computing it for that.
    """

    def __init__(
        self,
        type: TensorType,
        step: Hashable,
        compute: Callable[..., torch.Tensor],
        sources: tuple[Constant, ...],
        bound: Callable[..., float] | None = None,
    ) -> None:
        largest = max(sources, key=lambda source: source.numel, default=None)
        super().__init__(type, largest.name if largest else "")
        self._compute, self._bound = compute, bound
        self.sources = sources
        self.depth: int = 1 + max((source.depth for source in sources if isinstance(source, Recipe)), default=0)
        self._key = type, step, sources
        self._hash = hash(self._key)

    def tensor(self) -> torch.Tensor:
        uses: Counter[Constant] = Counter()
        self._count_uses(uses)
        return self._tensor({}, uses)

    @cached_property
    def peak(self) -> float:
        return self._bound(*(source.peak for source in self.sources)) if self._bound else super().peak

    def _count_uses(self, uses: Counter[Constant]) -> None:
        for source in self.sources:
            uses[source] += 1
            if uses[source] == 1 and isinstance(source, Recipe):
                source._count_uses(uses)

    def _tensor(self, held: dict[Constant, torch.Tensor], uses: Counter[Constant]) -> torch.Tensor:
        """Each source is made once, and held only until its last use."""

        def take(source: Constant) -> torch.Tensor:
            if source not in held:
                held[source] = source._tensor(held, uses) if isinstance(source, Recipe) else source.tensor()
            uses[source] -= 1
            return held[source] if uses[source] else held.pop(source)

        return self._compute(*map(take, self.sources))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._key == other._key


def scalar_constant(value: Number, dtype: torch.dtype) -> Stored:
    return _scalar_constant(repr(value), value, dtype)


@lru_cache(maxsize=4096)
def _scalar_constant(spelling: str, value: Number, dtype: torch.dtype) -> Stored:
    # The spelling keeps 1 apart from 1.0 and 0.0 from -0.0. Converting from a wide type wraps as eager does.
    exact = torch.complex128 if isinstance(value, complex) else torch.float64
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        exact = torch.int64
    # It outlives the caller's inference mode, and a later precision search may take gradients through it.
    with torch.inference_mode(False):
        return Stored(torch.tensor(value, dtype=exact, device="cpu").to(dtype))


def holds_data(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def memory_key(tensor: torch.Tensor) -> Hashable:
    """Return a key shared by tensors that are the same view of the same memory. One without data has its own key."""
    if not holds_data(tensor):
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def empty_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Allocate like `torch.empty`, but through NumPy if large: its huge pages make the first write far quicker."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(np.empty(nbytes, np.uint8)).view(dtype).view(shape)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the elements' bytes in row-major order, as a view if the tensor is contiguous."""
    flat = tensor.resolve_conj().resolve_neg()
    if not flat.is_contiguous():
        flat = _contiguous(flat)
    # With one element or none, a contiguous tensor can still have a stride that `view` refuses.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    is_transposed = tensor.ndim == 2 and tensor.T.is_contiguous()
    if is_transposed and tensor.dtype == torch.float32 and tensor.nbytes <= _MOST_SHUFFLED_BYTES:
        # Shuffling the channels of one channels-last pixel is a transposition, and torch's only vectorised one.
        pixel = tensor.T.reshape(1, 1, 1, -1).permute(0, 3, 1, 2)
        return torch.native_channel_shuffle(pixel, tensor.shape[1]).reshape(tensor.shape)
    # Into a contiguous tensor, torch transposes a matrix block by block, which suits one that outgrows the cache.
    return empty_tensor(tensor.shape, tensor.dtype).copy_(tensor)


def same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Return whether two tensors are equal bit for bit, so that 0.0 is not -0.0 and a NaN is itself."""
    return (a.dtype, a.shape) == (b.dtype, b.shape) and bytes_of(a).equal(bytes_of(b))


def checksum(tensor: torch.Tensor) -> int:
    """Return a CRC of the elements, in the order they lie in memory so that a transposed tensor is not copied."""
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return zlib.crc32(bytes_of(tensor.permute(axes)).numpy().data)
