"""Sizes that are too small for an operator are refused, as in eager, and the smallest that it takes is kept."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers.parity import arrays, assert_matches, onnx_session, run_onnx
from tracemark import TracemarkError
from tracemark.runtime import Model

# Each comes with the fewest rows that eager takes.
CASES = {
    "avg_pool": (lambda x: F.avg_pool1d(x.T, 2), 2),
    "padded avg_pool": (lambda x: F.avg_pool1d(x.T, 3, 1, padding=1), 1),
    "adaptive_avg_pool": (lambda x: F.adaptive_avg_pool1d(x.T, 2), 1),
    "conv_transpose": (lambda x: F.conv_transpose1d(x.T, torch.ones(4, 2, 2)), 1),
    "padded conv": (lambda x: F.conv1d(x.T, torch.ones(2, 4, 1), padding=1), 1),
    "nearest": (lambda x: F.interpolate(x.T[None], scale_factor=2), 1),
    "linear to a size": (lambda x: F.interpolate(x.T[None], size=3, mode="linear"), 1),
    "cropping": (lambda x: F.pad(x.T, (-1, 1)), 1),
    "cropping a border": (lambda x: F.pad(x.T, (-2, 1), mode="replicate"), 2),
    "padded unfold": (lambda x: F.unfold(x[None], 1, padding=1), 1),
    "irfft": (lambda x: torch.fft.irfft(x, dim=0), 2),
    "channels of a resize": (lambda x: F.interpolate(x[None], size=3), 1),
    "channels of a border": (lambda x: F.pad(x, (1, 1), mode="reflect"), 1),
    "channels of adaptive_max_pool": (lambda x: F.adaptive_max_pool2d(x[None, :, None], (1, 2)), 1),
    "channels of unfold": (lambda x: F.unfold(x[None, :, None], 1), 1),
    "channels of max_pool": (lambda x: F.max_pool1d(x.double(), 2), 1),
    "channels of avg_pool": (lambda x: F.avg_pool1d(x.double(), 2), 1),
    "max of bools": (lambda x: (x > 0).max(0).values, 1),
    "narrow from the end": (lambda x: x.narrow(0, -2, 1), 2),
    "narrow to the end": (lambda x: x.narrow(0, 1, x.shape[0] - 1), 1),
    "split": (lambda x: x.split([1, x.shape[0] - 1]), 1),
}


@pytest.mark.parametrize(("model", "fewest"), CASES.values(), ids=CASES)
def test_too_few_rows_are_refused(model, fewest, tmp_path):
    program = assert_matches(model, (torch.randn(9, 4),), (torch.randn(fewest, 4),), dynamic=[(0,)])
    program.save_asset(tmp_path / "model.tmk")
    program.save_onnx(tmp_path / "model.onnx")
    x = torch.randn(fewest - 1, 4)
    with pytest.raises((RuntimeError, IndexError, ValueError)):
        model(x)
    with pytest.raises(TracemarkError, match=r"test_small_sizes\.py"):
        Model.open(tmp_path / "model.tmk").run(x)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run_onnx(onnx_session(tmp_path / "model.onnx"), arrays(x))
