import pytest
import torch

from tracemark.ir.constants import bytes_of


@pytest.mark.parametrize("shape", [(2, 2), (3, 17), (129, 64), (2100, 2001), (1, 5), (0, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_transposed_matrix_keeps_every_bit(shape, dtype):
    """Random bits include NaNs with payloads, and subnormals."""
    bits = torch.randint(256, (shape[0] + 1, shape[1] * dtype.itemsize), dtype=torch.uint8)
    matrix = bits.view(dtype)[1:].T
    assert bytes_of(matrix).numpy().tobytes() == matrix.numpy().tobytes()
