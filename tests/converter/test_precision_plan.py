import torch

import tracemark


def test_a_program_gives_a_plan_that_can_be_applied_again():
    converter = tracemark.Converter().add_pytorch_module(torch.nn.Linear(8, 8), (torch.randn(2, 8),))
    assert converter.convert().precision_plan is None
    program = converter.convert(precision="fp16")
    assert "in fp16" in str(program.precision_plan)
    assert str(converter.convert(precision=program.precision_plan)) == str(program)
