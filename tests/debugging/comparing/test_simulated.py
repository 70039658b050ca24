import inspect

import numpy as np
import pytest
import torch
import transformers

from tests.helpers import pretrained
from tests.helpers.precision import Norm, at, language, tokens
from tracemark import UsageError
from tracemark.debugging import compare, read_debug_infos
from tracemark.precision import Policy, Rule

pytestmark = pytest.mark.filterwarnings("ignore::tracemark.TracemarkWarning")


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


@pytest.mark.parametrize("precision", [None, "fp16", "bf16", "int8-dynamic", "int4"])
def test_a_safe_conversion_does_not_diverge(precision, tmp_path):
    at(precision).save_onnx(tmp_path / "m.onnx")
    result = compare(language()[1], tmp_path / "m.onnx", tokens(2, 7), simulate=True)
    assert not result.diverged, result
    assert len(result.checks) > 10
    assert {op_id for _, op_id in result.errors} <= {
        op.op_id for op in read_debug_infos(tmp_path / "m.onnx")[0].operations
    }


def test_the_command_names_the_line_that_overflows(tracemark):
    at(Policy("fp16", [Rule("fp16", module="norm", force=True)])).save_asset("m.tmk")
    torch.export.save(language()[1], "m.pt2")
    np.savez("x.npz", *tokens(2, 5))
    code, printed = tracemark("compare", "m.pt2", "m.tmk", "--inputs", "x.npz", "--simulate")
    assert code == 1
    assert (
        f"precision.py:{line_of(Norm.forward, 'pow(2)')}:20 (aten.pow.Tensor_Scalar in norm)" in printed.splitlines()[0]
    )
    with pytest.raises(UsageError, match="need the model itself"):
        compare("m.tmk", "m.tmk", "x.npz", simulate=True)


@pytest.mark.pretrained
@pytest.mark.sweep
def test_t5_is_right_in_fp16_until_its_norm_is_forced(tmp_path):
    exported, path = pretrained.exported("t5-encoder"), tmp_path / "m.tmk"
    inputs = pretrained.workload("t5-encoder").inputs(1, 12)
    at("fp16", exported).save_asset(path)
    assert not compare(exported, path, inputs, simulate=True).diverged
    at(Policy("fp16", [Rule("fp16", module="*layer_norm", force=True)]), exported).save_asset(path)
    culprit = compare(exported, path, inputs, simulate=True).first.origin
    norm = transformers.models.t5.modeling_t5.T5LayerNorm.forward
    assert (culprit.torch_op, culprit.source_location.line) == ("aten.pow.Tensor_Scalar", line_of(norm, "pow(2)"))
