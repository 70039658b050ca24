import onnx
import pytest
import torch
from torch.utils._pytree import tree_leaves

import tracemark
from tests.architectures import diffusers_zoo, transformers_zoo
from tests.helpers.needs import swept_except
from tests.helpers.parity import assert_fully_traced, assert_program_matches, dynamic_shapes
from tests.helpers.precision import at, on_runtime, relative_error, simulated

ARCHITECTURES = transformers_zoo.ARCHITECTURES | diffusers_zoo.ARCHITECTURES
QUICK = ("llama", "t5")
EXAMPLE, OTHERS = (2, 7), [(3, 12), (1, 5), (1, 1)]
LOW_PRECISIONS = {"fp16": 0.01, "bf16": 0.06, "int8-dynamic": 0.08}


@pytest.mark.filterwarnings("ignore:no op takes")
@pytest.mark.parametrize("name", swept_except(ARCHITECTURES, QUICK))
def test_matches_eager_at_other_sizes_and_precisions(name, tmp_path):
    module, inputs, dynamic = ARCHITECTURES[name]()
    with torch.no_grad():
        # Fresh weights are so small, or so near the identity, that they would hide a wrong result.
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
        exported = tracemark.export(module, inputs(*EXAMPLE), dynamic_shapes=(dynamic_shapes(dynamic),))
    program = tracemark.Converter().add_exported_program(exported).convert()
    assert_program_matches(program, module, [inputs(*sizes) for sizes in OTHERS], rtol=1e-3, atol=1e-4)
    trial = inputs(*OTHERS[0])
    with torch.no_grad():
        want = tree_leaves(module(*trial))[0]
    for precision, most_error in LOW_PRECISIONS.items():
        narrow = at(precision, exported)
        narrow.save_onnx(tmp_path / "m.onnx")
        onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
        assert_fully_traced(tmp_path / "m.onnx")
        narrow.save_asset(tmp_path / "m.tmk")
        for got in (simulated(narrow, *trial), on_runtime(tmp_path / "m.tmk", *trial)):
            assert relative_error(got, want) < most_error, precision
