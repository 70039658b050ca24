import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.parity import Function
from tests.helpers.planting import line_at, saved
from tracemark.debugging import check_finite
from tracemark.debugging.probing.probe import Probe
from tracemark.errors import ExecutionError

X = torch.tensor([[0.0, 1.0, -2.0], [3.0, 0.5, 4.0]])
HUGE = X * 1e25
ROW_HIDDEN = torch.tensor([[True, False, True], [False, False, False]])
SOME_HIDDEN = torch.tensor([[True, False, True], [False, True, False]])


def root_of_negative(x):
    y = x.sqrt()  # here
    return (y + 1) @ y.T


def after_a_harmless_one(x):
    safe = torch.where(x > 0, x.log(), 0.0)
    return safe + (x - 1).sqrt()  # here


def entropy(x):
    logs = x.abs().log()  # here
    return (x * logs).sum()


def blind_row(x, mask):
    scores = x.masked_fill(~mask, -math.inf)
    weights = scores.softmax(-1)  # here
    return weights * 2


def blind_row_in_attention(x, mask):
    scores = (x @ x.T).masked_fill(~mask[:, :2], -math.inf)
    weights = scores.softmax(-1)  # here
    return weights @ x


def mask_by_product(x, mask):
    bias = (1 - mask.float()) * -math.inf  # here
    return (x + bias).softmax(-1)


def fused_norm(x):
    variance = x.pow(2).mean(-1, keepdim=True)  # here
    return x * torch.rsqrt(variance + 1e-6)


def norm(x):
    squares = x * x  # here
    return x / squares.sum(-1, keepdim=True).sqrt()


def layer_norm(x):
    return F.layer_norm(x, (3,))  # here


def through_a_maximum(x):
    y = x.log()  # here
    return y.amax(-1)[:1] + 1


def into_a_choice(x):
    y = x.sqrt()  # here
    return y.argmax(-1)


def into_an_index(x):
    y = x.sqrt()  # here
    return x[0][(y * 0).long() + 1]


def half_overflow(x):
    y = x.half() * 30000  # here
    return (y / 30000).float()


def bfloat16(x):
    y = x.bfloat16().sqrt()  # here
    return y * 2


def in_a_branch(x):
    return torch.cond(x.sum() > 0, lambda x: x.sqrt(), lambda x: x + 1, (x,))  # here


def unmasked_output(x, mask):
    return x.masked_fill(mask, -math.inf)  # here


HARMFUL = [
    (root_of_negative, (X,), "undefined"),
    (after_a_harmless_one, (X,), "undefined"),
    (entropy, (X,), "pole"),
    (blind_row, (X, ROW_HIDDEN), "undefined"),
    (blind_row_in_attention, (X, ROW_HIDDEN), "undefined"),
    (mask_by_product, (X, SOME_HIDDEN), "undefined"),
    (fused_norm, (HUGE,), "overflow"),
    (norm, (HUGE,), "overflow"),
    (layer_norm, (HUGE,), None),
    (through_a_maximum, (X - 0.25,), "undefined"),
    (into_a_choice, (X,), "undefined"),
    (into_an_index, (X,), "undefined"),
    (half_overflow, (X,), "overflow"),
    (bfloat16, (X,), "undefined"),
    (in_a_branch, (X,), "undefined"),
    (unmasked_output, (X, SOME_HIDDEN), "constant"),
]
HARMLESS = {
    "mask": lambda x, mask: x.masked_fill(~mask, -math.inf).softmax(-1),
    "log of a mask": lambda x, mask: (x + mask.float().log()).softmax(-1),
    "exp of a mask": lambda x, mask: x.masked_fill(~mask, -math.inf).exp(),
    "masked maximum": lambda x, mask: x.masked_fill(~mask, -math.inf).amax(-1),
    "masked logsumexp": lambda x, mask: x.masked_fill(~mask, -math.inf).logsumexp(-1),
    "two fills that overflow": lambda x, mask: (x + ~mask * -3e38 + ~mask * -3e38).softmax(-1),
    "unselected branch": lambda x, mask: torch.where(x > 0, F.softplus(x.log()).relu(), x),
    "sliced away": lambda x, mask: x.sqrt()[1],
    "repaired": lambda x, mask: x.log().nan_to_num(0, 0, 0) + torch.where(x.log().isfinite(), x, 0),
    "logistic": lambda x, mask: 1 / (1 + torch.exp(x * 100)),
    "exact infinity": lambda x, mask: 1 / (1 + 1 / x),
    "blind row in sdpa": lambda x, mask: F.scaled_dot_product_attention(
        x[None], x[None], x[None], mask[:, :2] & mask[:, 2:]
    ),
}


