"""Samples come in whatever dtypes NumPy saved them in."""

import numpy as np
import pytest
import torch

from tracemark import InputError
from tracemark.runtime.inputs import cast_inputs
from tracemark.signatures.signature import TensorSpec


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = torch.nn.Embedding(8, 64), torch.nn.Linear(64, 64)

    def forward(self, x, ids):
        return self.layer(x + self.table(ids))


def test_every_command_takes_other_widths(tracemark):
    module, x, ids = Scaled(), torch.randn(3, 64), torch.tensor([1, 2, 7])
    torch.export.save(torch.export.export(module, (x, ids)), "m.pt2")
    np.savez("x.npz", x=x.double().numpy(), ids=ids.int().numpy())
    np.savez("wide.npz", np.full((3, 64), 1e300), ids.numpy())
    assert tracemark("convert", "m.pt2", "-o", "m.tmk")[0] == 0
    for line in (
        "run m.tmk -o y.npy",
        "run m.tmk --check-finite",
        "compare m.pt2 m.tmk",
        "profile m.tmk --runs 1",
        "report m.tmk",
        "convert m.pt2 -o small.tmk --precision int8-static",
    ):
        assert tracemark(*line.split(), "--inputs", "x.npz")[0] == 0, line
        status, printed = tracemark(*line.split(), "--inputs", "wide.npz")
        assert status == 1 and "input 'x' has the float64 value 1e+300, which its float32 cannot hold" in printed
    np.testing.assert_allclose(np.load("y.npy"), module(x, ids).detach(), atol=1e-5)


def cast(values, old, new):
    return cast_inputs([TensorSpec("x", new, ("n",))], [np.array(values, old)], {})["x"]


@pytest.mark.parametrize(
    ("values", "old", "new"),
    [
        ([0.5, np.nan, -np.inf], "float64", "float16"),
        ([0.5, np.nan, np.inf], "float64", "bfloat16"),
        ([0.5], "float32", "float64"),
        ([-(2**31), 7], "int64", "int32"),
        ([255], "int64", "uint8"),
        ([2**24], "int64", "float32"),
        ([0, 1], "int64", "bool"),
        ([-1.0, 3.0], "float64", "int64"),
        ([], "float64", "int32"),
    ],
)
def test_values_that_fit_are_cast(values, old, new):
    result = cast(values, old, new)
    assert result.dtype.name == new
    np.testing.assert_array_equal(result.astype(old), np.array(values, old))


@pytest.mark.parametrize(
    ("value", "old", "new"),
    [
        (7e4, "float64", "float16"),
        (np.inf, "float64", "float8_e4m3fn"),
        (2**31, "int64", "int32"),
        (-1, "int64", "uint8"),
        (2**63, "uint64", "int64"),
        (2**24 + 1, "int64", "float32"),
        (2, "int64", "bool"),
        (1.5, "float64", "int64"),
        (np.nan, "float64", "int64"),
        (2.0**63, "float64", "int64"),
    ],
)
def test_values_that_do_not_fit_are_refused(value, old, new):
    with pytest.raises(InputError, match=f"which its {new} cannot hold"):
        cast([0, value], old, new)


@pytest.mark.parametrize(("old", "new"), [("uint8", "float32"), ("bool", "float32"), ("float64", "bool")])
def test_a_dtype_that_may_mean_something_else_is_left_to_be_refused(old, new):
    assert cast([0, 1], old, new).dtype == old
