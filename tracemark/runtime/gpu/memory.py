"""Hands out a GPU's memory, and keeps what comes back for the next call, since the driver is slow to do either."""

import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass

from tracemark.errors import ExecutionError
from tracemark.runtime.forks import repair_in_children
from tracemark.runtime.gpu.cuda import Context, open_context

ALIGNMENT = 256
"""What the driver aligns a block to, and TensorRT requires of a tensor."""


@dataclass(slots=True)
class Block:
    address: int
    size: int
    is_exported: bool = False
    """Whether another library has had it, whose kernels may go on using it after that library has let go of it."""


@dataclass(frozen=True, eq=False)
class Allocation:
    """The use of a block, which goes back to its pool when this is collected."""

    block: Block


class MemoryPool:
    """The blocks of one GPU that are not in use, by size."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._idle: dict[int, list[Block]] = {}
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> Block:
        """Return memory that no work on the GPU is using. Even an empty tensor gets an address of its own."""
        size = _rounded_up(nbytes)
        with self._lock:
            fitting = [one for one, blocks in self._idle.items() if blocks and size <= one <= 2 * size]
            block = self._idle[min(fitting)].pop() if fitting else self._new_block(size)
            self._idle.setdefault(block.size, [])
        if block.is_exported:
            self._context.synchronize()
            block.is_exported = False
        return block

    def give_back(self, block: Block) -> None:
        """Make a block idle. The collector calls this at any point of any thread, so it needs no lock and no driver."""
        self._idle[block.size].append(block)

    def trim(self) -> None:
        """Give the idle blocks back to the driver. This can be called from a finalizer, so it never waits its turn."""
        if self._lock.acquire(blocking=False):
            try:
                self._free(list(self._idle))
            finally:
                self._lock.release()

    def _new_block(self, size: int) -> Block:
        # A tensor that grows with each call would otherwise leave a block of every size behind.
        self._free([one for one in self._idle if one < size])
        with self._context.current():
            with suppress(ExecutionError):
                return Block(int(self._context.call("cuMemAlloc", size)), size)
            self._free(list(self._idle))
            return Block(int(self._context.call("cuMemAlloc", size)), size)

    def _free(self, sizes: list[int]) -> None:
        for blocks in (self._idle[size] for size in sizes):
            while blocks:
                if (block := blocks.pop()).is_exported:
                    self._context.synchronize()
                with self._context.current():
                    self._context.call("cuMemFree", block.address)


def _rounded_up(nbytes: int) -> int:
    """Return the size of a block. There are four sizes to each doubling, so at most a fifth of one is wasted."""
    step = max(ALIGNMENT, (1 << nbytes.bit_length()) // 8)
    return max(step, nbytes + -nbytes % step)


class Gpu:
    """A GPU, with a pool of its memory and a stream for copies. Both are released when nothing refers to it."""

    def __init__(self, context: Context) -> None:
        self.context, self.index = context, context.index
        self.pool, self.stream = MemoryPool(context), context.new_stream()
        self._release = weakref.finalize(self, _release, context, self.pool, self.stream)
        self._release.atexit = False
        repair_in_children(self)

    def _after_fork(self) -> None:
        """Give up the memory without freeing it, since CUDA cannot be used in a child."""
        self._release.detach()

    def allocate(self, nbytes: int) -> Allocation:
        allocation = Allocation(self.pool.take(nbytes))
        # The finalizer refers to this object, so the pool is released only after its last block is back.
        weakref.finalize(allocation, lambda block: self.pool.give_back(block), allocation.block).atexit = False
        return allocation

    def copy(self, function: str, *calls: tuple[int, ...]) -> None:
        """Call one of the driver's functions that copy or fill with each tuple of arguments, and wait for them all."""
        with self.context.current():
            try:
                for arguments in calls:
                    self.context.call(function, *arguments, self.stream)
            finally:
                self.context.call("cuStreamSynchronize", self.stream)


def _release(context: Context, pool: MemoryPool, stream: int) -> None:
    # After a fault in a kernel every call fails, and the memory goes only with the process.
    with suppress(ExecutionError), context.current():
        pool.trim()
        context.call("cuStreamDestroy", stream)


_IN_USE = weakref.WeakValueDictionary[int, Gpu]()


def find_gpu(index: int = 0) -> Gpu:
    """Return the visible GPU of this index, or raise an ExecutionError that says what this machine lacks."""
    return _IN_USE.get(index) or _IN_USE.setdefault(index, Gpu(open_context(index)))
