"""Marks for the tests that only some of the supported releases of torch can run."""

import pytest
import torch


def needs_torch(release, reason):
    return pytest.mark.skipif(torch.__version__ < release, reason=f"before torch {release}, {reason}")


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has dropped TorchScript")
