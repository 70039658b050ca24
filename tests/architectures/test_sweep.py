import pytest
import torch

import tracemark
from tests.architectures import diffusers_zoo, transformers_zoo
from tests.support.parity import assert_program_matches, dynamic_shapes

ARCHITECTURES = transformers_zoo.ARCHITECTURES | diffusers_zoo.ARCHITECTURES
QUICK = ("llama", "t5", "mixtral", "wav2vec2")
EXAMPLE, OTHERS = (2, 7), [(3, 12), (1, 5), (1, 1)]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.sweep) for name in ARCHITECTURES]
)
def test_matches_eager_at_other_sizes(name):
    module, inputs, dynamic = ARCHITECTURES[name]()
    with torch.no_grad():
        # Fresh weights are so small, or so near the identity, that they would hide a wrong result.
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
        exported = tracemark.export(module, inputs(*EXAMPLE), dynamic_shapes=(dynamic_shapes(dynamic),))
    program = tracemark.Converter().add_exported_program(exported).convert()
    assert_program_matches(program, module, [inputs(*sizes) for sizes in OTHERS], rtol=1e-3, atol=1e-4)
