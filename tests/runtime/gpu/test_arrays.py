"""Arrays on a GPU by themselves: their memory, and their exchange with torch and NumPy through DLPack."""

import gc
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.helpers.gpu import RealGpu, needs_cuda_torch, needs_gpu
from tracemark import ExecutionError
from tracemark.runtime.gpu.arrays import borrowed, empty, is_writable, memory_of, on_gpu, resized
from tracemark.runtime.gpu.memory import find_gpu

DTYPES = "bool uint8 int8 int16 int32 int64 uint64 float8_e4m3fn float8_e5m2 float16 bfloat16 float32 float64"
FLOAT32 = np.dtype("float32")


@pytest.fixture(params=["simulated", pytest.param("real", marks=needs_cuda_torch.marks)])
def device(request):
    return RealGpu() if request.param == "real" else request.getfixturevalue("simulated")


def test_every_dtype_and_rank_crosses_both_ways_without_touching_the_host(device, traffic):
    gpu = find_gpu()
    for dtype in DTYPES.split():
        for shape in ((), (1,), (5,), (2, 1, 3), (0, 4)):
            tensor = torch.randint(0, 5, shape).to(getattr(torch, dtype))
            array = borrowed(device.array(tensor, offset=8), gpu)
            assert (array.shape, array.dtype.name) == (shape, dtype)
            back = device.tensor(aligned := on_gpu(gpu, array))
            assert back.dtype == tensor.dtype and back.is_contiguous()
            assert not tensor.numel() or back.data_ptr() == memory_of(aligned).address
            assert torch.equal(back.cpu().double(), tensor.double())
    assert traffic.take() == ([], [])


def test_a_consumer_keeps_the_memory_for_as_long_as_it_needs_it(device):
    gpu = find_gpu()
    array = on_gpu(gpu, np.arange(6, dtype=FLOAT32))
    address, tensor = memory_of(array).address, device.tensor(array)
    array.__dlpack__()  # A capsule that nobody takes lets go by itself.
    del array
    other = on_gpu(gpu, np.zeros(6, FLOAT32))
    assert memory_of(other).address != address and tensor.tolist() == [0, 1, 2, 3, 4, 5]
    del tensor
    assert memory_of(empty(gpu, (6,), FLOAT32)).address == address


def test_memory_is_not_used_again_while_a_consumers_kernels_still_read_it(simulated):
    gpu, seen = find_gpu(), []
    address = simulated.tensor(on_gpu(gpu, np.ones(4, FLOAT32))).data_ptr()
    (block,) = simulated.memory.values()
    simulated.foreign_work.append(lambda: seen.extend(block[address - block.ctypes.data :][:16].view(FLOAT32)))
    assert memory_of(on_gpu(gpu, np.zeros(4, FLOAT32))).address == address
    assert seen == [1, 1, 1, 1]


def test_a_producers_memory_is_kept_until_the_array_goes_and_no_longer(simulated):
    given = simulated.array(torch.ones(3))
    storage, array = weakref.ref(given.tensor.untyped_storage()), borrowed(given, find_gpu())
    del given
    assert np.asarray(array).tolist() == [1, 1, 1]
    gc.collect(0)
    assert storage() is not None
    del array
    assert storage() is None


def test_older_producers_and_consumers(simulated):
    array = borrowed(simulated.array(torch.arange(3), versioned=False), find_gpu())
    assert not is_writable(array) and is_writable(borrowed(simulated.array(torch.arange(3)), find_gpu()))
    own = on_gpu(find_gpu(), np.asarray(array))
    assert '"dltensor"' in repr(own.__dlpack__()) and simulated.tensor(own, max_version=None).tolist() == [0, 1, 2]


def test_a_consumer_can_ask_for_a_copy_or_for_the_host(simulated):
    array = on_gpu(find_gpu(), values := np.arange(6, dtype=FLOAT32).reshape(2, 3))
    simulated.tensor(array, copy=True).zero_()
    copying = SimpleNamespace(
        __dlpack_device__=array.__dlpack_device__, __dlpack__=partial(array.__dlpack__, copy=True)
    )
    assert not is_writable(borrowed(copying, find_gpu()))  # A write would not reach the array.
    np.testing.assert_array_equal(torch.from_dlpack(array.__dlpack__(dl_device=(1, 0))), values)
    assert np.asarray(array, np.float64).dtype == np.float64 and repr(array) == "DeviceArray(float32[2, 3] on GPU 0)"
    for options in ({"dl_device": (1, 0), "copy": False}, {"dl_device": (2, 1)}):
        with pytest.raises(BufferError, match="cannot be lent to the DLPack device"):
            array.__dlpack__(**options)
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(array, copy=False)


def test_an_axis_is_cut_or_padded_with_zeros(device):
    values = np.arange(120, dtype=np.float16).reshape(2, 3, 5, 4)
    array = on_gpu(find_gpu(), values)
    for size in (0, 2, 5, 9):
        padded = np.pad(values, [(0, 0), (0, 0), (0, 4), (0, 0)])
        np.testing.assert_array_equal(resized(array, 2, size), padded[:, :, :size])


def test_a_tensor_that_keeps_growing_leaves_no_trail_of_blocks(simulated):
    gpu, array = find_gpu(), None
    for length in range(1, 3000):
        array = empty(gpu, (length, 64), FLOAT32)
    assert simulated.allocations < 100 and len(simulated.memory) == 2
    del gpu, array
    assert not simulated.memory and not simulated.streams


def test_idle_memory_is_given_up_before_an_allocation_fails(simulated):
    gpu = find_gpu()
    empty(gpu, (10_000,), FLOAT32)
    simulated.limit = 0
    with pytest.raises(ExecutionError, match="CUDA_ERROR_OUT_OF_MEMORY"):
        empty(gpu, (10,), FLOAT32)
    assert not simulated.memory


@needs_cuda_torch
def test_an_array_that_another_stream_is_still_computing_is_waited_for():
    gpu, tensor = find_gpu(), torch.zeros(1000, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        array = borrowed(tensor.add_(1), gpu)
    assert np.asarray(array).sum() == 1000


@needs_gpu
@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_other_libraries(library):
    xp, gpu = pytest.importorskip(library, reason=f"{library} is not installed"), find_gpu()
    if (array := borrowed(xp.arange(6, dtype="float32") * 2, gpu)) is None:
        pytest.skip(f"{library} does not use the GPU")
    assert xp.from_dlpack(on_gpu(gpu, np.asarray(array) + 1)).tolist() == [1, 3, 5, 7, 9, 11]
