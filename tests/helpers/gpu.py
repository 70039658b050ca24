"""Marks for the tests that need a real GPU. Each gives the mark `gpu`, and skips its test with what is missing."""

import onnxruntime as ort
import pytest
import torch
from cuda.bindings.driver import CUdevice_attribute

from tracemark import ExecutionError
from tracemark.runtime.gpu.cuda import open_context

CUDA = "CUDAExecutionProvider"
_RTX_CAPABILITIES = 80, 86, 89, 120, 121


class Need:
    """A decorator for a test. Give its `marks` to `pytest.param` or to `pytestmark`."""

    def __init__(self, lack):
        self.marks = [pytest.mark.gpu, pytest.mark.skipif(bool(lack), reason=lack or "")]

    def __call__(self, test):
        for mark in self.marks:
            test = mark(test)
        return test


def compute_capability():
    context = open_context(0)
    device = context.call("cuDeviceGet", 0)
    major, minor = (
        context.call("cuDeviceGetAttribute", one, device)
        for one in (
            CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    return 10 * major + minor


try:
    _capability, NO_GPU = compute_capability(), None
except ExecutionError as error:
    _capability, NO_GPU = None, f"there is no GPU: {error}"

without_gpu = pytest.mark.skipif(not NO_GPU, reason="this machine has a GPU")
needs_gpu = Need(NO_GPU)
needs_cuda_torch = Need(NO_GPU or (not torch.cuda.is_available() and "this build of torch cannot use the GPU"))
needs_cuda_provider = Need(NO_GPU or (CUDA not in ort.get_available_providers() and "onnxruntime-gpu is not installed"))
needs_rtx_gpu = Need(
    NO_GPU
    or (
        _capability not in _RTX_CAPABILITIES
        and f"TensorRT-RTX's engines are not built for compute capability {_capability}"
    )
)


class RealGpu:
    """Gives the tests that run on `simulated_gpu.Device` the same things on a real GPU."""

    def provider(self):
        return CUDA, {"use_tf32": 0}

    def array(self, tensor, offset=0):
        block = torch.empty(tensor.untyped_storage().nbytes() + offset, dtype=torch.uint8, device="cuda")
        elements = block[offset:].view(tensor.dtype)
        elements.copy_(torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()))
        return elements.as_strided(tensor.shape, tensor.stride())

    def tensor(self, array):
        tensor = torch.from_dlpack(array)
        assert tensor.is_cuda
        return tensor