@pytest.mark.parametrize(("function", "inputs", "cause"), HARMFUL, ids=[case[0].__name__ for case in HARMFUL])
def test_harm_is_found_where_it_arose(tmp_path, function, inputs, cause):
    saved(tmp_path / "m.tmk", Function(function), *inputs)
    check = check_finite(tmp_path / "m.tmk", inputs)
    assert not check.passed
    assert line_at(check.harm.source.origin, __file__).endswith("# here"), check
    assert cause in (None, check.harm.source.cause)


def test_an_overflow_is_found_in_a_norm_that_was_decomposed(tmp_path):
    saved(tmp_path / "m.onnx", Function(fused_norm), X)
    check = check_finite(tmp_path / "m.onnx", (HUGE,))
    assert line_at(check.harm.source.origin, __file__).endswith("# here")
    assert not check.outputs["output"].any()
    assert "it spoils the result of" in str(check)
    assert check_finite(tmp_path / "m.onnx", (X,)).passed


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_absorbed_does_no_harm(tmp_path, name):
    saved(tmp_path / "m.tmk", Function(HARMLESS[name]), X, SOME_HIDDEN)
    check = check_finite(tmp_path / "m.tmk", (X, SOME_HIDDEN))
    assert (check.passed, str(check)) == (True, "no harmful NaN or infinity")


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(4, 3), nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, ids, x):
        y = self.mix(self.table(ids) + x)
        self.total += x.sum(0).log()
        return y


@pytest.fixture(scope="module")
def tally(tmp_path_factory):
    path, module = tmp_path_factory.mktemp("tally") / "m.tmk", Tally()
    module.table.weight.data[3, 1] = math.nan
    saved(path, module, torch.tensor([0, 1]), X)
    return path


def test_weights_inputs_and_state_are_named(tally):
    assert check_finite(tally, ([0, 1], X)).passed
    assert "NaN is stored in the weight 'table.weight', read at" in str(check_finite(tally, ([0, 3], X)))
    assert "inf comes in with the input 'x'" in str(check_finite(tally, {"ids": [0, 1], "x": X.abs() / (X != 1)}))
    check = check_finite(tally, ([0, 1], -X))
    assert (check.harm.reaches, check.not_finite) == ("total_updated", ("total_updated",))
    assert np.isfinite(check.outputs["output"]).all()


def test_an_op_that_fails_is_traced(tally):
    with pytest.raises(ExecutionError, match=r"Gather failed at .*test_finiteness.py:\d+.* in table"):
        check_finite(tally, ([0, 9], X))


def test_a_fault_of_the_optimised_run_alone_is_told_apart(tally, monkeypatch):
    monkeypatch.setattr(Probe, "outputs", lambda self: {"output": np.full(2, np.nan)})
    check = check_finite(tally, ([0, 1], X))
    assert (check.passed, check.harm) == (False, None)
    assert "engine's own rewrites" in str(check)


def test_the_command(tracemark, tmp_path):
    saved(tmp_path / "m.onnx", Function(root_of_negative), X)
    np.savez("bad.npz", X)
    np.savez("good.npz", X.abs())
    assert tracemark("run", "m.onnx", "--inputs", "bad.npz")[0] == 0
    assert tracemark("run", "m.onnx", "--inputs", "good.npz", "--check-finite", "-o", "out.npz")[0] == 0
    np.testing.assert_allclose(np.load("out.npz")["output"], root_of_negative(X.abs()), rtol=1e-6)
    code, printed = tracemark("run", "m.onnx", "--inputs", "bad.npz", "--check-finite")
    assert (code, "y = x.sqrt()  # here" in printed, "from -2 to 4" in printed) == (1, True, True)

    assert tracemark("strip", "m.onnx", "-o", "bare.onnx", "--symbols", "m.sym")[0] == 0
    code, printed = tracemark("run", "bare.onnx", "--inputs", "bad.npz", "--check-finite")
    assert (code, "is stripped" in printed) == (1, True)
    code, printed = tracemark(
        "run", "bare.onnx", "--inputs", "bad.npz", "--check-finite", "--symbols", "m.sym", "--json"
    )
    harm = json.loads(printed)["check_finite"]["harm"]
    assert (code, harm["kind"], harm["index"], harm["count"]) == (1, "Sqrt", [0, 2], 1)


def test_it_needs_no_torch(tally):
    script = (
        "import sys; from tracemark.debugging import check_finite, compare; inputs = [0, 1], [[1.0] * 3] * 2\n"
        "assert check_finite(sys.argv[1], inputs).passed\n"
        "assert not compare(sys.argv[1], sys.argv[1], inputs).diverged and 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script, tally]).returncode == 0
